"""The maths, on tensors and modules. Nothing here imports Lightning."""
