"""Byte views that never copy: on arrays, on mapped files, and back to the file behind a view."""

from __future__ import annotations

import mmap
import os
from typing import Any, TypeAlias

import numpy as np

Buffer: TypeAlias = bytes | bytearray | memoryview | np.ndarray

_RELEASED_BYTES = 1 << 20


def as_bytes(buffer: Buffer) -> memoryview:
    """The flat C-order bytes. Only an array in another order is copied."""
    if isinstance(buffer, np.ndarray):
        # Through uint8, since bfloat16 has no buffer format.
        return np.ascontiguousarray(buffer).reshape(-1).view(np.uint8).data
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")


def address_of(buffer: Buffer) -> int:
    return np.frombuffer(as_bytes(buffer), np.uint8).ctypes.data


def aligned_empty(size: int, alignment: int) -> np.ndarray:
    padded = np.empty(size + alignment, np.uint8)
    start = -padded.ctypes.data % alignment
    return padded[start : start + size]


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


class _MappedFile(mmap.mmap):
    path: str
    status: os.stat_result


def map_file(path: str | os.PathLike[str]) -> memoryview:
    """A read-only view on a whole file, which `file_span` can trace back."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not status.st_size:
            return memoryview(b"")
        mapped = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.path, mapped.status = os.path.abspath(path), status
    return memoryview(mapped)


def file_span(view: memoryview) -> tuple[str, int] | None:
    """The path and offset at which another process finds these bytes, if there are any."""
    mapped = _mapping_of(view)
    if mapped and os.path.exists(mapped.path) and os.path.samestat(os.stat(mapped.path), mapped.status):
        return mapped.path, address_of(view) - address_of(memoryview(mapped))
    return None


def release_pages(buffer: Buffer) -> None:
    """Takes a view on a mapped file out of this process's memory. Reading it brings it back."""
    mapped = _mapping_of(buffer)
    if mapped and hasattr(mmap, "MADV_DONTNEED") and (size := len(as_bytes(buffer))) >= _RELEASED_BYTES:
        offset = address_of(buffer) - address_of(memoryview(mapped))
        mapped.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, size)


def _mapping_of(owner: Any) -> _MappedFile | None:
    while owner is not None and not isinstance(owner, _MappedFile):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner
