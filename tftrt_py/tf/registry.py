"""The packs and engines of this process, by content, so that nodes need hold only digests."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
import tensorflow as tf

from tftrt_py.runtime.engine import Allocate, Engine, Host
from tftrt_py.runtime.pack import Blobs, BlobSet, Pack
from tftrt_py.tf.pack_files import PackFiles


class Runner(Protocol):
    def run(self, inputs: list[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]: ...


_lock = threading.Lock()
_files = PackFiles()
# These live for as long as a kernel holds them.
_embedded: weakref.WeakValueDictionary[str, Pack] = weakref.WeakValueDictionary()
_engines: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
# A conversion that is checking its result puts its own runners and weights here.
_trial_runners: dict[str, Runner] = {}
_trial_blobs: dict[int, Blobs] = {}


def host() -> Host:
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    return Host(threads, tensorflow_has_gpu=bool(tf.config.get_visible_devices("GPU")))


def add_file(path: str) -> Pack:
    with _lock:
        return _files.add(path)


def add_embedded(data: memoryview) -> Pack:
    pack = Pack.from_bytes(data)
    with _lock:
        return _embedded.setdefault(pack.digest, pack)


def blobs_beside(digest: str) -> Blobs:
    """The blobs of the model that has this one."""
    with _lock:
        embedded = [pack for pack in _embedded.values() if digest in pack]
        return BlobSet(*_trial_blobs.values(), *embedded, *_files.beside(digest))


def find_engine(key: str, embedded: list[Pack]) -> Engine | None:
    with _lock:
        engine = _engines.get(key)
        packs = [] if engine else embedded or _files.beside(key)
        if own := [pack for pack in packs if key in pack.engines]:
            engine = _engines[key] = Engine(own[0].engines[key], BlobSet(*own, *packs), host())
        return engine


def trial_runner(key: str) -> Runner | None:
    return _trial_runners.get(key)


@contextlib.contextmanager
def on_trial(runners: Mapping[str, Runner], weights: Blobs) -> Iterator[None]:
    with _lock:
        _trial_runners.update(runners)
        _trial_blobs[id(runners)] = weights
    try:
        yield
    finally:
        with _lock:
            del _trial_blobs[id(runners)]
            for key in runners:
                del _trial_runners[key]
