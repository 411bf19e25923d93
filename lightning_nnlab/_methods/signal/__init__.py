"""The signal and the gradient, by depth."""
