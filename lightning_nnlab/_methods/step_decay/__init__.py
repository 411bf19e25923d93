"""Step decay of the learning rate."""
