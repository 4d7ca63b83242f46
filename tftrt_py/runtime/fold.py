"""Evaluates the nodes that only rearrange or rescale weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

# A broadcast or gather may give this many elements more than it read.
_SPARE_ELEMENTS = 4096


class _Grows(Exception):
    """The result would be much larger than the operands."""


def _limit_growth(size: int, *operands: np.ndarray) -> None:
    if size > 2 * sum(operand.size for operand in operands) + _SPARE_ELEMENTS:
        raise _Grows


def _broadcasting(function: np.ufunc) -> Callable[..., np.ndarray]:
    def evaluate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        _limit_growth(math.prod(np.broadcast_shapes(a.shape, b.shape)), a, b)
        return function(a, b, order="C")

    return evaluate


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu":  # ONNX rounds towards zero.
        return _broadcasting(np.floor_divide)(a - _broadcasting(np.fmod)(a, b), b)
    return _broadcasting(np.divide)(a, b)


def _reshape(x: np.ndarray, shape: np.ndarray, *, allowzero: int = 0) -> np.ndarray:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[i]), -x.shape[axis])  # Going backwards, NumPy does not clamp this to 0.
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: np.ndarray, sizes: Any = None, *, axis: int = 0, num_outputs: int = 1) -> list[np.ndarray]:
    if sizes is None:
        sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _gather(x: np.ndarray, indices: np.ndarray, *, axis: int = 0) -> np.ndarray:
    _limit_growth(indices.size * x.size // max(x.shape[axis], 1), x, indices)
    return np.take(x, indices, axis)


def _concat(*parts: np.ndarray, axis: int) -> np.ndarray:
    _limit_growth(sum(part.size for part in parts), *{id(part): part for part in parts}.values())
    return np.concatenate(parts, axis)


# Inputs are positional and attributes are keywords, as of opset 13.
_EVALUATORS: dict[str, Callable[..., Any]] = {
    "Add": _broadcasting(np.add),
    "Cast": lambda x, *, to, saturate=1: x.astype(ir.DataType(to).numpy(), order="C"),
    "Concat": _concat,
    "Constant": lambda *, value: value.numpy(),
    "Div": _divide,
    "Gather": _gather,
    "Identity": lambda x: x,
    "Mul": _broadcasting(np.multiply),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Sub": _broadcasting(np.subtract),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.reshape(-1))),
}
FOLDED_OPS = frozenset(_EVALUATORS)


def fold_weights(model: ir.Model) -> None:
    """Replaces nodes whose inputs are all constant, in subgraphs too, with main-graph initializers."""
    graph = model.graph
    nodes = list(ir.traversal.RecursiveGraphIterator(graph))
    # Equal work on a shared weight is done once, or an unrolled loop would copy it for each step.
    done: dict[Hashable, list[str]] = {}
    names = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value is not None}
    for node in nodes:
        if not _is_foldable(node):
            continue
        work = _work_of(node)
        if work not in done or not all(name in graph.initializers for name in done[work]):
            arrays = evaluate(node)
            if arrays is None:
                continue
            done[work] = [
                _add_initializer(graph, output, array, names)
                for output, array in zip(node.outputs, arrays, strict=True)
            ]
        _replace(node, [graph.initializers[name] for name in done[work]])
    for name, value in graph.initializers.items():
        # Views stay lazy until here, so a chain of re-layouts copies once.
        if value.const_value is not None and not (array := value.const_value.numpy()).flags.c_contiguous:
            value.const_value = ir.Tensor(np.ascontiguousarray(array), name=name)


def _is_foldable(node: ir.Node) -> bool:
    return (
        node.op_type in _EVALUATORS
        and not node.domain
        and all(value is None or _is_constant(value) for value in node.inputs)
        and not any(value.is_graph_output() for value in node.outputs)
    )


def _is_constant(value: ir.Value) -> bool:
    return value.is_initializer() and value.const_value is not None and not value.is_graph_input()


def _work_of(node: ir.Node) -> Hashable:
    if not node.inputs:
        return node
    attributes = tuple((name, repr(attribute.value)) for name, attribute in node.attributes.items())
    return node.op_type, attributes, len(node.outputs), tuple(map(_operand_key, node.inputs))


def _operand_key(value: ir.Value | None) -> Hashable:
    if value is None or value.const_value is None:
        return None
    tensor = value.const_value
    if tensor.nbytes <= 64:  # Shapes and axes are often spelled out anew for each node.
        return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
    return id(value.graph), value.name


def evaluate(node: ir.Node) -> list[np.ndarray] | None:
    """The outputs, or None to leave the node for the backend to run or to reject."""
    inputs = [None if v is None or v.const_value is None else v.const_value.numpy() for v in node.inputs]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.outputs)
    try:
        with np.errstate(all="ignore"):
            result = _EVALUATORS[node.op_type](*inputs, **attributes)
    except (_Grows, TypeError, ValueError, IndexError):
        return None
    return result if isinstance(result, list) else [np.asarray(result)]


def _add_initializer(graph: ir.Graph, output: ir.Value, array: np.ndarray, names: set[str | None]) -> str:
    name = f"{output.name}/folded"
    while name in names or name in graph.initializers:
        name += "_"
    names.add(name)
    tensor = ir.Tensor(array, name=name)
    value = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
    graph.register_initializer(value)
    return name


def _replace(node: ir.Node, results: list[ir.Value]) -> None:
    for output, result in zip(node.outputs, results, strict=True):
        for user, position in tuple(output.uses()):
            user.replace_input_with(position, result)
    operands = [value for value in node.inputs if value is not None]
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    for value in (*operands, *results):
        if value.is_initializer() and not value.uses() and not value.is_graph_output():
            assert value.graph is not None and value.name is not None
            del value.graph.initializers[value.name]
            value.const_value = None
