"""Randomness that depends on a key alone, and so is the same on any rank and after any resume."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: object) -> int:
    """A 63-bit number that depends only on the `repr` of the key's parts."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def keyed_generator(*key: object) -> torch.Generator:
    """A CPU generator seeded from the key."""
    return torch.Generator().manual_seed(derive_seed(*key))


@contextmanager
def borrowed_rng(*key: object) -> Iterator[None]:
    """Lend the global generators to code that we did not write, seeded from the key, and put them back.

    With no key they go on from where they are.
    """
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices):
            if key:
                seed = derive_seed(*key)
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                if devices:
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def borrowed_cpu_generator(*key: object) -> Iterator[None]:
    """The same for code that draws only from torch on the CPU, which spares copying Python's and NumPy's state."""
    state = torch.default_generator.get_state()
    try:
        torch.default_generator.manual_seed(derive_seed(*key))
        yield
    finally:
        torch.default_generator.set_state(state)
