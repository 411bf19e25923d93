"""Whole runs built from a config: one fit, a comparison of retraining methods, the demo and searches."""
