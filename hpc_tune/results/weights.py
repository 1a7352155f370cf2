"""A trainable's state as a file that `torch.load(weights_only=True)` opens."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hpc_tune.core.errors import InputError


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path}: already exists; move it away, or choose another --out")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Never one that exists, and a part of one is not left behind."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("xb")
        try:
            with file:
                yield file
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise InputError(
            f"{error.filename or path}: {error.strerror}; choose another --out"
        ) from None


def save_weights(state: Any, file: BinaryIO) -> None:
    import torch

    try:
        torch.save(_loadable(state), file)
    except RuntimeError as error:  # which hides the reason, such as a full disk
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _loadable(value: Any) -> Any:
    """Without NumPy's types, bytes and complex numbers, which some or all torch versions refuse."""
    import torch

    if isinstance(value, dict):
        mapping = copy.copy(value)  # keeps its type, and torch's `_metadata`
        for key, item in value.items():
            mapping[key] = _loadable(item)
        return mapping
    if type(value) in (list, tuple):
        return type(value)(map(_loadable, value))
    if isinstance(value, bytes | bytearray):
        return torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    if isinstance(value, complex):
        return torch.tensor(complex(value), dtype=torch.complex128)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return _loadable((array if array.dtype.kind == "S" else array.astype(str)).tolist())
    widest = {"g": "d", "G": "D", "q": "l", "Q": "L"}.get(array.dtype.char, array.dtype.char)
    array = array.astype(widest)  # also in this machine's byte order
    return torch.from_numpy(array) if isinstance(value, np.ndarray) else _loadable(array.item())
