"""If and Case."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tftrt_py.errors import Unsupported
from tftrt_py.graph import ops
from tftrt_py.graph.bodies import operands
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.graph.types import element_count
from tftrt_py.lowering.builder import Builder, Lowered, OnnxValue, describe
from tftrt_py.lowering.nested import Part, arguments_of, finish, lower_results, truth, verdict
from tftrt_py.lowering.registry import lowers
from tftrt_py.lowering.rules.arithmetic import choose
from tftrt_py.lowering.scalars import Count, count_of, is_same, tensor
from tftrt_py.lowering.tensor_list import TensorList, dense_parts, element_of, slot_dtype

_TRIVIAL = {ops.ARGUMENT, "Const", "Assert", "TensorListSetItem", *ops.PASS_THROUGH, *ops.IFS}


@lowers(*sorted(ops.IFS), dtypes=None)
def if_(b: Builder, node: Node) -> list[Lowered]:
    """Every node of both branches must convert, and their results must agree in rank."""
    bodies = _bodies(node)
    return _choose(b, node, [truth(b, node.inputs[0], b.value(node.inputs[0]))], bodies)


@lowers(*sorted(ops.CASES), dtypes=None)
def case(b: Builder, node: Node) -> list[Lowered]:
    """Every node of every branch must convert, and their results must agree in rank."""
    bodies, index = _bodies(node), tensor(b, count_of(b, node.inputs[0]))
    # Any other index takes the last branch.
    return _choose(b, node, [b.op("Equal", index, tensor(b, i)) for i in range(len(bodies) - 1)], bodies)


def _bodies(node: Node) -> list[Graph]:
    if not node.bodies:
        raise Unsupported("its functions cannot be inlined")
    return list(node.bodies.values())


def _choose(b: Builder, node: Node, tests: Sequence[OnnxValue], bodies: Sequence[Graph]) -> list[Lowered]:
    """Runs the first body whose test is true, or else the last one."""
    used = [value for value in node.outputs if value.uses]
    arguments = arguments_of(b, operands(node))
    scopes = [b.subgraph() for _ in bodies]
    branches = [
        lower_results(scope, body, arguments, [body.outputs[value.index] for value in used])
        for scope, body in zip(scopes, bodies, strict=True)
    ]
    # A length that no branch changes stays as it is, and so stays static.
    lengths = [_shared_length(results) for results in zip(*branches, strict=True)]
    has_checks = any(scope.checks for scope in scopes)
    parts = [
        [part for triple in zip(used, results, lengths, strict=True) for part in _parts(scope, *triple)]
        + ([Part(verdict(scope), "bool", ())] if has_checks else [])
        for scope, results in zip(scopes, branches, strict=True)
    ]
    if all(map(_is_trivial, bodies)) and all(map(_has_one_shape, used, lengths)):
        outputs = iter(_select(b, tests, scopes, parts))
        for value, results in zip(used, zip(*branches, strict=True), strict=True):
            _require_same_elements(b, value, results)
    else:
        outputs = iter(_nest(b, tests, scopes, parts) if parts[0] else ())
    joined: dict[Value, Lowered] = {}
    for value, length in zip(used, lengths, strict=True):
        if value.dtype != "variant":
            joined[value] = next(outputs)
        else:
            tensors = [next(outputs) for _ in range(0 if element_of(value).unset else 2)]
            joined[value] = TensorList(next(outputs) if length is None else length, *tensors)
    if has_checks:
        b.require(next(outputs))
    return [joined.get(value) for value in node.outputs]


def _is_trivial(body: Graph) -> bool:
    """Whether it only moves tensors, asserts, or works on scalars, so that it may as well always run."""
    return all(
        node.op in _TRIVIAL
        or (
            node.op not in ops.WHILES
            and all(v.shape == () and v.dtype != "variant" for v in (*node.inputs, *node.outputs))
        )
        for graph in body.walk()
        for node in graph
    )


def _has_one_shape(value: Value, shared_length: Count | None) -> bool:
    return shared_length is not None if value.dtype == "variant" else element_count(value.shape) is not None


def _require_same_elements(b: Builder, value: Value, results: Sequence[Lowered]) -> None:
    """Selecting broadcasts, which is right only for the zeros that stand for an unwritten list."""
    if value.dtype == "variant" and None in (element_of(value).shape or ()):
        shapes = [b.op("Shape", items.data) for items in results if items.data is not None]
        for shape in shapes[1:]:
            b.require(b.op("Equal", shape, shapes[0]))


def _select(
    b: Builder, tests: Sequence[OnnxValue], scopes: Sequence[Builder], parts: Sequence[list[Part]]
) -> list[OnnxValue]:
    """Runs every branch. An If would make a GPU wait for its condition, and hide shapes from TensorRT."""
    b.nodes += [node for scope in scopes for node in scope.nodes]
    results = [part.value for part in parts[-1]]
    for test, own in reversed(list(zip(tests, parts, strict=False))):
        results = [
            describe(choose(b, test, part.value, other, part.dtype), part.dtype, part.shape)
            for part, other in zip(own, results, strict=True)
        ]
    return results


def _shared_length(results: Sequence[Lowered]) -> Count | None:
    first = results[0]
    if not isinstance(first, TensorList):
        return None
    # Two casts of one tensor are equal too, but each is visible in its own branch only.
    shared = all(
        is_same(first.length, other.length) if isinstance(first.length, int) else first.length is other.length
        for other in results
    )
    return first.length if shared else None


def _parts(b: Builder, value: Value, result: Lowered, shared_length: Count | None) -> list[Part]:
    if value.dtype != "variant":
        return [Part(result, value.dtype, value.shape)]
    element, parts = element_of(value), []
    if not element.unset:
        data, written = dense_parts(b, result, element)
        parts = [
            Part(data, slot_dtype(element), (None, *(element.shape or ()))),
            Part(written, "int32", (None,)),
        ]
    return parts if shared_length is not None else [*parts, Part(tensor(b, result.length), "int64", ())]


def _nest(
    b: Builder, tests: Sequence[OnnxValue], scopes: Sequence[Builder], parts: Sequence[list[Part]]
) -> list[OnnxValue]:
    """Each If holds the later ones in its else branch."""
    rest, results = scopes[-1], parts[-1]
    for test, scope, own in reversed(list(zip(tests, scopes, parts, strict=False))):
        if b.flavour == "rtx" and any(map(_is_dynamic_if, (*scope.nodes, *rest.nodes))):
            raise Unsupported("TensorRT-RTX cannot nest branches whose results have dynamic shapes")
        branches = {
            "then_branch": finish(scope, "then", [], own),
            "else_branch": finish(rest, "else", [], results),
        }
        rest = b.subgraph()
        outputs = rest.ops("If", test, outputs=len(own), **branches)
        results = [
            part._replace(value=describe(y, part.dtype, part.shape)) for part, y in zip(own, outputs, strict=True)
        ]
    b.nodes += rest.nodes
    return [describe(*part) for part in results]


def _is_dynamic_if(node: ir.Node) -> bool:
    return node.op_type == "If" and not all(y.shape is not None and y.shape.is_static() for y in node.outputs)
