"""One pipeline from a pair of images to its pose: prepare, propose, refine, score, select."""
