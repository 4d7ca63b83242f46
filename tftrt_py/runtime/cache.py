"""The per-user disk cache of plans, verdicts and TensorRT's own caches.

Each entry is a one-blob pack, so damage is noticed. Without a usable folder, nothing is kept.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from tftrt_py._proto.engine_pb2 import EngineRecord, Plan
from tftrt_py.errors import TftrtError
from tftrt_py.runtime import settings
from tftrt_py.runtime.buffers import Buffer
from tftrt_py.runtime.gpus import Target
from tftrt_py.runtime.pack import FORMAT_VERSION, Pack, digest_of, write_pack

MAX_BYTES = 16 << 30

# A digest for the target, then digests and a kind. Eviction touches no other file.
_ENTRY = re.compile(r"[0-9a-f]{32}-[\w.-]+")


class DiskCache:
    """The entries for one kind of GPU and one TensorRT."""

    def __init__(self, target: Target) -> None:
        self._folder = _private_folder(settings.cache_dir())
        identity = (target.flavour, target.version, target.gpu.name, target.gpu.compute_capability)
        self._prefix = digest_of(repr(identity).encode())

    def read(self, entry: str) -> memoryview | None:
        pack = self._open(entry)
        try:
            return None if pack is None else next(iter(pack.values()), None)
        except TftrtError:
            return None

    def write(self, entry: str, data: Buffer, plan: Plan | None = None) -> None:
        if self._folder is None:
            return
        path = self._path(entry)
        records = [] if plan is None else [EngineRecord(format_version=FORMAT_VERSION, plans=[plan])]
        try:
            with tempfile.TemporaryDirectory(dir=self._folder, prefix=f"{self._prefix}-partial") as scratch:
                with open(Path(scratch, "entry"), "wb") as file:
                    write_pack(file, records, [(digest_of(data) if plan is None else plan.digest, data)])
                os.replace(file.name, path)
            _evict(self._folder, keep=path)
        except OSError as error:
            _warn(f"Cannot write to the cache in {self._folder}: {error.strerror}. Set TFTRT_CACHE_DIR.")

    def plans(self, source: str) -> Iterator[tuple[Plan, str]]:
        """The plans that were built from `source`, each with its entry. Reads none of their data."""
        if self._folder is None:
            return
        for path in sorted(self._folder.glob(f"{self._prefix}-{source}-*.plan")):
            entry = path.name.removeprefix(f"{self._prefix}-")
            if (pack := self._open(entry)) is not None:
                yield from ((plan, entry) for record in pack.engines.values() for plan in record.plans)

    @contextlib.contextmanager
    def building(self, source: str) -> Iterator[None]:
        """Keeps other processes from building the same engine at the same time."""
        with contextlib.ExitStack() as stack:
            if self._folder is not None:
                with contextlib.suppress(OSError, NotImplementedError):  # At worst both build.
                    stack.enter_context(filelock.FileLock(self._path(f"{source}.lock")))
            yield

    def _path(self, entry: str) -> Path:
        name = f"{self._prefix}-{entry}"
        if self._folder is None or not _ENTRY.fullmatch(name):
            raise ValueError(f"{entry!r} cannot name a cache entry")
        return self._folder / name

    def _open(self, entry: str) -> Pack | None:
        if self._folder is None:
            return None
        path = self._path(entry)
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction goes by last use.
        try:
            return Pack.open(path)
        except (OSError, TftrtError):
            return None


def _private_folder(folder: Path) -> Path | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        _warn(f"Cannot use {folder} as the cache: {error.strerror}. Set TFTRT_CACHE_DIR.")
        return None
    if status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022:
        _warn(f"The cache in {folder} is not used: plans are code, and other users can write there.")
        return None
    return folder


def _evict(folder: Path, keep: Path) -> None:
    entries = []
    for path in folder.iterdir():
        if _ENTRY.fullmatch(path.name) and path.suffix != ".lock" and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess > 0 and path != keep:
            path.unlink(missing_ok=True)
            excess -= size


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger("tftrt").warning("%s", message)
