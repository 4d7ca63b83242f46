"""The fused recurrent cells of TensorFlow 1."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.graph.types import Shape, shape_fits
from tftrt_py.lowering.builder import FAR, Builder, OnnxValue
from tftrt_py.lowering.nested import Part, finish
from tftrt_py.lowering.registry import dims, lowers, rank
from tftrt_py.lowering.rules.arithmetic import (
    apply,
    as_float32,
    clamp,
    from_float32,
    require_same_shape,
    require_same_size,
    unsqueeze,
)
from tftrt_py.lowering.rules.slice import Cut, sliced
from tftrt_py.lowering.scalars import count_of, positions, require_ascending, size_at, tensor

# Where the cell state and the hidden state are among the results of an LSTM op.
_STATES = (1, 6)


def _check_shapes(values: Sequence[Value], shapes: Sequence[Shape]) -> None:
    for value, shape in zip(values, shapes, strict=True):
        if None in dims(value) or not shape_fits(value.shape, shape):
            raise Unsupported("the shapes of its weights are dynamic, or do not agree")


def _units(b: Builder, x: Value, h: Value) -> int:
    units = dims(h)[1] if rank(h) == 2 and rank(x) >= 2 else None
    if not units:
        raise Unsupported("its number of units is not static")
    require_same_size(b, x, rank(x) - 2, h, 0)
    return units


class _Lstm:
    """One step, in float32, with the product of the input taken out so that it can serve many steps."""

    def __init__(self, b: Builder, node: Node) -> None:
        x, cs, h, weights, *peepholes, bias = node.inputs[-8:]
        self.node, self.units = node, _units(b, x, h)
        require_same_shape(b, cs, h)
        _check_shapes([weights, bias], [(None, 4 * self.units), (4 * self.units,)])
        self.peepholes = []
        if node.attr("use_peephole"):
            _check_shapes(peepholes, [(self.units,)] * 3)
            self.peepholes = [as_float32(b, value) for value in peepholes]
        matrix = as_float32(b, weights)
        self.recurrent = sliced(b, matrix, [Cut(0, -self.units, FAR)])
        product = b.op("MatMul", as_float32(b, x), sliced(b, matrix, [Cut(0, 0, -self.units)]))
        self.projected = b.op("Add", product, as_float32(b, bias))
        self.start = [as_float32(b, cs), as_float32(b, h)]

    def step(self, b: Builder, projected: OnnxValue, cs: OnnxValue, h: OnnxValue) -> list[OnnxValue]:
        def gate(z: OnnxValue, state: OnnxValue, peephole: int) -> OnnxValue:
            if self.peepholes:
                z = b.op("Add", z, b.op("Mul", state, self.peepholes[peephole]))
            return b.op("Sigmoid", z)

        total = b.op("Add", projected, b.op("MatMul", h, self.recurrent))
        i, ci, f, o = b.ops("Split", total, b.int64s([self.units] * 4), outputs=4, axis=1)
        if self.node.op == "BlockLSTMV2":
            ci, f = f, ci
        if forget_bias := self.node.attr("forget_bias"):
            f = apply(b, "Add", f, forget_bias)
        i, f, ci = gate(i, cs, 0), gate(f, cs, 1), b.op("Tanh", ci)
        cs = b.op("Add", b.op("Mul", i, ci), b.op("Mul", f, cs))
        if (limit := self.node.attr("cell_clip")) > 0:
            cs = clamp(b, cs, -limit, limit, "float32")
        o, co = gate(o, cs, 2), b.op("Tanh", cs)
        return [i, cs, f, o, ci, co, b.op("Mul", o, co)]


@lowers("LSTMBlockCell", dtypes=("float32", "float16"))
def lstm_cell(b: Builder, node: Node) -> list[OnnxValue]:
    """The shapes of the weights must be static."""
    cell = _Lstm(b, node)
    return [from_float32(b, y, node.attr("T")) for y in cell.step(b, cell.projected, *cell.start)]


@lowers("BlockLSTM", "BlockLSTMV2", dtypes=("float32", "float16"))
def block_lstm(b: Builder, node: Node) -> list[OnnxValue | None]:
    """The shapes of the weights must be static. Every result is zero from `seq_len_max` on."""
    cell, length, wanted = _Lstm(b, node), size_at(b, node.inputs[1], 0), count_of(b, node.inputs[0])
    require_ascending(b, 0, wanted, length)
    require_ascending(b, 1, length)
    used, shape = [value for value in node.outputs if value.uses], dims(node.inputs[3])

    inner = b.subgraph()
    step, states = inner.input("int64", ()), [inner.input("float32", shape) for _ in _STATES]
    results = cell.step(inner, inner.op("Gather", cell.projected, step), *states)
    body = finish(
        inner,
        "body",
        [inner.input("int64", ()), inner.input("bool", ()), step, *states],
        [
            Part(b.constant(True, "bool"), "bool", ()),
            Part(inner.op("Add", step, tensor(b, 1)), "int64", ()),
            *(Part(results[index], "float32", shape) for index in (*_STATES, *(v.index for v in used))),
        ],
    )
    outputs = b.ops("Loop", tensor(b, length), None, tensor(b, 0), *cell.start, outputs=3 + len(used), body=body)
    within = unsqueeze(b, b.op("Less", positions(b, length), tensor(b, wanted)), [1, 2])
    masked = {value: apply(b, "Where", within, y, 0.0) for value, y in zip(used, outputs[3:], strict=True)}
    return [from_float32(b, masked[value], value.dtype) if value.uses else None for value in node.outputs]


@lowers("GRUBlockCell", dtypes=("float32",))
def gru_cell(b: Builder, node: Node) -> list[OnnxValue]:
    """The shapes of the weights must be static."""
    units = _units(b, *node.inputs[:2])
    _check_shapes(node.inputs[2:], [(None, 2 * units), (None, units), (2 * units,), (units,)])
    x, h, gate_weights, candidate_weights, gate_bias, candidate_bias = b.values(node.inputs)

    def dense(state: OnnxValue, weights: OnnxValue, bias: OnnxValue) -> OnnxValue:
        return b.op("Add", b.op("MatMul", b.op("Concat", x, state, axis=1), weights), bias)

    gates = b.op("Sigmoid", dense(h, gate_weights, gate_bias))
    reset, update = b.ops("Split", gates, b.int64s([units] * 2), outputs=2, axis=1)
    candidate = b.op("Tanh", dense(b.op("Mul", h, reset), candidate_weights, candidate_bias))
    return [reset, update, candidate, b.op("Add", b.op("Mul", update, b.op("Sub", h, candidate)), candidate)]
