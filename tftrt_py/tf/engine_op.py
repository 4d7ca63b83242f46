"""The ops of a converted model: one runs an engine, one gives weights, and one loads a pack."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from tftrt_py.errors import Fallback, TftrtError
from tftrt_py.graph import ops
from tftrt_py.graph.types import dtype_enum
from tftrt_py.runtime.pack import Blobs, DamagedPack, Pack, read_array
from tftrt_py.runtime.stats import record_call, record_fallback
from tftrt_py.tf import registry
from tftrt_py.tf.c_api import Attributes
from tftrt_py.tf.python_op import Call, Tensor, register_op

ENGINE_SUFFIX = ".engine"
WEIGHTS_SUFFIX = ".weights"
NO_ENGINE = "the engine is not loaded"

_log = logging.getLogger("tftrt")
_lock = threading.Lock()
_registered = False
_weights: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def stats_name(engine_name: str, key: str) -> str:
    """Tells apart the engines of different models in one process."""
    return f"{engine_name}@{key[:8]}"


def _warn_damaged(error: DamagedPack) -> None:
    _log.warning("%s Its segments run in TensorFlow.", error)


class _EngineKernel:
    def __init__(self, attributes: Attributes) -> None:
        self._key = attributes.text("key")
        self._name = stats_name(attributes.text("engine_name"), self._key)
        self._inputs = [dtype for _, dtype in attributes.types("Tin")]
        self._outputs = attributes.types("Tout")
        self._ok, self._not_ok = (Tensor(dtype_enum("bool"), np.array(flag)) for flag in (True, False))
        self._packs: list[Pack] = []
        if len(weights := attributes.data("weights_pack")):
            self._packs.append(registry.add_embedded(weights))
        if len(engines := attributes.data("engine_pack")):
            try:
                self._packs.append(registry.add_embedded(engines))
            except DamagedPack as error:
                _warn_damaged(error)
        self._runner = registry.trial_runner(self._key)
        self._counted = self._runner is None

    def __call__(self, call: Call) -> None:
        started = time.perf_counter()
        allocated: dict[int, np.ndarray] = {}

        def allocate(index: int, shape: tuple[int, ...]) -> np.ndarray:
            array = allocated[index] = call.allocate(index + 1, *self._outputs[index], shape)
            return array

        try:
            runner = self._runner = self._runner or registry.find_engine(self._key, self._packs)
            if runner is None:
                raise Fallback(NO_ENGINE)
            results = runner.run([call.input(i, dtype) for i, dtype in enumerate(self._inputs)], allocate)
        except Fallback as declined:
            for index in range(len(self._outputs)):
                if index not in allocated:
                    allocate(index, (0,))
            call.share(0, self._not_ok)
            if self._counted:
                record_fallback(self._name, str(declined))
            return
        for index, result in enumerate(results):
            target = allocated.get(index)
            if target is None or target.shape != result.shape:
                target = allocate(index, result.shape)
            if target is not result:
                target[...] = result
        call.share(0, self._ok)
        if self._counted:
            record_call(self._name, time.perf_counter() - started)


class _WeightsKernel:
    def __init__(self, attributes: Attributes) -> None:
        self._entries = list(zip(json.loads(attributes.text("index")), attributes.types("dtypes"), strict=True))
        self._tensors: list[Tensor] = []

    def __call__(self, call: Call) -> None:
        if not self._tensors:
            with _lock:
                self._tensors = self._tensors or self._load()
        for index, tensor in enumerate(self._tensors):
            call.share(index, tensor)

    def _load(self) -> list[Tensor]:
        blobs: Blobs = {}
        tensors = []
        for (digest, shape), (enum, dtype) in self._entries:
            tensor = _weights.get(key := (digest, enum, *shape))
            if tensor is None:
                if digest not in blobs:
                    blobs = registry.blobs_beside(digest)
                if digest not in blobs:
                    raise TftrtError(
                        "The model's weights are not loaded. They are its assets, and load with its init op, or with "
                        "tables_initializer() if it was loaded into a tf.Graph. When you save a converted model "
                        "again, keep the whole loaded object."
                    )
                array = read_array(blobs, digest, dtype, shape)
                tensor = _weights[key] = Tensor(enum, array)
            tensors.append(tensor)
        return tensors


class _LoadKernel:
    def __init__(self, attributes: Attributes) -> None:
        self._pack: Pack | None = None  # Holding it keeps it open.

    def __call__(self, call: Call) -> None:
        path = os.fsdecode(call.input_text(0))
        try:
            self._pack = registry.add_file(path)
        except DamagedPack as error:
            # Saving the model again may add a number to the file's name.
            if ENGINE_SUFFIX not in os.path.basename(path):
                raise
            _warn_damaged(error)


def _no_gradient(*_: object) -> None:
    raise TftrtError("An engine has no gradient. Under a GradientTape, call the model inside tape.stop_recording().")


def register() -> None:
    """Lets TensorFlow's own loaders read converted models. Calling it again does nothing."""
    global _registered
    with _lock:
        if _registered:
            return
        register_op(
            ops.ENGINE,
            ["inputs: Tin"],
            ["ok: bool", "outputs: Tout"],
            [
                "Tin: list(type) >= 0",
                "Tout: list(type) >= 0",
                "key: string",
                "engine_name: string",
                "engine_pack: string = ''",
                "weights_pack: string = ''",
            ],
            _EngineKernel,
        )
        register_op(ops.WEIGHTS, [], ["weights: dtypes"], ["dtypes: list(type)", "index: string"], _WeightsKernel)
        register_op(ops.LOAD_PACK, ["path: string"], [], [], _LoadKernel)
        tf.RegisterGradient(ops.ENGINE)(_no_gradient)
        _registered = True
