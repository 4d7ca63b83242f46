"""Runs nodes one at a time on TensorFlow's CPU kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.eager import context, execute

from tftrt_py.graph import ops
from tftrt_py.graph.attrs import decode
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.graph.types import numpy_dtype
from tftrt_py.segment import last_uses


@contextlib.contextmanager
def eager_on_cpu() -> Iterator[None]:
    """Also for callers who are building a graph, or who turned eager execution off."""
    with context.eager_mode(), tf.device("/device:CPU:0"):
        context.ensure_initialized()
        yield


def run_node(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    with eager_on_cpu():
        return _to_arrays(_run_kernel(node, _to_tensors(arrays, node.inputs)), node.outputs)


def run_graph(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a function graph, freeing each tensor after its last use."""
    with eager_on_cpu():
        return _to_arrays(_run_function(graph, _to_tensors(arrays, graph.inputs)), graph.outputs)


def _to_tensors(arrays: Sequence[Any], values: Sequence[Value]) -> list[tf.Tensor]:
    return [tf.constant(array, value.dtype) for array, value in zip(arrays, values, strict=True)]


def _to_arrays(tensors: Sequence[tf.Tensor], values: Sequence[Value]) -> list[np.ndarray]:
    return [np.asarray(t.numpy(), numpy_dtype(v.dtype)) for t, v in zip(tensors, values, strict=True)]


def _run_function(graph: Graph, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    live = dict(zip(graph.inputs, arguments, strict=True))
    roots = [*(value.producer for value in graph.outputs), *graph.targets]
    order = [node for node in graph.order(roots) if node.op != ops.ARGUMENT]
    freed = last_uses(order, lambda node: node.inputs, lambda node: node.outputs, set(graph.outputs))
    for node, done in zip(order, freed, strict=True):
        live.update(zip(node.outputs, _run(node, [live[value] for value in node.inputs]), strict=True))
        for value in done:
            del live[value]
    return [live[value] for value in graph.outputs]


def _run(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    if node.op == "Const":
        [value] = node.outputs
        return _to_tensors([value.constant if value.is_constant else node.attr("value")], [value])
    if node.op in ops.IFS:
        return _run_function(node.bodies["then_branch" if inputs[0] else "else_branch"], inputs[1:])
    if node.op in ops.CASES:
        branches, index = list(node.bodies.values()), int(inputs[0])
        return _run_function(branches[index if 0 <= index < len(branches) else -1], inputs[1:])
    if node.op in ops.WHILES:
        while _run_function(node.bodies["cond"], inputs)[0]:
            inputs = _run_function(node.bodies["body"], inputs)
        return inputs
    return _run_kernel(node, inputs)


def _run_kernel(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    definition = ops.op_def(node.op)
    assert definition is not None
    attrs: list[Any] = []
    for attr in definition.attr:
        value = ops.attr_or_default(definition, node.attrs, attr.name)
        attrs += [attr.name, _eager_attr(value, attr.type)]
    results = execute.quick_execute(node.op.encode(), len(node.outputs), inputs, tuple(attrs), context.context())
    return results or []


def _eager_attr(attr: AttrValue, kind: str) -> Any:
    raw = {"type": attr.type, "list(type)": list(attr.list.type), "string": attr.s}
    if kind in raw:
        return raw[kind]
    return (decode(attr) or []) if kind.startswith("list") else decode(attr)
