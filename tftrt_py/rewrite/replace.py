"""Swaps a segment for an engine node and its fallback, and swaps it back."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tftrt_py.graph import ops
from tftrt_py.graph.attrs import shapes_attr, type_attr, types_attr
from tftrt_py.graph.bodies import operands
from tftrt_py.graph.frames import has_dataflow_control
from tftrt_py.graph.ir import Facts, Graph, Node
from tftrt_py.graph.types import Constant, numpy_dtype
from tftrt_py.passes.inline import splice
from tftrt_py.rewrite.extract import boundary_of, extract
from tftrt_py.rewrite.grouping import device_of
from tftrt_py.runtime.graphs import INLINE_BYTES
from tftrt_py.runtime.pack import Blobs, read_array

# Stores a weight, and returns the digest under which the weights op finds it.
StoreWeight = Callable[[Constant], str]
# The way back, from a digest, a type and a shape.
StoredWeights = Callable[[str, str, tuple[int, ...]], Constant]


def replace_segment(graph: Graph, nodes: Sequence[Node], name: str, store: StoreWeight) -> Node:
    """Returns the engine node, whose key is yet to be set.

    The fallback is an If in the graph, because calling TensorFlow from inside a kernel can deadlock.
    """
    boundary = boundary_of(graph, nodes)
    device = next(filter(None, (device_of(graph, node) for node in nodes)), "")
    result_types = types_attr(value.dtype for value in boundary.outputs)
    attrs = {
        "Tin": types_attr(value.dtype for value in boundary.inputs),
        "Tout": result_types,
        "engine_name": AttrValue(s=name.encode()),
    }
    engine = graph.add(f"tftrt/{name}", ops.ENGINE, boundary.inputs, attrs, device)
    engine.run_after(boundary.waits_for)
    ok, *results = engine.outputs

    native = extract(f"{name}_native_segment", nodes, boundary)
    for inner in native.walk():
        for node in inner:
            if "_gradient_op_type" in node.attrs:
                node.set_attr("_gradient_op_type", None)  # Or the loader warns that it cannot find the gradient.
        externalize_weights(inner, [node for node in inner if is_weight(node)], store)
    served, fallback = Graph(f"{name}_served", True), Graph(f"{name}_fallback", True)
    for branch in (served, fallback):
        for index, value in enumerate((*results, *boundary.inputs)):
            branch.add_argument(f"operand_{index}", value.dtype, None)
    # A call of its own is placed across devices like the original, and is set up only when first taken.
    # Inlined, its control edges would lead Grappler to give the If a Switch's dead output.
    native.stays_a_call = True
    call_attrs = {"Tin": attrs["Tin"], "Tout": result_types}
    call = fallback.add("native", "StatefulPartitionedCall", fallback.inputs[len(results) :], call_attrs)
    call.bodies = {"f": native}
    for branch, values in ((served, served.inputs[: len(results)]), (fallback, call.outputs)):
        for index, value in enumerate(values):
            branch.add_output(value, f"result_{index}")

    shapes = shapes_attr(value.shape for value in boundary.outputs)
    choice_attrs = {
        "Tcond": type_attr("bool"),
        "Tin": types_attr(value.dtype for value in served.inputs),
        "Tout": result_types,
        "output_shapes": shapes,
        "_output_shapes": shapes,
    }
    choice = graph.add(f"{engine.name}/result", "If", [ok, *results, *boundary.inputs], choice_attrs, device)
    choice.bodies = {"then_branch": served, "else_branch": fallback}

    members = set(nodes)
    for old, new in zip(boundary.outputs, choice.outputs, strict=True):
        new.facts = Facts(old.shape)
        graph.replace_uses(old, new)
    for node in nodes:
        for user in [user for user in node.control_users if user not in members]:
            user.drop_control_input(node)
            user.run_after([choice])
        if node in graph.targets or (graph.is_function and node.has_side_effects):
            graph.targets[choice] = None
    graph.remove(nodes)
    return engine


def is_weight(node: Node, over_bytes: int = INLINE_BYTES) -> bool:
    constant = node.outputs[0].facts.constant if node.op == "Const" else None
    return constant is not None and constant.dtype != "string" and constant.nbytes > over_bytes


def externalize_weights(graph: Graph, constants: Sequence[Node], store: StoreWeight) -> None:
    """Replaces Const nodes by one op that reads them from the model's weights pack."""
    if not constants:
        return
    values = [node.outputs[0] for node in constants]
    index = [[store(value.facts.constant), value.shape] for value in values if value.facts.constant]
    attrs = {
        "dtypes": types_attr(value.dtype for value in values),
        "index": AttrValue(s=json.dumps(index, separators=(",", ":")).encode()),
        "_output_shapes": shapes_attr(value.shape for value in values),
    }
    weights = graph.add("tftrt/weights", ops.WEIGHTS, attrs=attrs)
    for node, value in zip(constants, weights.outputs, strict=True):
        weights.run_after(node.control_inputs)
        graph.replace_node(node, [value], [weights])


def unwrap_engines(graph: Graph, weights: StoredWeights) -> bool:
    """Puts back each engine's native segment, and each weight as a Const. Calls must be inlined first."""
    # Innermost first, so that a native segment has its weights back before it is spliced in.
    return sum(_unwrap(inner, weights) for inner in reversed(list(graph.walk()))) > 0


def _unwrap(graph: Graph, weights: StoredWeights) -> bool:
    changed = False
    in_frames = has_dataflow_control(graph)
    for node in graph:
        if node.op == ops.WEIGHTS:
            entries = zip(json.loads(node.attr("index")), node.outputs, strict=True)
            constants = [weights(digest, value.dtype, tuple(shape)) for (digest, shape), value in entries]
            values = [graph.add_constant("weight", constant) for constant in constants]
            for value in values:
                value.producer.run_after(node.control_inputs)
            graph.replace_node(node, values, list(node.control_inputs))
        elif node.op == ops.LOAD_PACK:
            graph.replace_node(node, [], list(node.control_inputs))
        elif node.op in ops.IFS and node.bodies and node.inputs[0].producer.op == ops.ENGINE:
            engine = node.inputs[0].producer
            # The fallback does not read the engine's results, so any tensor can stand for them.
            arguments = [engine.inputs[0] if v.producer is engine else v for v in operands(node)]
            node.set_inputs(engine.inputs)
            if engine in node.control_inputs:
                node.drop_control_input(engine)
            node.run_after(engine.control_inputs)
            graph.replace_node(engine, [engine.inputs[0]] * len(engine.outputs), [node])
            splice(graph, node, node.bodies["else_branch"], arguments, in_frames)
        else:
            continue
        changed = True
    return changed


def stored_weights(blobs: Blobs) -> StoredWeights:
    @functools.cache
    def constant(digest: str, dtype: str, shape: tuple[int, ...]) -> Constant:
        def load() -> np.ndarray:
            return read_array(blobs, digest, numpy_dtype(dtype), shape)

        return Constant(dtype, shape, load)

    return constant
