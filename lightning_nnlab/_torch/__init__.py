"""What every method needs of torch. Nothing here imports Lightning."""
