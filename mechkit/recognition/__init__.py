"""Recognition by hypothesis and verification."""
