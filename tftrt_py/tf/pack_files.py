"""The pack files that models have loaded in this process.

TensorFlow does not say when a model is unloaded, and may make a kernel again at any time. So a pack stays
open while a kernel holds it, and is otherwise remembered by its path.
"""

from __future__ import annotations

import collections
import os
import tempfile
import weakref
from dataclasses import dataclass

import tensorflow as tf

from tftrt_py.runtime.pack import DamagedPack, Pack

# The latest stay open regardless, in case their folder is deleted before their first call.
_RECENT_PACKS = 8


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open(path: str) -> Pack:
    try:
        if "://" not in path:
            return Pack.open(path)
        with tempfile.TemporaryDirectory(prefix="tftrt-") as folder:
            local = os.path.join(folder, os.path.basename(path))
            tf.io.gfile.copy(path, local)
            return Pack.open(local)
    except (OSError, tf.errors.OpError) as error:
        raise DamagedPack(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


@dataclass
class _File:
    path: str
    version: tuple[int, int, int] | None
    names: frozenset[str]  # Its engines' keys and its blobs' digests.
    pack: weakref.ref[Pack]

    def usable(self) -> Pack | None:
        pack, now = self.pack(), _version(self.path)
        if now != self.version:
            # A mapping outlives the removal of its file, but reading one that was cut short kills the process.
            is_rewritten = now is not None and self.version is not None and now[0] == self.version[0]
            return None if is_rewritten else pack
        if pack is None:
            pack = _open(self.path)
            self.pack = weakref.ref(pack)
        return pack


class PackFiles:
    def __init__(self) -> None:
        self._files: list[_File] = []
        self._recent: collections.deque[Pack] = collections.deque(maxlen=_RECENT_PACKS)

    def add(self, path: str) -> Pack:
        path = path if "://" in path else os.path.abspath(path)
        # Those that are closed and have changed can never be used again.
        self._files = [f for f in self._files if f.pack() or (f.path != path and _version(f.path) == f.version)]
        version = _version(path)
        known = next((f for f in self._files if (f.path, f.version) == (path, version) and version), None)
        pack = known.usable() if known else None
        if pack is None:
            pack = _open(path)
            self._files.append(_File(path, version, frozenset([*pack.engines, *pack]), weakref.ref(pack)))
        self._recent.append(pack)
        return pack

    def beside(self, name: str) -> list[Pack]:
        """The packs of every folder in which one has this engine or blob, the latest first."""
        folders = {os.path.dirname(file.path) for file in self._files if name in file.names}
        files = [file for file in reversed(self._files) if os.path.dirname(file.path) in folders]
        return [pack for file in files if (pack := file.usable()) is not None]
