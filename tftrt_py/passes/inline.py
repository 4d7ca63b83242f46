"""Inlines function calls, and gives each If, Case and While its own copies of its functions."""

from __future__ import annotations

from tftrt_py.errors import InvalidModel
from tftrt_py.graph import ops
from tftrt_py.graph.bodies import first_operand
from tftrt_py.graph.frames import has_dataflow_control
from tftrt_py.graph.graphdef import MAX_NODES
from tftrt_py.graph.ir import Graph, Node, Value, ancestors, recorded_shape
from tftrt_py.graph.library import Library

MAX_CALL_DEPTH = 100
MAX_CONTROL_FLOW_DEPTH = 12


def inline_calls(graph: Graph, library: Library) -> bool:
    return _Inliner(library).expand(graph)


def needs_xla(graph: Graph) -> bool:
    """Whether the function has an op that runs, or gives the same answer, only if it is compiled."""
    is_compiled = "_XlaMustCompile" in graph.origin.attr and graph.origin.attr["_XlaMustCompile"].b
    return any(
        (node.op.startswith("Xla") and node.op not in ("XlaCallModule", "XlaDynamicUpdateSlice"))
        or (is_compiled and _differs_without_xla(node))
        for inner in graph.walk()
        for node in inner
    )


def _differs_without_xla(node: Node) -> bool:
    # XLA draws other numbers from the same seed.
    is_seeded = node.op.startswith("Stateless") and not node.op.endswith(("If", "While", "Case"))
    return is_seeded or (node.op == "Conv3D" and _may_be_grouped(node))


def _may_be_grouped(convolution: Node) -> bool:
    image, kernel = map(recorded_shape, convolution.inputs)
    return not image or not kernel or image[convolution.attr("data_format").index("C")] != kernel[3]


class _Inliner:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._expanded: dict[str, Graph | None] = {}
        self._sizes: dict[str, tuple[int, int, int]] = {}

    def expand(self, graph: Graph) -> bool:
        count, _, _ = self._measure(graph, ())
        if count > MAX_NODES:
            raise InvalidModel(f"With its calls inlined the graph has {count:,} nodes. The limit is {MAX_NODES:,}.")
        return self._expand(graph)

    def _functions(self, node: Node) -> dict[str, str]:
        """The functions that the node runs, by the key that they have in `Node.bodies`."""
        if node.bodies:
            return {}
        if node.op in ops.CALLS:
            return {"f": node.attr("f")}
        if node.op in ops.IFS:
            return {key: node.attr(key) for key in ("then_branch", "else_branch")}
        if node.op in ops.WHILES:
            return {key: node.attr(key) for key in ("cond", "body")}
        if node.op in ops.CASES:
            return {f"branches/{index}": name for index, name in enumerate(node.attr("branches"))}
        return {"f": node.op} if node.op in self._library.functions else {}

    def _measure(self, graph: Graph, stack: tuple[str, ...]) -> tuple[int, int, int]:
        """The node count, call depth and control-flow depth after inlining, found without doing it."""
        count, calls, nesting = len(graph), 0, 0
        for node in graph:
            for key, name in self._functions(node).items():
                if name in stack:
                    self._expanded[name] = None  # A recursive function stays a call.
                    continue
                if name not in self._sizes and len(stack) < MAX_CALL_DEPTH:
                    self._sizes[name] = self._measure(self._library.template(name), (*stack, name))
                inner_count, inner_calls, inner_nesting = self._sizes.get(name, (0, MAX_CALL_DEPTH, 0))
                count += inner_count
                calls, nesting = max(calls, inner_calls + 1), max(nesting, inner_nesting + (key != "f"))
                if calls > MAX_CALL_DEPTH or nesting > MAX_CONTROL_FLOW_DEPTH:
                    raise InvalidModel(
                        f"Functions nest too deeply under node {node.name!r}. The limits are {MAX_CALL_DEPTH} "
                        f"calls and {MAX_CONTROL_FLOW_DEPTH} loops or branches."
                    )
        return count, calls, nesting

    def _function(self, name: str) -> Graph | None:
        """The function with its own calls inlined, or None if it has to stay as it is."""
        if name not in self._expanded:
            graph = self._library.template(name).copy()
            self._expand(graph)
            # An Assert may be reached only through a result, which a later pass could find unused.
            needed = ancestors([*(value.producer for value in graph.outputs), *graph.targets])
            graph.targets.update((node, None) for node in needed if node.has_side_effects)
            opaque = graph.origin.signature.attr or needs_xla(graph)
            self._expanded[name] = None if opaque else graph
        return self._expanded[name]

    def _expand(self, graph: Graph) -> bool:
        changed = False
        fed = {value.producer for value in graph.inputs}
        in_frames = has_dataflow_control(graph)
        for node in graph:
            functions = {key: self._function(name) for key, name in self._functions(node).items()}
            bodies = {key: body for key, body in functions.items() if body is not None}
            if not bodies or len(bodies) < len(functions) or node in fed:
                continue
            for key, body in bodies.items():
                results = len(body.outputs) == len(node.outputs) or key == "cond"
                if len(body.inputs) != len(node.inputs) - first_operand(node) or not results:
                    raise InvalidModel(f"Node {node.name!r} does not fit the signature of {body.name!r}.")
            if "f" in bodies:
                splice(graph, node, bodies["f"], node.inputs, in_frames)
            else:
                node.bodies = {key: body.copy() for key, body in bodies.items()}
            changed = True
        return changed


def splice(graph: Graph, call: Node, body: Graph, arguments: list[Value], in_frames: bool) -> None:
    """Replaces a node by a copy of a function's nodes, keeping the order of side effects."""
    arguments = [graph.add_identity(f"{call.name}/input", value) for value in arguments]
    start = graph.add(f"{call.name}/start", "NoOp")
    start.run_after(call.control_inputs)
    if in_frames:
        # Nodes with no inputs must still run in the call's frame, and be dead when it is.
        start.run_after(value.producer for value in arguments)
        if call.inputs and call.op not in ops.CALLS:
            start.run_after([graph.add_identity(f"{call.name}/input", call.inputs[0]).producer])
    values = dict(zip(body.inputs, arguments, strict=True))
    twins = graph.add_copies((node for node in body if node.op != ops.ARGUMENT), values)
    for node, twin in twins.items():
        twin.device = twin.device or call.device
        is_first = all(value.producer.op in (ops.ARGUMENT, "Const") for value in node.inputs)
        if start.control_inputs and is_first and (in_frames or node.op != "Const"):
            twin.run_after([start])

    done = graph.add(f"{call.name}/done", "NoOp")
    done.run_after([start])
    done.run_after(twin for node, twin in twins.items() if node in body.targets or node.has_side_effects)
    results = [graph.add_identity(f"{call.name}/output", values[value]) for value in body.outputs]
    for result in results:
        result.producer.run_after([done])
    graph.replace_node(call, results, [done])
