"""If and Case."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_py.errors import Unsupported
from tftrt_py.graph import ops
from tftrt_py.graph.bodies import operands
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.lowering.builder import Builder, Lowered, OnnxValue, describe
from tftrt_py.lowering.nested import Part, arguments_of, finish, lower_results, truth, verdict
from tftrt_py.lowering.registry import lowers
from tftrt_py.lowering.scalars import count_of, is_same, tensor
from tftrt_py.lowering.tensor_list import TensorList, dense_parts, element_of, slot_dtype

_ONLY_CHECKS = {ops.ARGUMENT, "Const", "Assert", *ops.PASS_THROUGH}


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
    if not used and len(tests) == 1 and all(inner.op in _ONLY_CHECKS for body in bodies for inner in body):
        _guard(b, tests[0], scopes)
        return [None] * len(node.outputs)

    # A length that no branch changes stays as it is, and so stays static.
    lengths = [_shared_length(results) for results in zip(*branches, strict=True)]
    has_checks = any(scope.checks for scope in scopes)
    parts = [
        [part for triple in zip(used, results, lengths, strict=True) for part in _parts(scope, *triple)]
        + ([Part(verdict(scope), "bool", ())] if has_checks else [])
        for scope, results in zip(scopes, branches, strict=True)
    ]
    outputs = iter(_nest(b, tests, scopes, parts) if parts[0] else ())
    joined = {}
    for value, length in zip(used, lengths, strict=True):
        if value.dtype != "variant":
            joined[value] = next(outputs)
        else:
            tensors = [next(outputs) for _ in range(0 if element_of(value).unset else 2)]
            joined[value] = TensorList(next(outputs) if length is None else length, *tensors)
    if has_checks:
        b.require(next(outputs))
    return [joined.get(value) for value in node.outputs]


def _guard(b: Builder, test: OnnxValue, scopes: Sequence[Builder]) -> None:
    """Branches that only assert need no If, which would make a GPU wait for its condition."""
    for scope, is_then in zip(scopes, (True, False), strict=True):
        held = scope.all_checks()
        b.nodes += scope.nodes
        if held is not None:
            b.require(describe(b.op("Or", b.op("Not", test) if is_then else test, held), "bool", ()))


def _shared_length(results: Sequence[Lowered]) -> int | OnnxValue | None:
    first = results[0]
    if not isinstance(first, TensorList) or len(results) == 1:
        return None
    # Two casts of one tensor are equal too, but each is visible in its own branch only.
    shared = all(
        is_same(first.length, other.length) if isinstance(first.length, int) else first.length is other.length
        for other in results
    )
    return first.length if shared else None


def _parts(b: Builder, value: Value, result: Lowered, shared_length: int | OnnxValue | None) -> list[Part]:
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
        branches = {
            "then_branch": finish(scope, "then", [], own),
            "else_branch": finish(rest, "else", [], results),
        }
        rest = b.subgraph()
        outputs = rest.ops("If", test, outputs=len(own), **branches)
        results = [part._replace(value=y) for part, y in zip(own, outputs, strict=True)]
    b.nodes += rest.nodes
    return [describe(*part) if part.value.producer() else part.value for part in results]
