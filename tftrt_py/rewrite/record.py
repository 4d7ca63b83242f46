"""The stored record of a lowered segment."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import EngineRecord, TensorSpec
from tftrt_py.graph.ir import Graph, Value
from tftrt_py.runtime.buffers import Buffer
from tftrt_py.runtime.graphs import store_graph
from tftrt_py.runtime.pack import FORMAT_VERSION, digest_of


def record_of(
    segment: Graph, model: ir.Model, digest_of_array: Callable[[np.ndarray], str] = digest_of
) -> tuple[EngineRecord, dict[str, Buffer]]:
    """A record with no profile or plan yet, and the blobs that it refers to."""
    onnx_bytes, weights = store_graph(model, digest_of_array)
    record = EngineRecord(
        format_version=FORMAT_VERSION,
        name=segment.name,
        inputs=list(map(_spec, segment.inputs, model.graph.inputs)),
        outputs=list(map(_spec, segment.outputs, model.graph.outputs)),
        onnx_digest=digest_of(onnx_bytes),
        has_validity_flag=len(model.graph.outputs) > len(segment.outputs),
        precision={"precision": "fp32"},
    )
    return record, {record.onnx_digest: onnx_bytes, **weights}


def _spec(value: Value, lowered: ir.Value) -> TensorSpec:
    assert value.shape is not None
    shape = [-1 if size is None else size for size in value.shape]
    return TensorSpec(name=lowered.name, dtype=value.dtype, shape=shape, source=value.name)
