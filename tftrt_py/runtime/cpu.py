"""The CPU engine: one ONNX Runtime session."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from tftrt_py.runtime.graphs import split_weights

_FATAL_ONLY = 4


class CpuEngine:
    """Runs a model on ONNX Runtime. `run` may be called from many threads at once."""

    def __init__(self, model: ir.Model, threads: int = 0) -> None:
        graph = model.graph
        self._input_names = [value.name for value in graph.inputs if not value.is_initializer()]
        self._output_names = [value.name for value in graph.outputs]
        serialized, weights = split_weights(model)
        options = _session_options(threads or usable_cores())
        values = [_ort_value(array) for array in weights.values()]
        if values:
            # ONNX Runtime copies these as it loads.
            options.add_external_initializers(list(weights), values)
        self._session = ort.InferenceSession(
            serialized, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = dict(zip(self._input_names, inputs, strict=True))
        return self._session.run(self._output_names, feeds, self._run_options)


def _session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Each session has its own pool: once ONNX Runtime's global pool exists, it refuses every session
    # that does not opt in, and so the user's own. Workers spin within a call and sleep between calls.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _ort_value(array: np.ndarray) -> Any:
    onnx_type = int(ir.DataType.from_numpy(array.dtype))
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), onnx_type)


@functools.cache
def usable_cores() -> int:
    """Physical cores within this process's affinity and quota, or 0 to let ONNX Runtime count.

    ONNX Runtime's own count ignores both, and pins its threads to cores.
    """
    if not hasattr(os, "sched_getaffinity"):
        return 0
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
