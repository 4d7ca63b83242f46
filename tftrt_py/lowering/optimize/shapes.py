"""The type and symbolic shape of a node's first output."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from tftrt_py.lowering.builder import FAR
from tftrt_py.lowering.optimize import nodes
from tftrt_py.lowering.optimize.facts import Facts
from tftrt_py.lowering.optimize.nodes import operands, optional
from tftrt_py.lowering.optimize.sizes import Size, Sizes, broadcast_shapes, fresh, product, quotient
from tftrt_py.precision.edit import attr


def output_type(node: ir.Node) -> ir.DataType | None:
    op = node.op_type
    if op in nodes.PREDICATES:
        return ir.DataType.BOOL
    if op == "Cast":
        return ir.DataType(attr(node, "to"))
    if op in ("Shape", "ArgMax", "ArgMin"):
        return ir.DataType.INT64
    return operands(node)[op == "Where"].dtype if op in _SHAPES else None


def output_shape(facts: Facts, node: ir.Node) -> Sizes | None:
    function = _SHAPES.get(node.op_type)
    if function is None:
        return None
    shape = facts.shape(operands(node)[0])
    if shape is None and node.op_type == "Transpose":
        shape = tuple(fresh() for _ in attr(node, "perm"))
    return None if shape is None else function(facts, node, shape)


def reduced_axes(facts: Facts, node: ir.Node, rank: int) -> list[int] | None:
    if node.op_type.startswith("Arg"):
        return [attr(node, "axis", 0) % rank]
    axes = [] if optional(node, 1) is None else facts.axes(node.inputs[1], rank)
    if axes == [] and not attr(node, "noop_with_empty_axes"):
        return list(range(rank))
    return None if axes is None else sorted(axes)


def sliced_axes(facts: Facts, node: ir.Node, rank: int) -> list[int] | None:
    if optional(node, 3) is not None:
        return facts.axes(node.inputs[3], rank)
    starts = facts.entries(operands(node)[1])
    return None if starts is None else list(range(len(starts)))


def _elementwise(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    shapes = [facts.shape(value) for value in node.inputs if value is not None]
    return None if None in shapes else broadcast_shapes(shape or () for shape in shapes)


def _reduction(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    axes, keep = reduced_axes(facts, node, len(x)), attr(node, "keepdims", 1)
    if axes is None:
        return None
    return tuple(1 if axis in axes else n for axis, n in enumerate(x) if keep or axis not in axes)


def _sizes_in(facts: Facts, value: ir.Value) -> list[Size] | None:
    entries = facts.entries(value)
    return None if entries is None else [fresh() if n is None else n for n in entries]


def _reshape(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    entries = facts.entries(operands(node)[1])
    if entries is None:
        return None
    if not attr(node, "allowzero"):
        entries = tuple(x[axis] if n == 0 and axis < len(x) else n for axis, n in enumerate(entries))
    sizes = [fresh() if n is None else n for n in entries]
    if -1 in sizes:
        rest = quotient(product(x), product(n for n in sizes if n != -1))
        sizes[sizes.index(-1)] = fresh() if rest is None else rest
    return tuple(sizes)


def _squeeze(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    axes = facts.axes(optional(node, 1), len(x))
    return None if axes is None else tuple(n for axis, n in enumerate(x) if axis not in axes)


def _unsqueeze(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    axes = facts.integers(node.inputs[1])
    if axes is None:
        return None
    sizes = list(x)
    for axis in sorted(axis % (len(x) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _concat(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    axis = attr(node, "axis") % len(x)
    lengths = [shape[axis] if (shape := facts.shape(part)) else None for part in operands(node)]
    known = [n for n in lengths if isinstance(n, int)]
    return (*x[:axis], sum(known) if known == lengths else fresh(), *x[axis + 1 :])


def _gather(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    axis, indices = attr(node, "axis", 0) % len(x), facts.shape(operands(node)[1])
    return None if indices is None else x[:axis] + indices + x[axis + 1 :]


def _slice(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    axes = sliced_axes(facts, node, len(x))
    if axes is None:
        return tuple(fresh() for _ in x)
    starts, ends = facts.integers(node.inputs[1]), facts.entries(operands(node)[2])
    steps = [1] * len(axes) if optional(node, 4) is None else facts.integers(node.inputs[4])
    sizes = list(x)
    for i, axis in enumerate(axes):
        sizes[axis] = _sliced_size(x[axis], starts[i], ends[i], steps[i]) if starts and ends and steps else fresh()
    return tuple(sizes)


def _sliced_size(size: Size, start: int, end: Size | None, step: int) -> Size:
    if (start, end, step) in ((0, size, 1), (0, FAR, 1), (-1, -FAR, -1)):
        return size
    return len(range(size)[start:end:step]) if isinstance(size, int) and isinstance(end, int) and step > 0 else fresh()


def _pad(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    pads = facts.entries(operands(node)[1])
    if pads is None or optional(node, 3) is not None:
        return tuple(fresh() for _ in x)
    return tuple(_padded(*terms) for terms in zip(x, pads[: len(x)], pads[len(x) :], strict=True))


def _padded(size: Size, before: Size | None, after: Size | None) -> Size:
    if not (isinstance(before, int) and isinstance(after, int)):
        return fresh()
    return size + before + after if isinstance(size, int) else fresh() if before + after else size


def _window(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    count = len(x) - 2
    weights = facts.shape(operands(node)[1]) if node.op_type in nodes.CONVOLUTIONS else None
    kernel = attr(node, "kernel_shape")
    if node.op_type == "ConvTranspose":
        channels = product([weights[1], attr(node, "group", 1)]) if weights else fresh()
    else:
        channels = (weights[0] if weights else fresh()) if node.op_type == "Conv" else x[1]
    if node.op_type == "ConvTranspose" or not kernel or attr(node, "auto_pad") or attr(node, "ceil_mode"):
        return (x[0], channels, *(fresh() for _ in range(count)))
    strides, dilations = (attr(node, name, [1] * count) for name in ("strides", "dilations"))
    pads, sizes = attr(node, "pads", [0] * 2 * count), []
    for i, size in enumerate(x[2:]):
        starts = _padded(size, pads[i] + pads[count + i], (1 - kernel[i]) * dilations[i])
        if strides[i] > 1:
            starts = -(-starts // strides[i]) if isinstance(starts, int) else fresh()
        sizes.append(starts)
    return (x[0], channels, *sizes)


def _matmul(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    y = facts.shape(operands(node)[1])
    if y is None or min(len(x), len(y)) < 2:
        return None
    return (*broadcast_shapes([x[:-2], y[:-2]]), x[-2], y[-1])


def _expand(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    sizes = _sizes_in(facts, operands(node)[1])
    return None if sizes is None else broadcast_shapes([x, tuple(sizes)])


def _tile(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    repeats = _sizes_in(facts, operands(node)[1])
    return None if repeats is None else tuple(map(product, zip(x, repeats, strict=True)))


def _range(facts: Facts, node: ir.Node, x: Sizes) -> Sizes | None:
    start, limit, step = operands(node)
    [count] = facts.entries(limit) or [None]
    is_count = facts.number(start) == 0 and facts.number(step) == 1 and count is not None
    return (count if count and is_count and not (isinstance(count, int) and count < 0) else fresh(),)


def _same(facts: Facts, node: ir.Node, x: Sizes) -> Sizes:
    return x


def _same_rank(facts: Facts, node: ir.Node, x: Sizes) -> Sizes:
    return tuple(fresh() for _ in x)


_SHAPES: dict[str, Callable[[Facts, ir.Node, Sizes], Sizes | None]] = {
    **dict.fromkeys(nodes.ELEMENTWISE, _elementwise),
    **dict.fromkeys([*nodes.REDUCTIONS, "ArgMax", "ArgMin"], _reduction),
    **dict.fromkeys([*nodes.CONVOLUTIONS, "MaxPool", "AveragePool"], _window),
    **dict.fromkeys(
        [
            "Softmax",
            "LogSoftmax",
            "LayerNormalization",
            "BatchNormalization",
            "LRN",
            "CumSum",
            "Trilu",
            "ScatterND",
        ],
        _same,
    ),
    **dict.fromkeys(["Resize", "DepthToSpace", "SpaceToDepth", "GatherElements", "Split"], _same_rank),
    **dict.fromkeys(["LSTM", "GRU"], lambda facts, node, x: (x[0], 1, x[1], attr(node, "hidden_size"))),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "GlobalAveragePool": lambda facts, node, x: x[:2] + (1,) * (len(x) - 2),
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda facts, node, x: (len(x[attr(node, "start") : attr(node, "end")]),),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda facts, node, x: tuple(x[axis] for axis in attr(node, "perm", range(len(x))[::-1])),
    "Unsqueeze": _unsqueeze,
}
