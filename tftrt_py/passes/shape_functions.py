"""Asks TensorFlow's own shape functions about one node at a time."""

from __future__ import annotations

from collections.abc import Hashable

import tensorflow as tf

from tftrt_py.graph.fingerprint import facts_key, is_small_constant
from tftrt_py.graph.ir import Node, Value
from tftrt_py.graph.types import Shape


class ShapeFunctions:
    """Builds each node in a scratch graph, on stand-ins that carry no weights."""

    def __init__(self) -> None:
        self._graph = tf.Graph()
        self._stand_ins: dict[Hashable, tf.Tensor] = {}

    def output_shapes(self, node: Node) -> list[Shape] | None:
        """None if TensorFlow rejects the node on such inputs."""
        attrs = {name: node.attrs[name] for name in node.attrs if name[0] != "_"}
        with self._graph.as_default():
            inputs = [self._stand_in(value) for value in node.inputs]
            try:
                operation = self._graph.create_op(node.op, inputs, attrs=attrs)
            except (ValueError, TypeError, tf.errors.OpError):
                return None
        return [None if t.shape.rank is None else tuple(t.shape.as_list()) for t in operation.outputs]

    def _stand_in(self, value: Value) -> tf.Tensor:
        key = facts_key(value)
        if key not in self._stand_ins:
            self._stand_ins[key] = self._make_stand_in(value)
        return self._stand_ins[key]

    @staticmethod
    def _make_stand_in(value: Value) -> tf.Tensor:
        dtype, partial = value.dtype, value.facts.partial
        if is_small_constant(value):
            return tf.constant(value.constant, dtype)
        if partial is not None and value.shape == (len(partial),):
            # Shape functions see through a Pack, entry by entry.
            entries = [tf.compat.v1.placeholder(dtype, ()) if n is None else tf.constant(n, dtype) for n in partial]
            return tf.raw_ops.Pack(values=entries)
        return tf.compat.v1.placeholder(dtype, value.shape)
