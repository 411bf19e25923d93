"""The base classes, and all that the methods need of a Trainer."""
