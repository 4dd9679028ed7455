"""For each kind of model: how rows become examples and batches, and their loss."""
