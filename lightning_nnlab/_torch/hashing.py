"""64-bit hashes that are the same in every process and release, since checkpoints hold them."""

import hashlib
import os
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from lightning_nnlab._torch.batches import Integers, children, is_column
from lightning_nnlab._torch.random_state import derive_seed

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_BYTES_AT_ONCE = 2**19  # so that the temporary copies stay in the cache
_WINDOW = 2**14


def mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: each input bit flips each output bit with probability ½."""
    bits = (bits ^ (bits >> np.uint64(30))) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * _MULTIPLIERS[1]
    return bits ^ (bits >> np.uint64(31))


def combine(first: NDArray[Any], second: NDArray[Any] | int) -> Integers:
    """One hash for each pair of integers."""
    found = np.empty(len(first), np.uint64)
    seconds = np.broadcast_to(second, first.shape)
    for start in range(0, len(first), step := _BYTES_AT_ONCE // 8):
        at = slice(start, start + step)
        found[at] = mix(first[at].astype(np.uint64) * GOLDEN + seconds[at].astype(np.uint64) + GOLDEN)
    return found.view(np.int64)


def hash_rows(values: Tensor | NDArray[Any] | Sequence[Any]) -> Integers:
    """One hash for each row of a tensor or an array, or each item of a list."""
    if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind not in "OUS"):
        step = max(1, _BYTES_AT_ONCE // max(1, values[:1].nbytes))
        parts = [_hash_bytes(_as_bytes(values[at : at + step])) for at in range(0, len(values), step)]
    else:
        items = values.tolist() if isinstance(values, np.ndarray) else values
        parts = [_hash_items(items[at : at + 4096]) for at in range(0, len(items), 4096)]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _as_bytes(rows: Tensor | NDArray[Any]) -> NDArray[np.uint8]:
    if isinstance(rows, Tensor):
        flat = torch.empty(rows.numel(), dtype=rows.dtype).copy_(rows.detach().cpu().reshape(-1))
        return flat.view(torch.uint8).numpy().reshape(len(rows), -1)
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8).reshape(len(rows), -1)


def _hash_items(items: Sequence[Any]) -> Integers:
    if set(map(type, items)) != {str}:
        found = np.zeros(len(items), np.int64)
        texts = [at for at, item in enumerate(items) if type(item) is str]
        found[:] = [0 if type(item) is str else digest(item) for item in items]
        found[texts] = _hash_items([items[at] for at in texts]) if texts else []
        return found
    return hash_texts(items)


def hash_texts(texts: Sequence[str], prefix: str = "") -> Integers:
    """One hash for each text, less the `prefix` if it has that. They are joined, so that no Python loop is needed."""
    joined = "\0".join(["", *texts])
    if joined.count("\0") > len(texts):
        return hash_texts([text.replace("\0", "\1") for text in texts], prefix)
    joined = joined.replace(f"\0{prefix}", "\0") if prefix else joined
    data = np.frombuffer(joined.encode("utf-8", "surrogatepass"), np.uint8)
    starts = np.flatnonzero(data == 0) + 1
    lengths = np.diff(starts, append=len(data) + 1) - 1
    if (half := len(texts) // 2) and len(
        texts
    ) * lengths.max() > 8 * _BYTES_AT_ONCE:  # all get the longest's room
        return np.concatenate([hash_texts(texts[:half], prefix), hash_texts(texts[half:], prefix)])
    width = int(lengths.max())
    rows = sliding_window_view(np.pad(data, (0, width)), width)[starts]
    return _hash_bytes(rows * (np.arange(width, dtype=np.int32) < lengths.astype(np.int32)[:, None]))


def _hash_bytes(rows: NDArray[np.uint8]) -> Integers:
    """A sum of scrambled words, each with a multiplier of its own. Zeros at the end of a row change nothing."""
    words = np.zeros((len(rows), -(-rows.shape[1] // 8)), np.uint64)
    words.view(np.uint8)[:, : rows.shape[1]] = rows
    words ^= words >> np.uint64(31)
    words *= mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64) * GOLDEN) | np.uint64(1)
    words ^= words >> np.uint64(29)
    return mix(np.einsum("ij->i", words) + GOLDEN).view(np.int64)


def digest(value: Any) -> int:
    """The hash of a tensor, picture, text or number, or of a container of those. 0 for any other object.

    A whole number is its own hash, and a text's is the one that a string id in a batch gets.
    """
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and value.nbytes <= 8 and _is_single(value):
        value = value.item()
    if isinstance(value, Real):
        whole = isinstance(value, Integral) or float(value).is_integer()
        return int(value) if whole and abs(float(value)) < 2**63 else derive_seed(float(value))  # type: ignore[call-overload]
    if isinstance(value, (str, PurePath)):
        return derive_seed(str(value))
    if isinstance(value, Tensor):
        value = _as_bytes(value.to_dense()[None])
    elif is_column(value) or hasattr(value, "__array_interface__"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.dtype.kind == "O" else value.tobytes()
    if isinstance(value, bytes):
        return _blake(value)
    inner = children(value)
    return 0 if inner is None else derive_seed(*(digest(child) for _, child in inner))


def _is_single(value: Any) -> bool:
    return bool(value.numel() == 1 if isinstance(value, Tensor) else value.size == 1)


def hash_file(path: str | os.PathLike[str]) -> int:
    """From a file's size and the 16 KB at its start, middle and end. 0 if it cannot be read."""
    try:
        with Path(path).open("rb", buffering=0) as file:
            size, parts = os.fstat(file.fileno()).st_size, []
            if size <= 3 * _WINDOW:
                return _blake(file.read())
            for start in (0, size // 2, size - _WINDOW):
                file.seek(start)
                parts.append(file.read(_WINDOW))
            return _blake(b"".join([*parts, b"%d" % size]))
    except (OSError, ValueError):
        return 0


def _blake(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1
