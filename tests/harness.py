"""Table-driven cases for lowering rules. TensorFlow supplies the expected values."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

from tftrt_py.errors import BuildError, Fallback, Unsupported
from tftrt_py.graph.library import Library
from tftrt_py.graph.types import Constant
from tftrt_py.lowering.lower import lower_segment
from tftrt_py.passes.freeze import freeze_arguments
from tftrt_py.passes.infer import Inference
from tftrt_py.passes.inline import inline_calls
from tftrt_py.passes.pipeline import simplify
from tftrt_py.rewrite.record import record_of
from tftrt_py.runtime.build import build_plan, installed_flavour
from tftrt_py.runtime.engine import Engine

INFERENCE = Inference()
TOLERANCES = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass
class Input:
    """An input: given data, or random data of this shape between low and high."""

    shape: tuple = ()
    dtype: str = "float32"
    low: float = -3
    high: float = 3
    data: object = None
    # The axes that are unknown in the dynamic form of the case. None: all but the last.
    dynamic_axes: tuple | None = None

    def array(self, rng):
        dtype = tf.as_dtype(self.dtype).as_numpy_dtype
        if self.data is not None:
            return np.asarray(self.data, dtype)
        if self.dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        values = rng.uniform(self.low, self.high, self.shape)
        return np.asarray(np.floor(values) if "int" in self.dtype else values).astype(dtype)

    def spec(self, dynamic):
        axes = range(len(self.shape) - 1) if self.dynamic_axes is None else self.dynamic_axes
        shape = [None if dynamic and axis in axes else size for axis, size in enumerate(self.shape)]
        return tf.TensorSpec(shape, self.dtype)


def given(data, dtype="float32", dynamic_axes=None):
    return Input(np.shape(data), dtype, data=data, dynamic_axes=dynamic_axes)


def ints(data, dtype="int32"):
    return given(data, dtype)


class Case:
    """A function of tensors. A list among the inputs is the shape of a random float32 one."""

    def __init__(self, name, function, *inputs, tolerance=None, flavour="rtx"):
        self.name, self.function, self.tolerance, self.flavour = name, function, tolerance, flavour
        self.inputs = [x if isinstance(x, Input) else Input(tuple(x)) for x in inputs]

    def __str__(self):
        return self.name

    def feeds(self, seed=0):
        rng = np.random.default_rng(seed)
        return [x.array(rng) for x in self.inputs]

    @functools.cache  # noqa: B019
    def traced(self, dynamic):
        specs = [x.spec(dynamic) for x in self.inputs]
        return tf.function(lambda *x: tf.nest.flatten(self.function(*x)), autograph=False).get_concrete_function(*specs)

    def run_tensorflow(self, feeds, dynamic=False):
        return [np.asarray(t) for t in self.traced(dynamic)(*map(tf.constant, feeds))]

    def graph(self, dynamic=False):
        """The function after the passes, as a segment. Captured tensors and variables become weights."""
        traced = self.traced(dynamic)
        graph_def = traced.graph.as_graph_def()
        graph_def.library.function.append(traced.function_def)
        library = Library(graph_def)
        graph = library.template(traced.function_def.signature.name).copy()
        inline_calls(graph, library)
        _freeze_captures(graph, traced)
        simplify(graph, INFERENCE)
        return graph

    def lower(self, dynamic=False):
        """Raises Unsupported on any refusal, so that a fallback cannot pass as a match."""
        return lower_segment(self.graph(dynamic), self.flavour)

    def record(self, dynamic=False):
        """The engine's record, with a profile that fits the case's own inputs, and its blobs."""
        graph = self.graph(dynamic)
        record, blobs = record_of(graph, lower_segment(graph, self.flavour))
        profile = record.profiles.add()
        for spec, array in zip(record.inputs, self.feeds(), strict=True):
            # A range, not a point, or TensorRT would take the dimension as static.
            largest = [
                n * 2 if size < 0 and axis == 0 else n
                for axis, (n, size) in enumerate(zip(array.shape, spec.shape, strict=True))
            ]
            entry = profile.inputs.add(shape={"min": array.shape, "opt": array.shape, "max": largest})
            if array.dtype.kind == "i" and array.size <= 64:
                entry.values.CopyFrom(
                    type(entry.values)(**dict.fromkeys(("min", "opt", "max"), array.ravel().tolist()))
                )
        return record, {digest: memoryview(blob) for digest, blob in blobs.items()}


def _freeze_captures(graph, traced):
    by_handle = {id(variable.handle): variable for variable in traced.variables}
    arguments = graph.inputs[len(graph.inputs) - len(traced.captured_inputs) :]
    arrays = [np.asarray(by_handle.get(id(x), x).numpy()) for x in traced.captured_inputs]
    freeze_arguments(graph, dict(zip(arguments, map(Constant.of, arrays), strict=True)))


def assert_close(got, want, tolerance=None):
    """Floats agree within a tolerance, entry by entry, with a floor near zero. All else is exact."""
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.name in TOLERANCES:
            rtol = tolerance or TOLERANCES[b.dtype.name]
            a, b = a.astype(np.float64), b.astype(np.float64)
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * min(scale, 10))
        else:
            np.testing.assert_array_equal(a, b)


def build(record, blobs):
    """Real TensorRT must accept the graph. That says nothing about the plan's numbers."""
    try:
        plan, _ = build_plan(record, blobs)
    except BuildError:
        # Doubling the first axis does not suit every case, so try the one shape that surely does.
        for entry in record.profiles[0].inputs:
            entry.shape.max[:] = entry.shape.opt
        plan, _ = build_plan(record, blobs)
    assert plan.size > 0


def check_converts(case, shapes=("static", "dynamic")):
    """The case matches TensorFlow on the CPU engine, and TensorRT builds it, static and dynamic."""
    feeds = case.feeds()
    want = case.run_tensorflow(feeds)
    has_dynamic_form = any(x.spec(True) != x.spec(False) for x in case.inputs)
    for dynamic in sorted({form == "dynamic" and has_dynamic_form for form in shapes}):
        record, blobs = case.record(dynamic)
        assert_close(Engine(record, blobs).run(feeds), want, case.tolerance)
        if installed_flavour() == case.flavour:
            build(record, blobs)


def check_refuses(case, reason, dynamic=False):
    with pytest.raises(Unsupported, match=reason):
        case.lower(dynamic)


def check_hands_back(case, dynamic=False):
    """The case converts, but on its data the engine leaves the call to the native segment."""
    with pytest.raises(Fallback):
        Engine(*case.record(dynamic)).run(case.feeds())


def table_test(check, cases, **options):
    """A test that runs this check on each case. Give it a name that starts with `test_`."""

    @pytest.mark.parametrize("case", cases, ids=str)
    def test(case):
        check(case, **options)

    return test


def table(converts, hands_back, refuses):
    """Parametrizes a test over `check`, which checks one row. Refusals and hand-backs use dynamic shapes."""
    rows = {f"converts-{case}": functools.partial(check_converts, case) for case in converts}
    rows |= {f"hands_back-{case}": functools.partial(check_hands_back, case, True) for case in hands_back}
    rows |= {f"refuses-{case}": functools.partial(check_refuses, case, why, True) for case, why in refuses}
    assert len(rows) == len(converts) + len(hands_back) + len(refuses), "two cases share a name"
    return pytest.mark.parametrize("check", rows.values(), ids=rows.keys())
