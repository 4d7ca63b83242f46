"""What the rewrites share: the machine's facts, and short ways to read and edit a graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import Editor, array_of, attr, operand, sole_reader

_SAMPLED_ENTRIES = 61
ELEMENTWISE = {
    *("Abs", "Add", "Cast", "Clip", "Div", "Erf", "Exp", "Identity", "Log", "Max", "Min", "Mul", "Neg", "Pow"),
    *("Reciprocal", "Sqrt", "Sub", "Sum", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu"),
    *("Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
}

Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class Machine:
    threads: int
    # ONNX Runtime's convolutions hold this many channels together, and pad to a whole block. 0: they do not.
    block: int


class Tuner(Editor):
    def __init__(self, model: ir.Model, machine: Machine) -> None:
        super().__init__(model, "tuned")
        self.model, self.machine = model, machine
        self.is_guarded = False
        self._constants: dict[Hashable, ir.Value] = {}

    def constant(self, data: Any, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        """Layers that share their weights share what is made of them."""
        array = np.asarray(data, dtype.numpy(), order="C")
        key = dtype, array.shape, array.ravel()[:: 1 + array.size // _SAMPLED_ENTRIES].tobytes()
        earlier = array_of(self._constants.get(key))
        if earlier is None or not np.array_equal(earlier, array):
            self._constants[key] = super().constant(array, dtype)
        return self._constants[key]

    def int64s(self, numbers: Iterable[int]) -> ir.Value:
        return self.constant(list(numbers), ir.DataType.INT64)

    def reshape(self, place: ir.Node, x: ir.Value, sizes: Iterable[int]) -> ir.Value:
        return self.before(place, "Reshape", x, self.int64s(sizes))

    def set_weights(self, node: ir.Node, slot: int, array: np.ndarray) -> None:
        old = operand(node, slot)
        node.replace_input_with(slot, self.constant(array))
        self.release(old)

    def substitute(self, node: ir.Node, result: ir.Value) -> None:
        """Removes the node, and whatever only it read, at once: later steps count the readers of a value."""
        result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        self.replace(node.outputs[0], result)
        self.discard(node.outputs[0])

    def discard(self, value: ir.Value) -> None:
        pending = [value]
        while pending:
            self.release(value := pending.pop())
            node = value.producer()
            if node and node.graph is self.graph and not any(y.uses() or y.is_graph_output() for y in node.outputs):
                pending += [x for x in node.inputs if x is not None]
                self.graph.remove(node, safe=True)

    def require_finite(self, x: ir.Value) -> None:
        """For a rewrite that would spread a NaN or an infinity further than the original does."""
        total = self.apply("ReduceSum", x, keepdims=0)
        if self.is_guarded:
            last = self.graph[-1].outputs[0]
            total = self.after(last, "Add", total, self.graph.outputs.pop())
        total.type = ir.TensorType(ir.DataType.FLOAT)
        self.graph.outputs.append(total)
        self.is_guarded = True


def dims(value: ir.Value) -> Dims:
    """None for a dynamic size. Empty if the rank is not known."""
    return tuple(size if isinstance(size, int) else None for size in value.shape or ())


def static_tail(value: ir.Value) -> list[int] | None:
    """The sizes after the batch, if all are known."""
    sizes = [size for size in dims(value)[1:] if size]
    return sizes if len(sizes) + 1 == len(dims(value)) else None


def fed_inputs(node: ir.Node) -> list[ir.Value]:
    """Those that are not constants."""
    return [x for x in node.inputs if x is not None and not x.is_initializer()]


def maker(value: ir.Value, *ops: str) -> ir.Node | None:
    """The producer, if it is one of these ops and one node reads the value's contents."""
    node = value.producer()
    return node if node is not None and node.op_type in ops and sole_reader(value) else None


def float_array(value: ir.Value | None) -> np.ndarray | None:
    array = array_of(value)
    return array if array is not None and array.dtype == np.float32 and array.size else None


def dense_kernel(node: ir.Node) -> np.ndarray | None:
    """The weights of a 2-D convolution of one group, if they and its bias are float32 constants."""
    if node.op_type != "Conv" or attr(node, "group", 1) != 1:
        return None
    kernel, *bias = map(float_array, node.inputs[1:])
    return kernel if kernel is not None and kernel.ndim == 4 and all(x is not None for x in bias) else None


def per_channel(array: np.ndarray | None, channels: int) -> np.ndarray | None:
    """The entry for each channel, if a channels-first image would read no other axis of the array."""
    if array is None or array.ndim > 4:
        return None
    shape = (1,) * (4 - array.ndim) + array.shape
    return np.broadcast_to(array.ravel(), channels) if shape in ((1, 1, 1, 1), (1, channels, 1, 1)) else None
