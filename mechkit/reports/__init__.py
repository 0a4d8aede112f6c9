"""Results as files for people to read."""
