"""Works out each tensor's facts in one sweep: shapes, constants, and the known entries of shape tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tftrt_py.graph import ops
from tftrt_py.graph.bodies import is_invariant, operands
from tftrt_py.graph.fingerprint import SMALL_ELEMENTS, is_small_constant, node_key
from tftrt_py.graph.ir import NO_FACTS, Facts, Graph, Node, Value, forward_predecessors
from tftrt_py.graph.types import (
    HANDLE_DTYPES,
    UNKNOWN_DTYPE,
    Constant,
    Shape,
    common_shape,
    element_count,
    numpy_dtype,
)
from tftrt_py.passes.execute import run_node
from tftrt_py.passes.handles import common_element, handle_facts
from tftrt_py.passes.shape_functions import ShapeFunctions

# A larger result stays an op, which an engine works out once when it loads.
MAX_FOLDED_BYTES = 64 * 1024
MAX_FOLDING_INPUT_BYTES = 16 * 1024 * 1024

Guess = Callable[[Graph, Value], Shape]

_INDEX_DTYPES = ("int32", "int64")
# Ops that only move the entries of these inputs about.
_MOVED_INPUTS = {
    **dict.fromkeys(
        [
            "StridedSlice",
            "Slice",
            "Gather",
            "GatherV2",
            "Reshape",
            "Unpack",
            "Squeeze",
            "ExpandDims",
            "SplitV",
            "ReverseV2",
            "Cast",
        ],
        slice(0, 1),
    ),
    "Pack": slice(None),
    "ConcatV2": slice(0, -1),
    "Split": slice(1, 2),
}
_UNKNOWN_ENTRY = -(2**31) + 7
# The size of their result depends on the data, but is bounded by the size of their inputs.
_BOUNDED = frozenset({"Where", "ListDiff", "Unique", "DynamicPartition", "BroadcastGradientArgs"})
_FORWARDING = (ops.PASS_THROUGH - {"NoOp"}) | {"DeepCopy"}


class Inference:
    """Annotates graphs. Nodes that look alike are worked out once."""

    def __init__(self) -> None:
        self._shape_functions = ShapeFunctions()
        self._shapes: dict[Hashable, list[Shape] | None] = {}
        self._results: dict[Hashable, list[Facts] | None] = {}

    def annotate(self, graph: Graph, guess: Guess | None = None) -> None:
        """Sets the facts of every tensor from those of the inputs.

        `guess` may supply a shape where no rank can be derived. Facts that follow from a guess
        hold only inside an engine, which checks its inputs, so no pass may run after that.
        """
        order, fed = graph.order(), set(graph.inputs)
        loop_merges = [
            node for node in order if node.op in ops.MERGES and forward_predecessors(node) != node.predecessors
        ]
        # What each TensorFlow 1 loop variable has been seen to hold after an iteration. It only widens.
        returned: dict[Node, Facts] = {}
        while True:
            for node in order:
                derived = _merge_facts(node, returned) if node.op in ops.MERGES else self._node_facts(node, guess)
                for value, facts in zip(node.outputs, derived, strict=True):
                    if value in fed and node.op not in ops.INPUTS:
                        # Callers may feed anything here.
                        facts = Facts(facts.shape, guessed=True) if guess else NO_FACTS
                    if guess and facts.shape is None and (shape := guess(graph, value)) is not None:
                        facts = Facts(shape, element=facts.element, guessed=True)
                    value.facts = facts
            widened = False
            for node in loop_merges:
                assumed = _merge_facts(node, returned)[0]
                returned[node] = functools.reduce(_common, (value.facts for value in node.inputs), assumed)
                widened |= returned[node] != assumed
            if not widened:
                return

    def _node_facts(self, node: Node, guess: Guess | None) -> list[Facts]:
        if node.op == "Const" or node.op in ops.INPUTS:
            return [value.facts for value in node.outputs]
        if node.op in _FORWARDING:
            return [_derived(value.facts) for value in node.inputs]
        if node.op in ops.DATAFLOW_CONTROL:
            return _dataflow_facts(node)
        if node.op in ops.WHILES and node.bodies:
            return self._loop_facts(node, guess)
        if node.bodies:
            return self._branch_facts(node, guess)
        if (facts := handle_facts(node)) is not None:
            return facts
        if not node.outputs or not _has_shape_function(node):
            return [NO_FACTS] * len(node.outputs)
        key: Hashable = node_key(node)
        if key not in self._shapes:
            self._shapes[key] = self._shape_functions.output_shapes(node)
        shapes = self._shapes[key]
        if shapes is None:
            return [NO_FACTS] * len(node.outputs)
        # Equal results must be one object, since that is how graphs are seen to have the same weights.
        key = key, tuple(value.facts.constant for value in node.inputs if not is_small_constant(value))
        if key not in self._results:
            self._results[key] = _shape_query(node) or _evaluate(node, shapes) or _move_entries(node, shapes)
        known = self._results[key]
        return known or [Facts(shape) for shape in shapes]

    def _branch_facts(self, node: Node, guess: Guess | None) -> list[Facts]:
        joined: list[Facts] = []
        for body in node.bodies.values():
            for argument, operand in zip(body.inputs, operands(node), strict=True):
                argument.facts = _derived(operand.facts)
            self.annotate(body, guess)
            results = [_varying(value.facts) for value in body.outputs]
            joined = list(map(_common, joined, results)) if joined else results
        return joined

    def _loop_facts(self, node: Node, guess: Guess | None) -> list[Facts]:
        """Widens the carried facts until one more iteration changes nothing."""
        body, condition = node.bodies["body"], node.bodies["cond"]
        fixed = [is_invariant(node, index) for index in range(len(node.inputs))]
        carried = [_derived(v.facts) if f else _varying(v.facts) for v, f in zip(node.inputs, fixed, strict=True)]
        while True:
            for argument, facts in zip(body.inputs, carried, strict=True):
                argument.facts = facts
            self.annotate(body, guess)
            widened = [
                facts if is_fixed else _common(facts, result.facts)
                for facts, result, is_fixed in zip(carried, body.outputs, fixed, strict=True)
            ]
            if widened == carried:
                break
            carried = widened
        for argument, facts in zip(condition.inputs, carried, strict=True):
            argument.facts = facts
        self.annotate(condition, guess)
        return carried


def known_entries(value: Value) -> tuple[int | None, ...] | None:
    """The flattened entries of a small integer tensor, with None for those that are not known."""
    count = element_count(value.shape)
    if value.dtype not in _INDEX_DTYPES or count is None or count > SMALL_ELEMENTS:
        return None
    if value.constant is not None:
        return tuple(value.constant.ravel().tolist())
    return value.facts.partial or (None,) * count


def _from_entries(entries: list[int | None], shape: tuple[int, ...], dtype: str) -> Facts:
    if None not in entries:
        return Facts(shape, Constant.of(np.array(entries, dtype).reshape(shape)))
    return Facts(shape, partial=tuple(entries) if any(n is not None for n in entries) else None)


def _derived(facts: Facts) -> Facts:
    return replace(facts, guessed=False) if facts.guessed else facts


def _varying(facts: Facts) -> Facts:
    return Facts(facts.shape, element=facts.element)


def _common(a: Facts, b: Facts) -> Facts:
    return Facts(common_shape(a.shape, b.shape), element=common_element(a.element, b.element))


def _has_shape_function(node: Node) -> bool:
    definition = ops.op_def(node.op)
    return (
        definition is not None
        and not any("func" in attr.type for attr in definition.attr)
        and not any(arg.is_ref for arg in definition.input_arg)
        and all(value.dtype != UNKNOWN_DTYPE for value in node.inputs)
    )


def _merge_facts(node: Node, returned: dict[Node, Facts]) -> list[Facts]:
    parts = [value.facts for value in node.inputs if value.producer.op not in ops.NEXT_ITERATIONS]
    parts += [returned[node]] if node in returned else []
    return [_varying(functools.reduce(_common, parts)) if parts else NO_FACTS, Facts(())]


def _dataflow_facts(node: Node) -> list[Facts]:
    if constant_behind(node) is not None:
        return [node.inputs[0].facts]
    return [_varying(node.inputs[0].facts) for _ in node.outputs]


def constant_behind(node: Node) -> Node | None:
    """The Const, run unconditionally, that this Enter hands to every iteration of a loop."""
    if node.op != "Enter":
        return None
    while node.op == "Enter" and node.attr("is_constant") and not node.control_inputs:
        node = node.inputs[0].producer
    return node if node.op == "Const" and node.outputs[0].is_constant and not node.control_inputs else None


def _shape_query(node: Node) -> list[Facts] | None:
    if node.op not in ("Shape", "ShapeN", "Rank", "Size"):
        return None
    results = []
    for value, output in zip(node.inputs, node.outputs, strict=True):
        if value.shape is None or value.dtype in HANDLE_DTYPES:
            return None
        is_vector = node.op.startswith("Shape")
        scalar = len(value.shape) if node.op == "Rank" else element_count(value.shape)
        entries = list(value.shape) if is_vector else [scalar]
        if any(n is not None and n > np.iinfo(output.dtype).max for n in entries):
            return None
        results.append(_from_entries(entries, (len(entries),) if is_vector else (), output.dtype))
    return results


def _try_run(node: Node, arrays: list[np.ndarray]) -> list[np.ndarray] | None:
    try:
        return run_node(node, arrays)
    except tf.errors.OpError:
        return None  # It raises again, as it should, if the model ever reaches it.


def _evaluate(node: Node, shapes: list[Shape]) -> list[Facts] | None:
    constants = [value.facts.constant for value in node.inputs if value.facts.constant is not None]
    if not constants or len(constants) < len(node.inputs) or node.has_side_effects:
        return None
    # A string may be the name of a file that the op reads.
    if any(value.dtype in ("string", *HANDLE_DTYPES) for value in (*node.inputs, *node.outputs)):
        return None
    input_bytes = sum(constant.nbytes for constant in constants)
    for value, shape in zip(node.outputs, shapes, strict=True):
        count = element_count(shape)
        if count is None and node.op in _BOUNDED:
            count = input_bytes
        if count is None or count * numpy_dtype(value.dtype).itemsize > MAX_FOLDED_BYTES:
            return None
    if input_bytes > MAX_FOLDING_INPUT_BYTES:
        return None
    arrays = _try_run(node, [constant.array for constant in constants])
    if arrays is None:
        return None
    return [Facts(a.shape, Constant.of(a, v.dtype)) for a, v in zip(arrays, node.outputs, strict=True)]


def _move_entries(node: Node, shapes: list[Shape]) -> list[Facts] | None:
    """Runs the op with a marker in place of each unknown entry, and sees where the markers land."""
    if node.op not in _MOVED_INPUTS or any(value.dtype not in _INDEX_DTYPES for value in node.outputs):
        return None
    moved = range(len(node.inputs))[_MOVED_INPUTS[node.op]]
    if not any(node.inputs[i].facts.partial or node.inputs[i].is_constant for i in moved):
        return None
    if any((element_count(shape) or SMALL_ELEMENTS + 1) > SMALL_ELEMENTS for shape in shapes):
        return None
    arrays = []
    for slot, value in enumerate(node.inputs):
        entries = known_entries(value)
        if entries is None or _UNKNOWN_ENTRY in entries or (None in entries and slot not in moved):
            return None
        marked = [_UNKNOWN_ENTRY if n is None else n for n in entries]
        arrays.append(np.array(marked, value.dtype).reshape(value.shape))  # type: ignore[arg-type]
    results = _try_run(node, arrays)
    if results is None:
        return None
    return [
        _from_entries([None if n == _UNKNOWN_ENTRY else n for n in a.ravel().tolist()], a.shape, v.dtype)
        for a, v in zip(results, node.outputs, strict=True)
    ]
