"""Non-maximum suppression."""

from __future__ import annotations

import math

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.nested import Part, finish
from tftrt_py.lowering.registry import dims, lowers, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import unsqueeze
from tftrt_py.lowering.rules.fill import expanded
from tftrt_py.lowering.rules.pad import padded
from tftrt_py.lowering.rules.shape import reshaped, transposed
from tftrt_py.lowering.rules.slice import Cut, sliced, taken
from tftrt_py.lowering.rules.symbolic import Expr, Operand
from tftrt_py.lowering.rules.unary import is_finite

_MAX_CANDIDATES = 5000  # TensorRT drops all but this many boxes of an image before it starts.
_MAX_TOP_K = 3840
_MAX_LOOPED = 256  # The loop compares every pair of boxes.


def _threshold(b: Builder, value: Value) -> Operand:
    sym.require(b, dims(value) == (), "a threshold is not a scalar")
    return sym.floats(b, value) if value.constant is None else float(value.constant)


def _check_iou(b: Builder, iou: Operand) -> None:
    sym.require(b, (iou >= 0) & (iou <= 1), "the IoU threshold is not between 0 and 1")


def _overlaps(b: Builder, boxes: Expr) -> Expr:
    """The IoU of every pair of boxes, whose corners may come in either order."""
    first, second = (boxes.apply("Gather", b.int64s(pair), axis=1) for pair in ([0, 1], [2, 3]))
    low, high = sym.minimum(first, second), sym.maximum(first, second)

    def area(sides: Expr) -> Expr:
        return sides.apply("ReduceProd", b.int64s([-1]), keepdims=0)

    lows, highs = (x.apply("Unsqueeze", b.int64s([1])) for x in (low, high))
    shared, own = area(sym.maximum(sym.minimum(highs, high) - sym.maximum(lows, low), 0.0)), area(high - low)
    return sym.where(shared > 0.0, shared / (sym.trailing(own) + own - shared), 0.0)


def _kept_by_loop(b: Builder, node: Node, count: int, most: Operand, iou: Operand, floor: Operand) -> OnnxValue:
    """Each step keeps the best box that is left, and strikes out those that it overlaps."""
    boxes, scores = (sym.floats(b, value) for value in node.inputs[:2])
    _check_iou(b, iou)
    b.require(is_finite(b, boxes.value))
    strikes = (_overlaps(b, boxes) > iou) | sym.equal(*sym.grid(b, count, count))
    start = unsqueeze(b, sym.where(scores > floor, scores, -math.inf).value, [0])

    inner = b.subgraph()
    inputs = [inner.input("int64", ()), inner.input("bool", ()), inner.input("float32", (1, count))]
    left = Expr(inner, inputs[2], "float32")
    best = inner.op("ArgMax", left.value, axis=1, keepdims=0)
    is_box = left.apply("ReduceMax", inner.int64s([1]), keepdims=0) > -math.inf
    struck = Expr(inner, inner.op("Gather", strikes.value, best), "bool")
    parts = [
        Part(b.constant(True, "bool"), "bool", ()),
        Part(sym.where(struck, -math.inf, left).value, "float32", (1, count)),
        Part(sym.where(is_box, Expr(inner, best), -1).value, "int64", (1,)),
    ]
    steps = max(1, min(most, count)) if sym.is_known(most) else count
    body = finish(inner, "body", inputs, parts)
    _, picks = b.ops("Loop", b.constant(steps, "int64"), None, start, outputs=2, body=body)
    picked = Expr(b, reshaped(b, picks, [steps]))
    found = sym.astype(picked >= 0, "int64").apply("ReduceSum")
    return sliced(b, picked.value, [Cut(0, 0, sym.minimum(sym.as_size(found), most))])


def _selected(
    b: Builder,
    boxes: OnnxValue,
    scores: OnnxValue,
    count: Operand,
    most: Operand,
    iou: Operand,
    floor: Operand,
) -> OnnxValue:
    """Rows of (image, class, box), for scores of [image, class, box] with `count` of them in an image."""
    if b.flavour == "rtx":
        raise Unsupported("TensorRT-RTX has no NonMaxSuppression")
    _check_iou(b, iou)
    if (count <= _MAX_CANDIDATES) is not True:
        passing = sym.astype(Expr(b, scores, "float32") > floor, "int64").apply("ReduceSum", b.int64s([1, 2]))
        b.require((passing <= _MAX_CANDIDATES).value)
    thresholds = (sym.tensor(b, sym.trailing(x), "float32") for x in (iou, floor))
    return b.op("NonMaxSuppression", boxes, scores, sym.vector(b, [most]), *thresholds)


