"""Digests of arrays. Every value is read once, in pieces that fit the processor's cache."""

import functools
import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .process import portable

_PIECE_BYTES = 1 << 18
_SAMPLED_FILES, _SAMPLED_BYTES = 200, 4096


def is_array(value: Any) -> bool:
    """Also true of tensors, data frames and HDF5 data sets."""
    return hasattr(type(value), "__array__") and hasattr(value, "shape")


def digest_of_array(array: Any) -> str:
    array = _sliceable(array)
    return hashlib.sha256(_kind(array).encode() + _row_hashes(array).tobytes()).hexdigest()[:24]


def digest_of_rows(columns: Sequence[Any], validation_split: float = 0.0) -> str:
    """Digests the examples on each side of Keras's split, in whatever order they come."""
    arrays = [_sliceable(column) for column in columns]
    rows = functools.reduce(lambda row, more: _mix(row) + more, map(_row_hashes, arrays))
    sides = np.split(_mix(rows), [math.floor(len(rows) * (1.0 - validation_split))])
    return ascii([*map(_kind, arrays), *(int(side.sum()) for side in sides)])


def digest_of_files(names: Any) -> str:
    """Digests the size and both ends of the files that these texts name, or of an even sample of them."""
    digest = hashlib.sha256()
    for name in names[:: 1 + len(names) // _SAMPLED_FILES]:
        if isinstance(name, str | bytes) and os.path.isfile(name) and os.access(name, os.R_OK):
            with open(name, "rb") as file:
                digest.update(file.read(_SAMPLED_BYTES))
                file.seek(max(0, (size := os.path.getsize(name)) - _SAMPLED_BYTES))
                digest.update(file.read() + str(size).encode())
    return digest.hexdigest()[:24]


def portable_text(text: str | bytes) -> str:
    """Also replaces the home folder, where Keras keeps what it downloads."""
    text = portable(text if isinstance(text, str) else text.decode("latin-1"))
    return text.replace(f"{os.path.expanduser('~')}/", "~/")


def _sliceable(array: Any) -> Any:
    """Leaves an array that lives in a file there."""
    if isinstance(getattr(array, "dtype", None), np.dtype) and not hasattr(array, "iloc") and array.shape:
        return array
    if hasattr(array, "detach"):  # PyTorch
        array = array.detach().cpu()
    return np.atleast_1d(np.asarray(array))


def _kind(array: Any) -> str:
    return f"{'text' if array.dtype.kind in 'OUS' else array.dtype}{tuple(array.shape)}"


def _row_hashes(array: Any) -> Any:
    count, width = array.shape[0], math.prod(array.shape[1:]) * array.dtype.itemsize
    hashes = np.zeros(count, np.uint64)
    if array.dtype.kind in "OUS":
        hashes[:] = [_hash_of_objects(row) for row in np.asarray(array)]
    elif width:
        factors = _mix(np.arange(1, 1 - width // -8, dtype=np.uint64)) | np.uint64(1)
        step = max(1, _PIECE_BYTES // width)
        for start in range(0, count, step):
            piece = (
                np.ascontiguousarray(array[start : start + step])
                .reshape(-1)
                .view(np.uint8)
                .reshape(-1, width)
            )
            words = (np.pad(piece, [(0, 0), (0, -width % 8)]) if width % 8 else piece).view(np.uint64)
            # Without the shift, two changed signs in a row would cancel each other.
            hashes[start : start + step] = (words ^ (words >> np.uint64(29))) @ factors
    return hashes


def _hash_of_objects(row: Any) -> int:
    return int.from_bytes(hashlib.blake2b(_text_of(row).encode(), digest_size=8).digest(), "little")


def _text_of(value: Any) -> str:
    if isinstance(value, str | bytes):
        return ascii(portable_text(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        return ",".join(map(_text_of, value.flat))
    return ascii(value.tolist() if isinstance(value, np.ndarray) else value)


def _mix(words: Any) -> Any:
    """Spreads each bit over the whole word, as SplitMix64 does."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))
