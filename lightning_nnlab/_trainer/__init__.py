"""Every contact with the internals of Lightning and torch, one concern a file."""
