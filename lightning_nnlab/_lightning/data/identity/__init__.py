"""What a sample is known by: an id, its file, its content or its position."""
