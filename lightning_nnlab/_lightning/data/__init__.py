"""The training data: which samples are in a batch, and when new ones arrive."""
