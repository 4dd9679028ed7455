"""The fast paths on a GPU."""
