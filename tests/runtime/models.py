"""Small ONNX models as stored engines, written in ONNX's text format."""

import numpy as np
import onnx
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime.graphs import store_graph
from tftrt_py.runtime.pack import FORMAT_VERSION, BlobSet, digest_of


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model_of(text, **weights):
    proto = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 20]>' + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), n) for n, w in weights.items())
    model = ir.from_proto(proto)
    for node in model.graph.all_nodes():
        node.name = f"scope/{node.outputs[0].name}"
    return model


def stored(model, *, flag=False, dynamic=(1, 2, 8), precision="fp32"):
    """A record and its blobs. `dynamic` is the range of every dynamic dimension."""
    graph, weights = store_graph(model)
    record = EngineRecord(
        format_version=FORMAT_VERSION,
        name=model.graph.name,
        onnx_digest=digest_of(graph),
        has_validity_flag=flag,
        precision={"precision": precision},
        build={"build_at_runtime": True, "max_runtime_builds": 2},
    )
    outputs = model.graph.outputs[:-1] if flag else model.graph.outputs
    for specs, values in ((record.inputs, model.graph.inputs), (record.outputs, outputs)):
        for value in values:
            shape = [size if isinstance(size, int) else -1 for size in value.shape]
            specs.add(name=value.name, dtype=value.dtype.numpy().name, shape=shape)
    profile = record.profiles.add()
    for spec in record.inputs:
        low, best, high = ([bound if size < 0 else size for size in spec.shape] for bound in dynamic)
        profile.inputs.add(shape={"min": low, "opt": best, "max": high})
    return record, BlobSet({record.onnx_digest: graph}, weights)


WEIGHT, SCALE = floats(16, 32, seed=1), floats(16, seed=2)


def dense(**options):
    """relu(x @ (WEIGHT.T * SCALE)), with the weight's re-layout left in the graph."""
    text = """dense (float[N, 32] x) => (float[N, 16] y) {
        turned = Transpose<perm = [1, 0]>(w)
        scaled = Mul(turned, s)
        product = MatMul(x, scaled)
        y = Relu(product)
    }"""
    return stored(model_of(text, w=WEIGHT, s=SCALE), **options)


def dense_answer(x):
    return np.maximum(x @ (WEIGHT.T * SCALE), 0)
