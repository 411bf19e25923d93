"""PyTorch Lightning callbacks for retraining, noisy labels and seeing inside a network."""