@lowers(*(f"NonMaxSuppression{version}" for version in ("", "V2", "V3", "V4", "V5")), dtypes=None)
def non_max_suppression(b: Builder, node: Node) -> list[OnnxValue]:
    """In float32, and not soft suppression. TensorRT-RTX takes a static number of boxes, up to 256."""
    boxes, scores, limit, *settings = node.inputs
    sym.require(b, boxes.dtype == "float32", f"{boxes.dtype} is not supported for this op")
    if len(settings) > 2 and require_constant(settings[2], "soft_nms_sigma") != 0:
        raise Unsupported("TensorRT has no soft suppression")
    iou = _threshold(b, settings[0]) if settings else node.attr("iou_threshold")
    floor = _threshold(b, settings[1]) if len(settings) > 1 else -math.inf
    most, count = sym.natural(b, sym.entries(b, limit)[0], "max_output_size"), sym.size_of(b, scores, 0)
    sym.require_same_sizes(b, sym.sizes_of(b, boxes), [count, 4])
    if b.flavour == "rtx" and sym.is_known(count) and 0 < count <= _MAX_LOOPED:
        kept = _kept_by_loop(b, node, count, most, iou, floor)
    else:
        batched = unsqueeze(b, b.value(boxes), [0]), unsqueeze(b, b.value(scores), [0, 1])
        kept = taken(b, _selected(b, *batched, count, most, iou, floor), 2, 1)
    results, valid = [b.cast(kept, "int32")], Expr(b, b.op("Shape", kept))
    if node.op == "NonMaxSuppressionV5":
        results.append(b.op("Gather", b.value(scores), kept))
    if node.attr("pad_to_max_output_size"):
        results = [reshaped(b, padded(b, x, [(0, most - valid)]), [most]) for x in results]
    return [*results, b.cast(sym.scalar(b, valid), "int32")][: len(node.outputs)]


@lowers("CombinedNonMaxSuppression", dtypes=None)
def combined_non_max_suppression(b: Builder, node: Node) -> list[OnnxValue]:
    """Classic TensorRT only. The output sizes and the number of classes must be constant."""
    box_input, score_input = node.inputs[:2]
    per_class, total = (require_constant(value, "the output size").item() for value in node.inputs[2:4])
    batch, count, classes = sym.sizes_of(b, score_input)
    variants = dims(box_input)[2]
    sym.require(b, sym.is_known(classes) and variants in (1, classes), "the number of classes must be static")
    sym.require_same_sizes(b, sym.sizes_of(b, box_input), [batch, count, variants, 4])
    total = min(total, per_class * classes) if node.attr("pad_per_class") else total
    sym.require(b, per_class > 0 and 0 < total <= _MAX_TOP_K, f"the output size must be 1 to {_MAX_TOP_K}")

    # Where each class has its own boxes, it is an image to ONNX.
    sizes = [batch * variants, classes // variants, count]
    boxes = reshaped(b, transposed(b, b.value(box_input), [0, 2, 1, 3]), [sizes[0], count, 4])
    scores = reshaped(b, transposed(b, b.value(score_input), [0, 2, 1]), sizes)
    kept = _selected(b, boxes, scores, count * sizes[1], per_class, *(_threshold(b, v) for v in node.inputs[4:]))
    lowest = b.constant(-math.inf, "float32")
    survivors = b.op("ScatterND", expanded(b, lowest, sizes), kept, b.op("GatherND", scores, kept))
    margin = (0, sym.maximum(total - count * classes, 0))
    ranked = padded(b, reshaped(b, survivors, [batch, count * classes]), [(0, 0), margin], lowest)
    top, top_positions = b.ops("TopK", ranked, b.int64s([total]), outputs=2)

    best = Expr(b, top, "float32")
    is_valid = best > -math.inf
    positions = sym.where(is_valid, Expr(b, top_positions), 0)
    rows = sym.trailing(positions % (count * variants)).value
    corners = Expr(b, b.op("GatherND", reshaped(b, boxes, [batch, -1, 4]), rows, batch_dims=1), "float32")
    if node.attr("clip_boxes"):
        corners = sym.clamp(corners, 0, 1)
    return [
        sym.where(sym.trailing(is_valid), corners, 0.0).value,
        sym.where(is_valid, best, 0.0).value,
        sym.astype(positions // count, "float32").value,
        b.op("ReduceSum", b.cast(is_valid.value, "int32"), b.int64s([1]), keepdims=0),
    ]
