"""Reading checkpoints and weights, with errors that name the file."""

import os
from pickle import UnpicklingError
from typing import Any

import torch


def load_weights(path: str | os.PathLike[str]) -> Any:
    """torch reports a file that is cut off in half a dozen ways, and none of them says which file."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except (RuntimeError, OSError, EOFError, UnpicklingError, IndexError, KeyError) as error:
        problem = "is cut off, damaged or not a checkpoint. Use another copy, or an earlier one"
        if "Unsupported global" in str(error):
            problem = "holds objects that do not load with weights_only=True"
        raise ValueError(f"{os.fspath(path)} {problem}") from error
