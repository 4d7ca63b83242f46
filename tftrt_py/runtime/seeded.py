"""Graphs whose float weights are left out, and drawn again from a seed with the same statistics."""

from __future__ import annotations

import zlib

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime.buffers import Buffer
from tftrt_py.runtime.fold import fold_weights
from tftrt_py.runtime.graphs import load_graph, store_graph
from tftrt_py.runtime.pack import Blobs, BlobSet, digest_of

_KEPT_ELEMENTS = 16  # Scales, limits and epsilons set what a graph means, and stay as they are.
_SAMPLED_ELEMENTS = 1 << 20
_RECIPE = "tftrt.seeded"
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def strip_weights(record: EngineRecord, blobs: Blobs) -> tuple[bytes, dict[str, Buffer]]:
    """The graph with a recipe in place of each float weight, and the blobs that it still needs."""
    model = load_graph(record, blobs)
    fold_weights(model)  # A kernel and its batch-norm scale offset each other, which separate draws lose.
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or tensor.dtype not in _FLOATS or tensor.size <= _KEPT_ELEMENTS:
            continue
        flat = tensor.numpy().reshape(-1)
        sample = flat[:: flat.size // _SAMPLED_ELEMENTS | 1].astype(np.float64)
        if np.isfinite(sample).all():
            statistics = (sample.mean(), sample.std(), sample.min(), sample.max())
            recipe = " ".join([*(f"{number:.3g}" for number in statistics), *map(str, tensor.shape)])
            empty = np.empty(0, flat.dtype)
            value.const_value = ir.Tensor(empty, name=name, metadata_props={_RECIPE: recipe})
    return store_graph(model)


def regenerate_weights(record: EngineRecord, blobs: Blobs) -> tuple[EngineRecord, Blobs]:
    model = load_graph(record, blobs)
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or _RECIPE not in tensor.metadata_props:
            continue
        words = tensor.metadata_props[_RECIPE].split()
        (mean, spread, low, high), shape = map(float, words[:4]), [int(size) for size in words[4:]]
        array = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        array *= spread
        array += mean
        np.clip(array, low, high, out=array)  # A variance, for one, must stay positive.
        value.const_value = ir.Tensor(array.astype(tensor.dtype.numpy(), copy=False), name=name)
        value.shape = ir.Shape(shape)
    graph, weights = store_graph(model)
    filled = EngineRecord()
    filled.CopyFrom(record)
    filled.onnx_digest = digest_of(graph)
    return filled, BlobSet({filled.onnx_digest: graph}, weights)
