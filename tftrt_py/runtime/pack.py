"""The container for engine records and blobs. docs/format.md gives the layout."""

from __future__ import annotations

import hashlib
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from tftrt_py._proto.engine_pb2 import EngineRecord, PackIndex
from tftrt_py.errors import TftrtError
from tftrt_py.runtime.buffers import Buffer, address_of, aligned_empty, as_bytes, map_file, release_pages

FORMAT_VERSION = 1
ALIGNMENT = 64

Blobs: TypeAlias = Mapping[str, memoryview]

_MAGIC = b"TFTRTPAK"
_HEADER = struct.Struct("<8sIQ32s")  # Magic, version, index size, index digest.
_DIGEST = re.compile("[0-9a-f]{32}")


class DamagedPack(TftrtError):
    """Stored engine data is missing, cut short or altered."""


class NewerFormat(TftrtError):
    """The data was written by a later release."""


def digest_of(buffer: Buffer) -> str:
    return hashlib.sha256(as_bytes(buffer)).hexdigest()[:32]


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def engine_key(record: EngineRecord) -> str:
    return digest_of(record.SerializeToString(deterministic=True))


def read_blob(blobs: Blobs, digest: str) -> memoryview:
    """The bytes of a blob that a record refers to, so that its absence is damage."""
    try:
        return as_bytes(blobs[digest])
    except KeyError:
        raise DamagedPack(f"Blob {digest!r} is missing. Convert the original model again.") from None


def read_array(blobs: Blobs, digest: str, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """A blob as a tensor, without a copy."""
    return np.frombuffer(read_blob(blobs, digest), dtype).reshape(shape)


def write_pack(file: BinaryIO, engines: Sequence[EngineRecord], blobs: Iterable[tuple[str, Buffer]]) -> str:
    """Writes a pack with each blob once, and returns the digest that names it."""
    unique = dict(blobs)
    index = PackIndex(engines=[record.SerializeToString(deterministic=True) for record in engines])
    offset = 0
    for digest, buffer in unique.items():
        size = buffer.nbytes if isinstance(buffer, np.ndarray | memoryview) else len(buffer)
        index.blobs.add(digest=digest, offset=offset, size=size)
        offset = _aligned(offset + size)
    serialized = index.SerializeToString(deterministic=True)
    name = digest_of(serialized)
    head = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(serialized), name.encode()) + serialized
    file.write(head)
    previous_size = len(head)
    for buffer in unique.values():
        data = as_bytes(buffer)
        file.write(bytes(-previous_size % ALIGNMENT))
        file.write(data)
        previous_size = len(data)
    return name


class Pack(Mapping[str, memoryview]):
    """The blobs of a pack by digest. Each is checked when it is first read."""

    # Mapping would compare contents, which reads every blob.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, data: memoryview, origin: str) -> None:
        self._origin = origin
        if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
            raise self._damage("it does not start as an engine pack does")
        _, version, index_size, stored_digest = _HEADER.unpack_from(data)
        self._require_known(version)
        serialized = bytes(data[_HEADER.size : _HEADER.size + index_size])
        self.digest = digest_of(serialized)
        if self.digest.encode() != stored_digest:
            raise self._damage("its index is cut short or altered")
        try:
            index = PackIndex.FromString(serialized)
            self.engines = {digest_of(raw): EngineRecord.FromString(raw) for raw in index.engines}
        except DecodeError:
            raise self._damage("its index cannot be parsed") from None
        for record in self.engines.values():
            self._require_known(record.format_version)
        self._data = data[_aligned(_HEADER.size + index_size) :]
        self._spans = {blob.digest: (blob.offset, blob.size) for blob in index.blobs}
        self._intact: dict[str, bool] = {}

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Pack:
        return cls(map_file(path), os.fspath(path))

    @classmethod
    def from_bytes(cls, data: Buffer) -> Pack:
        """Copies the data only if it is not aligned."""
        view = as_bytes(data)
        if address_of(view) % ALIGNMENT:
            moved = aligned_empty(len(view), ALIGNMENT).data
            moved[:] = view
            view = moved
        return cls(view.toreadonly(), "The embedded engine data")

    def __getitem__(self, digest: str) -> memoryview:
        offset, size = self._spans[digest]
        blob = self._data[offset : offset + size]
        if len(blob) != size:
            raise self._damage(f"blob {digest} is cut short")
        if digest not in self._intact:
            self._intact[digest] = digest_of(blob) == digest
            release_pages(blob)
        if not self._intact[digest]:
            raise self._damage(f"blob {digest} was altered")
        return blob

    def __contains__(self, digest: object) -> bool:
        return digest in self._spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def size_of(self, digest: str) -> int:
        """The size of a blob, without reading it."""
        return self._spans[digest][1]

    def _damage(self, what: str) -> DamagedPack:
        return DamagedPack(f"{self._origin} is damaged: {what}. Copy or convert the model again.")

    def _require_known(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise NewerFormat(
                f"{self._origin} has engine format version {version}, and this tftrt reads up to "
                f"version {FORMAT_VERSION}. Upgrade tftrt."
            )


class BlobSet(Mapping[str, memoryview]):
    """Several packs and plain dicts as one `Blobs`. The first that has a digest serves it."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, *sources: Mapping[str, Buffer]) -> None:
        self._sources = sources

    def __getitem__(self, digest: str) -> memoryview:
        for source in self._sources:
            if digest in source:
                return as_bytes(source[digest])
        raise KeyError(digest)

    def __contains__(self, digest: object) -> bool:
        return any(digest in source for source in self._sources)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(digest for source in self._sources for digest in source))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
