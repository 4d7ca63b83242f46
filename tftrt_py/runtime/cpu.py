"""The CPU engine: one ONNX Runtime session."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from tftrt_py.runtime.graphs import split_weights
from tftrt_py.runtime.output_shapes import shapes_depend_on_data
from tftrt_py.runtime.reasons import OTHER_VALUES, Declined
from tftrt_py.runtime.rows import largest_row_bytes
from tftrt_py.runtime.runner import Allocate, remember
from tftrt_py.runtime.tuning import tune
from tftrt_py.runtime.tuning.tuner import Machine

_FATAL_ONLY = 4
_UNWANTED_FUSIONS = [
    "SkipLayerNormFusion",  # Its kernel takes several times as long as the ops it replaces.
    "Pad_Fusion",  # Version 1.23 folds zeros into a MaxPool's padding, which ignores them.
]
_NORM_FUSIONS = ["LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2"]
_BYTE_PRODUCTS = ("QLinearConv", "MatMulIntegerToFloat")
_DIRECT_BYTES = 256 << 10  # Below this, copying an output costs less than binding it.
_CACHED_BYTES = 10 << 20  # For each thread. A larger tensor leaves the cache before the next op reads it.


class CpuEngine:
    """Runs a model on ONNX Runtime. `run` may be called from many threads at once.

    Only the first `result_count` outputs are offered to `allocate`.
    """

    def __init__(
        self, model: ir.Model, threads: int = 0, *, optimize: bool = True, result_count: int | None = None
    ) -> None:
        graph = model.graph
        self._input_names = [value.name for value in graph.inputs if not value.is_initializer()]
        self._has_bfloat16 = any(v.dtype == ir.DataType.BFLOAT16 for v in (*graph.inputs, *graph.outputs))
        self._result_count = result_count
        self._shapes_repeat = not shapes_depend_on_data(graph)
        self._large_outputs: dict[tuple, dict[int, tuple[int, ...]]] = {}  # By input shapes.
        threads = threads or usable_cores()
        machine = Machine(threads or os.cpu_count() or 1, _channel_block())
        row_bytes = largest_row_bytes(graph) if optimize else None
        self._most_rows = row_bytes and max(1, _CACHED_BYTES * machine.threads // row_bytes)
        self._is_guarded = optimize and tune(model, machine)
        self._output_names = [value.name for value in graph.outputs]
        _name_dynamic_dimensions(graph)
        if _norms_cancel():
            _centre_before_norms(graph)
        serialized, weights = split_weights(model)
        options = _session_options(threads)
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if any(node.op_type in _BYTE_PRODUCTS for node in graph) and _byte_products_saturate():
            options.add_session_config_entry("session.x64quantprecision", "1")  # Exact, but slower.
        values = [_ort_value(array) for array in weights.values()]
        if values:
            # ONNX Runtime copies these as it loads.
            options.add_external_initializers(list(weights), values)
        self._session = ort.InferenceSession(
            serialized,
            options,
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers=_UNWANTED_FUSIONS + (_NORM_FUSIONS if _norms_cancel() else []),
        )
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY

    def run(self, inputs: Sequence[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        if self._most_rows and len(inputs[0]) > self._most_rows and len(set(map(len, inputs))) == 1:
            return self._run_in_parts(inputs, allocate, math.ceil(len(inputs[0]) / self._most_rows))
        outputs = self._run_whole(inputs, allocate)
        if self._is_guarded and not math.isfinite(outputs.pop()):
            raise Declined(OTHER_VALUES)
        return outputs

    def _run_in_parts(self, inputs: Sequence[np.ndarray], allocate: Allocate | None, count: int) -> list[np.ndarray]:
        rows = len(inputs[0])
        outputs: list[np.ndarray] = []
        for start, stop in itertools.pairwise(rows * part // count for part in range(count + 1)):
            for index, y in enumerate(self.run([x[start:stop] for x in inputs])):
                if not start:
                    shape = (rows, *y.shape[1:])
                    outputs.append(allocate(index, shape) if allocate else np.empty(shape, y.dtype))
                outputs[index][start:stop] = y
        return outputs

    def _run_whole(self, inputs: Sequence[np.ndarray], allocate: Allocate | None) -> list[np.ndarray]:
        feeds = dict(zip(self._input_names, inputs, strict=True))
        if self._has_bfloat16:  # Only binding by address takes a type that NumPy lacks.
            return self._run_into({}, feeds)
        if allocate is None or not self._shapes_repeat:
            return self._session.run(self._output_names, feeds, self._run_options)
        shapes = tuple([array.shape for array in inputs])
        large = self._large_outputs.get(shapes)
        if large:
            return self._run_into({index: allocate(index, shape) for index, shape in large.items()}, feeds)
        outputs = self._session.run(self._output_names, feeds, self._run_options)
        if large is None:
            results = enumerate(outputs[: self._result_count])
            large = {index: y.shape for index, y in results if y.nbytes >= _DIRECT_BYTES}
            remember(self._large_outputs, shapes, large)
        return outputs

    def _run_into(self, buffers: dict[int, np.ndarray], feeds: dict[Any, np.ndarray]) -> list[np.ndarray]:
        binding = self._session.io_binding()
        contiguous = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        for name, array in contiguous.items():
            binding.bind_input(name, "cpu", 0, _onnx_type(array), array.shape, array.ctypes.data)
        for index, name in enumerate(self._output_names):
            if (buffer := buffers.get(index)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, _onnx_type(buffer), buffer.shape, buffer.ctypes.data)
        self._session.run_with_iobinding(binding, self._run_options)
        return [buffers[i] if i in buffers else _copy_of(y) for i, y in enumerate(binding.get_outputs())]


def _name_dynamic_dimensions(graph: ir.Graph) -> None:
    """ONNX Runtime reuses a buffer, or adds in place, only where it can see by name that two sizes are equal."""
    for number, value in enumerate(graph.inputs):
        if value.shape is not None:
            sizes = enumerate(value.shape)
            value.shape = ir.Shape([size if isinstance(size, int) else f"d{number}_{axis}" for axis, size in sizes])


def _session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Each session has its own pool: once ONNX Runtime's global pool exists, it refuses every session
    # that does not opt in, and so the user's own. Workers spin within a call and sleep between calls.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A worker that shares its core with the caller, or with one of TensorFlow's threads, must soon give way.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "30")
    options.add_session_config_entry("session.dynamic_block_base", "4")  # A late thread takes less of an op.
    options.add_session_config_entry("mlas.nchwc_depthwise_sliding", "0")  # The older kernel measures 2% faster.
    return options


def _probe(text: str, **feeds: np.ndarray) -> np.ndarray:
    header = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft.nchwc" : 1]>'
    model = onnx.parser.parse_model(f"{header} probe {text}").SerializeToString()
    return ort.InferenceSession(model, _session_options(1), ["CPUExecutionProvider"]).run(None, feeds)[0]


@functools.cache
def _channel_block() -> int:
    text = "(float[1, 4, 1, 1] x) => (float[1, C, 1, 1] y) { y = com.microsoft.nchwc.ReorderInput(x) }"
    try:
        return _probe(text, x=np.zeros((1, 4, 1, 1), np.float32)).shape[1]
    except Exception:  # The op exists only on processors for which there is such a layout.
        return 0


@functools.cache
def _norms_cancel() -> bool:
    """Older versions take the variance as E[x^2] - E[x]^2, which is lost when the mean is large."""
    text = "(float[1, 2] x, float[2] scale) => (float[1, 2] y) { y = LayerNormalization(x, scale) }"
    y = _probe(text, x=np.array([[9999.3, 10001.3]], np.float32), scale=np.ones(2, np.float32))
    return not np.allclose(y, [[-1, 1]], atol=1e-2)


def _centre_before_norms(graph: ir.Graph) -> None:
    for node in list(ir.traversal.RecursiveGraphIterator(graph)):
        first = node.attributes.get_int("axis", -1) if node.op_type == "LayerNormalization" else None
        x = node.inputs[0] if node.inputs else None
        if first is None or x is None or (first >= 0 and x.shape is None):
            continue
        axes = ir.node("Constant", [], {"value_ints": list(range(first, len(x.shape or ()) if first >= 0 else 0))})
        mean = ir.node("ReduceMean", [x, *axes.outputs])
        centred = ir.node("Sub", [x, *mean.outputs])
        for step in (axes, mean, centred):
            step.name = step.outputs[0].name = f"{node.outputs[0].name}/{step.op_type}"
        node.prepend([axes, mean, centred])
        node.replace_input_with(0, centred.outputs[0])


@functools.cache
def _byte_products_saturate() -> bool:
    """An x86 core without VNNI adds pairs of unsigned-by-signed products in 16 bits."""
    text = "(uint8[8, 8] a, int8[8, 8] b) => (int32[8, 8] y) { y = MatMulInteger(a, b) }"
    sums = _probe(text, a=np.full((8, 8), 255, np.uint8), b=np.full((8, 8), 127, np.int8))
    return bool((sums != 8 * 255 * 127).any())


def _onnx_type(array: np.ndarray) -> int:
    return int(ir.DataType.from_numpy(array.dtype))


def _ort_value(array: np.ndarray) -> Any:
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), _onnx_type(array))


def _copy_of(value: Any) -> np.ndarray:
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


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
