"""Loads a model into each runtime, behind one interface."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.process import Row

Feed = dict[str, np.ndarray]
Call = Callable[[], Mapping[str, Any]]
# Turns the inputs into the runtime's own tensors, which is not timed, and gives the call that is.
Runtime = Callable[[Feed], Call]


def tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def read_sample(model: Path, sample: Path) -> Feed:
    return {key if model.is_dir() else tensor_name(key): value for key, value in np.load(sample).items()}


def read_graph(path: Path) -> Any:
    return tf.compat.v1.GraphDef.FromString(path.read_bytes())


def graph_ends(path: Path) -> Row:
    """The placeholders of a GraphDef, and the results that nothing in it uses."""
    nodes = read_graph(path).node
    used = {name.lstrip("^").partition(":")[0] for node in nodes for name in node.input}
    ends = [n for n in nodes if n.name not in used and n.op not in ("Const", "NoOp", "Placeholder", "Assert")]
    return {
        "inputs": [tensor_name(node.name) for node in nodes if node.op == "Placeholder"],
        "outputs": [tensor_name(node.name) for node in ends],
    }


def from_function(function: Callable[..., Any]) -> Runtime:
    def bind(feed: Feed) -> Call:
        tensors = {key: tf.constant(value) for key, value in feed.items()}
        return lambda: function(**tensors)

    return bind


def load_function(
    path: Path, tags: Sequence[str] | None = None, signature: str = "serving_default"
) -> Callable[..., Any]:
    if path.is_dir():
        model = tf.saved_model.load(str(path), tags)
        function = model.signatures[signature]
        function.owner = model  # A signature does not keep its variables alive.
        return function
    ends = graph_ends(path)
    graph = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(read_graph(path), name=""), [])
    pruned = graph.prune(ends["inputs"], {name: name for name in ends["outputs"]})
    return lambda **tensors: pruned(*[tensors[name] for name in ends["inputs"]])


def tensorflow(path: Path) -> Runtime:
    return from_function(load_function(path))


def tftrt(path: Path) -> Runtime:
    import tftrt_py

    tftrt_py.register()
    return tensorflow(path)


def xla(path: Path) -> Runtime:
    function = load_function(path)
    compiled = tf.function(lambda tensors: function(**tensors), jit_compile=True, autograph=False)
    return from_function(lambda **tensors: compiled(tensors))


def onnx_runtime(path: Path) -> Runtime:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: lambda: dict(zip(names, session.run(names, feed), strict=True))


def openvino(path: Path) -> Runtime:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or it reports usage over the network.
    import openvino as ov

    # Left alone, it computes in bf16 where it can, and pins the thread that the other runtimes share.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = ov.compile_model(ov.convert_model(str(path)), "CPU", settings).create_infer_request()
    return lambda feed: lambda: request.infer(feed, share_inputs=True, share_outputs=True)


def empty_signature(folder: Path) -> Runtime:
    """A loaded SavedModel that does nothing, whatever it is fed."""
    module = tf.Module()
    module.serve = tf.function(lambda x: {"y": x}, input_signature=[tf.TensorSpec([1], tf.float32, "x")])
    tf.saved_model.save(module, str(folder), module.serve)
    call = tensorflow(folder)({"x": np.zeros(1, np.float32)})
    return lambda feed: call


def corpus_case(path: Path, case: Row) -> Runtime:
    """Loads a model with the first loader that its case.json lists."""
    loader, outputs, v1 = case.get("loaders", ["graphdef"])[0], case["outputs"], tf.compat.v1
    if loader == "v2":
        return from_function(load_function(path, case["tags"], case["signature"]))
    session = v1.Session(graph=tf.Graph(), config=v1.ConfigProto(allow_soft_placement=True))
    feeds, fetches = {name: name for name in case["inputs"]}, {name: name for name in outputs}
    with session.graph.as_default():
        if loader == "graphdef":
            tf.import_graph_def(read_graph(path), name="")
        else:
            signature = v1.saved_model.load(session, case["tags"], str(path)).signature_def[case["signature"]]
            feeds = {key: signature.inputs[key].name for key in feeds}
            fetches = {key: signature.outputs[key].name for key in fetches}
    return lambda feed: lambda: session.run(fetches, {feeds[key]: value for key, value in feed.items()})


LOADERS: dict[str, Callable[[Path], Runtime]] = {
    "tensorflow": tensorflow,
    "xla": xla,
    "tf2onnx": onnx_runtime,
    "openvino": openvino,
    "fp32": tftrt,
    "int8": tftrt,
}
