"""ONNX models in and out of blobs. No weight is ever serialized into a proto."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.precision import Backend, derive
from tftrt_py.runtime.buffers import Buffer, as_bytes, release_pages
from tftrt_py.runtime.fold import fold_weights
from tftrt_py.runtime.pack import Blobs, DamagedPack, digest_of, is_digest, read_blob

INLINE_BYTES = 1024

# Where a large initializer is said to be: (name, contents) -> (location, offset).
Locator = Callable[[str, np.ndarray], tuple[str, int | None]]


def serialize_without_weights(model: ir.Model, locate: Locator) -> bytes:
    """Serializes the model with its large initializers external. The model is left as it was."""
    large = [
        (name, value, value.const_value)
        for name, value in model.graph.initializers.items()
        if value.const_value is not None and value.const_value.nbytes > INLINE_BYTES
    ]
    try:
        for name, value, tensor in large:
            location, offset = locate(name, tensor.numpy())
            value.const_value = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
        return ir.to_proto(model).SerializeToString(deterministic=True)
    finally:
        for _, value, tensor in large:
            value.const_value = tensor


def split_weights(model: ir.Model) -> tuple[bytes, dict[str, np.ndarray]]:
    """The weightless model and its contiguous weights by name, for a backend to load from memory."""
    weights = {}

    def locate(name: str, array: np.ndarray) -> tuple[str, None]:
        weights[name] = np.ascontiguousarray(array)
        return "in-memory", None

    return serialize_without_weights(model, locate), weights


def store_graph(
    model: ir.Model, digest_of_array: Callable[[np.ndarray], str] = digest_of
) -> tuple[bytes, dict[str, Buffer]]:
    """The weightless model, and its weights by digest as byte views on the model's own arrays."""
    weights: dict[str, Buffer] = {}

    def locate(name: str, array: np.ndarray) -> tuple[str, None]:
        digest = digest_of_array(array)
        weights[digest] = as_bytes(array)
        return digest, None

    return serialize_without_weights(model, locate), weights


def weight_digests(record: EngineRecord, blobs: Blobs) -> list[str]:
    """The blobs that the record's graph refers to. Reads none of them."""
    entries = (entry for tensor in _parse(record, blobs).graph.initializer for entry in tensor.external_data)
    return list(dict.fromkeys(entry.value for entry in entries if entry.key == "location"))


def _load_weightless(record: EngineRecord, blobs: Blobs) -> tuple[ir.Model, dict[ir.Value, str]]:
    """The stored model, and the digest of each initializer that has yet to be filled in."""
    model = ir.from_proto(_parse(record, blobs))
    digests = {
        value: str(value.const_value.location)
        for value in model.graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor)
    }
    nested = any(isinstance(tensor, ir.ExternalTensor) for tensor in _nested_tensors(model))
    if nested or not all(map(is_digest, digests.values())):
        raise DamagedPack(f"The graph of engine {record.name!r} refers to data outside its packs.")
    return model, digests


def load_graph(record: EngineRecord, blobs: Blobs) -> ir.Model:
    """The stored model, whose weights are read-only views on the blobs."""
    model, digests = _load_weightless(record, blobs)
    for value, digest in digests.items():
        stub, data = value.const_value, read_blob(blobs, digest).toreadonly()
        assert stub is not None
        if len(data) != stub.nbytes:
            raise DamagedPack(f"Weight {value.name!r} has {len(data)} bytes and needs {stub.nbytes}.")
        array = np.frombuffer(data, stub.dtype.numpy()).reshape(stub.shape.numpy())
        value.const_value = ir.Tensor(array, stub.dtype, name=value.name)
    return model


def backend_graph(record: EngineRecord, blobs: Blobs, backend: Backend) -> ir.Model:
    """The model that a backend is given. Its weights are folded, and it follows the precision recipe."""
    model = load_graph(record, blobs)
    stored = [v.const_value.numpy() for v in model.graph.initializers.values() if v.const_value is not None]
    fold_weights(model)
    derive(model, record.precision, backend)
    for array in stored:
        release_pages(array)
    return model


def drop_weights(model: ir.Model) -> None:
    """Frees the weights of a model that is done with. Graphs are cyclic, and linger until collected."""
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            release_pages(value.const_value.numpy())
            value.const_value = None


def _parse(record: EngineRecord, blobs: Blobs) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(bytes(read_blob(blobs, record.onnx_digest)))
    except DecodeError:
        raise DamagedPack(f"The graph of engine {record.name!r} is not an ONNX model.") from None


def _nested_tensors(model: ir.Model) -> Iterator[object]:
    """Every tensor but the main graph's initializers."""
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for body in bodies:
        for node in ir.traversal.RecursiveGraphIterator(body):
            for attribute in node.attributes.values():
                held = attribute.value
                for item in held if isinstance(held, list | tuple) else (held,):
                    if isinstance(item, ir.Graph):
                        yield from (value.const_value for value in item.initializers.values())
                    else:
                        yield item
