"""Training on from old weights when data arrives."""
