"""Randomness that depends on a key alone, and so is the same on any rank and after any resume."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
    seed = derive_seed(*key) if key else None
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        _borrow_device_generator(stack, seed)
        if seed is not None:
            seed_cpu(seed)
        yield


def seed_cpu(seed: int) -> None:
    """For use inside `borrowed_rng`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _borrow_device_generator(stack: ExitStack, seed: int | None) -> None:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or torch.utils.data.get_worker_info() is not None:
        return
    backend = torch.get_device_module(accelerator)
    if not getattr(backend, "is_initialized", backend.is_available)():
        return
    if accelerator.type == "cuda":
        # Seeding CUDA's generator, or setting its state, makes cuDNN draw a new dropout state for the next RNN.
        # Pointing it at another state object does not.
        generator = backend.default_generators[backend.current_device()]
        lent = generator.clone_state()
        stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(lent if seed is None else lent.manual_seed(seed))
    else:
        stack.callback(backend.set_rng_state, backend.get_rng_state())
        if seed is not None:
            backend.manual_seed(seed)
