"""Builds small models, converts them, and runs them with TensorFlow's own loaders."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close

v1 = tf.compat.v1
TESTDATA = Path(__file__).parents[1] / "testdata"


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def graph_def_of(build):
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


@contextlib.contextmanager
def dataflow_control():
    """TensorFlow 1's Switch and Merge in place of If and While."""
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def run_graph_def(graph_def, fetches, feeds):
    tftrt_py.register()
    with v1.Session(graph=tf.Graph(), config=v1.ConfigProto(allow_soft_placement=True)) as session:
        tf.import_graph_def(graph_def, name="")
        return [np.asarray(result) for result in session.run(fetches, feeds)]


def convert_graph(graph_def, samples=None, **options):
    """Every segment becomes an engine, with no TensorRT plan unless asked."""
    return tftrt_py.convert_graph_def(graph_def, samples, **{"minimum_segment_size": 1, "backend": "cpu"} | options)


def convert(source, **options):
    """Returns the converted model's path and the report."""
    target = source.with_name(f"{source.stem}_trt{source.suffix}")
    return target, tftrt_py.convert(source, target, **{"minimum_segment_size": 1, "backend": "cpu"} | options)


@contextlib.contextmanager
def counting(engine_calls=None, fallback_calls=0):
    """Asserts how many calls the block makes. By default at least one, all served by engines."""
    before = tftrt_py.stats()
    yield
    served, declined = (tftrt_py.stats()[key] - before[key] for key in ("engine_calls", "fallback_calls"))
    assert declined == fallback_calls
    assert served > 0 if engine_calls is None else served == engine_calls


def assert_same_graph_answers(original, converted, fetches, feeds, **counts):
    want = run_graph_def(original, fetches, feeds)
    with counting(**counts):
        assert_close(run_graph_def(converted, fetches, feeds), want)


@contextlib.contextmanager
def opened(path, loader, tags=("serve",)):
    """Yields a function of a signature's name and inputs, which gives its outputs in the order of their names."""
    tftrt_py.register()
    if loader == "v2":
        model = tf.saved_model.load(str(path), tags=list(tags))

        def call(signature="serving_default", **feeds):
            results = model.signatures[signature](**{key: tf.constant(value) for key, value in feeds.items()})
            return [np.asarray(results[key]) for key in sorted(results)]

        yield call
        return
    session = v1.Session(graph=tf.Graph(), config=v1.ConfigProto(allow_soft_placement=True))
    with session.graph.as_default():
        signatures = v1.saved_model.load(session, list(tags), str(path)).signature_def

    def run(signature="serving_default", **feeds):
        inputs, outputs = signatures[signature].inputs, signatures[signature].outputs
        fetches = [outputs[key].name for key in sorted(outputs)]
        return list(map(np.asarray, session.run(fetches, {inputs[key].name: x for key, x in feeds.items()})))

    yield run
    session.close()


def assert_same_answers(original, converted, calls, loaders=("v1", "v2"), tags=("serve",), **counts):
    """`calls` are (signature, feeds), made in order, so that state carries from one to the next."""
    for loader in loaders:
        with opened(original, loader, tags) as call:
            want = [call(signature, **feeds) for signature, feeds in calls]
        with opened(converted, loader, tags) as call, counting(**counts):
            for (signature, feeds), expected in zip(calls, want, strict=True):
                assert_close(call(signature, **feeds), expected)


class Dense(tf.Module):
    """Its kernel is large enough to go into the weights pack."""

    def __init__(self, width=32, seed=0):
        self.kernel = tf.Variable(random(width, width, seed=seed) / width**0.5, name="kernel")
        self.bias = tf.Variable(random(width, seed=seed + 1), name="bias")
        self.serve = tf.function(self.forward, input_signature=[tf.TensorSpec([None, width], name="x")])

    def forward(self, x):
        return {"y": tf.tanh(tf.matmul(x, self.kernel) + self.bias) * 2}


def save(module, path, signatures=None):
    tf.saved_model.save(module, str(path), signatures=signatures or module.serve)
    return path


def save_v1(path, build, tags=("serve",), **builder_options):
    """`build` makes the graph and returns {signature: (inputs, outputs)}."""
    with v1.Session(graph=tf.Graph()) as session:
        signatures = {
            name: v1.saved_model.build_signature_def(
                *({key: v1.saved_model.build_tensor_info(t) for key, t in side.items()} for side in sides),
                method_name="predict",
            )
            for name, sides in build().items()
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        options = {name: make() for name, make in builder_options.items()}
        builder.add_meta_graph_and_variables(session, list(tags), signatures, **options)
        builder.save()
    return path


def python(code, *arguments, **popen_options):
    """Runs code in a new process, which must end well, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **popen_options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
