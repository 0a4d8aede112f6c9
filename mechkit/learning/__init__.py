"""The training loop and what it produces."""
