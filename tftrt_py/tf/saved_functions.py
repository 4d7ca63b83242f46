"""The functions that a TensorFlow 2 SavedModel offers, as entries, and the objects that they capture."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tftrt_py.graph.ir import Element, Facts, Graph, Value
from tftrt_py.graph.library import Library
from tftrt_py.graph.types import Constant, dtype_name, shape_fits, shape_from_proto
from tftrt_py.passes.freeze import freeze_arguments, is_only_read
from tftrt_py.passes.inline import inline_calls, needs_xla
from tftrt_py.rewrite.entry import Call, Entry
from tftrt_py.rewrite.replace import StoredWeights, unwrap_engines
from tftrt_py.tf.model import Signature
from tftrt_py.tf.object_graph import ObjectGraph, SavedFunction
from tftrt_py.tf.pack_assets import NO_PATH


class SavedFunctions:
    def __init__(self, objects: ObjectGraph, library: Library, signatures: Sequence[Signature]) -> None:
        self._objects, self._library, self._signatures = objects, library, signatures
        self.entries: list[Entry] = []
        # Each captured argument, with its entry and the object that is bound to it.
        self.captures: dict[Value, tuple[Entry, int]] = {}
        # The objects whose every use must stay as it is.
        self.pinned: set[int] = set()
        self._names: list[str] = []

    def open(self, only_signatures: bool, old_weights: StoredWeights, old_objects: set[int]) -> None:
        """`old_objects` are the removed ones that held the engines of an earlier conversion."""
        training_traces = []
        for saved in self._objects.functions():
            bound, graph = self._objects.bound_inputs(saved.name), self._library.template(saved.name).copy()
            inline_calls(graph, self._library)
            if saved.is_internal or needs_xla(graph):
                self.pinned.update(bound)
                if old_objects.isdisjoint(bound):
                    continue
            count = len(graph.inputs) - len(bound)
            captured = dict(zip(graph.inputs[count:], bound, strict=True))
            self._describe_variables(captured)
            # Such a trace updates batch-norm statistics, which could then never become weights.
            is_training = saved.keras_role and self._objects.was_traced_for_training(saved.name)
            if is_training and not all(is_only_read(value) for value in captured if value.dtype == "resource"):
                training_traces.append(saved.name)
                continue
            entry = Entry(
                graph,
                self._calls_of(saved, graph.inputs[:count]),
                is_changed=unwrap_engines(graph, old_weights),
            )
            entry.reuses_only = saved.keras_role is not None or (only_signatures and saved.signature is None)
            self.entries.append(entry)
            self._names.append(saved.name)
            self.captures.update((value, (entry, node_id)) for value, node_id in captured.items())
        self._objects.remove_functions(training_traces)
        stale = (value for value, (_, node_id) in self.captures.items() if node_id in old_objects)
        self._replace({value: NO_PATH if value.dtype == "string" else None for value in stale})

    def _describe_variables(self, captured: dict[Value, int]) -> None:
        for value, node_id in captured.items():
            if self._objects.kind(node_id) == "variable":
                variable = self._objects.proto.nodes[node_id].variable
                value.facts = Facts((), element=Element(dtype_name(variable.dtype), shape_from_proto(variable.shape)))

    def _calls_of(self, saved: SavedFunction, arguments: Sequence[Value]) -> list[Call]:
        """A function borrows the shapes of the signature that it is, or that has the same inputs."""
        names = [value.producer.attr("_user_specified_name") or value.producer.name for value in arguments]
        chosen = [signature for signature in self._signatures if saved.signature in (None, signature.name)]
        if saved.is_internal or saved.keras_role == "layer" or (saved.signature is not None and not chosen):
            return []
        for signature in chosen:
            inputs = signature.inputs
            keys = list(inputs) if len(names) == len(inputs) == 1 else names
            if sorted(keys) == sorted(inputs) and all(
                value.dtype == inputs[key].dtype and shape_fits(value.shape, inputs[key].shape)
                for key, value in zip(keys, arguments, strict=True)
            ):
                return [Call(signature.name, {key: position for position, key in enumerate(keys)})]
        return [Call(saved.name, {name: position for position, name in enumerate(names)})]

    def freeze(self, constant_of: Callable[[Entry, int], Constant | None]) -> None:
        """Replaces each captured object for which there is a constant."""
        self._replace(
            {value: constant for value, capture in self.captures.items() if (constant := constant_of(*capture))}
        )

    def _replace(self, constants: Mapping[Value, Constant | None]) -> None:
        for entry in self.entries:
            if own := {value: constants[value] for value in entry.graph.inputs if value in constants}:
                freeze_arguments(entry.graph, own)
                entry.is_changed = True
        for value in constants:
            del self.captures[value]

    def store(self, graphs: Sequence[Graph | None], capture_more: Callable[[Graph], list[int]]) -> None:
        """Puts the rewritten graphs in the place of the functions.

        `capture_more` may add arguments to one, and returns the objects to bind to them.
        """
        replacements = {}
        for graph, entry, name in zip(graphs, self.entries, self._names, strict=True):
            if graph is not None:
                bound = [self.captures[value][1] for value in entry.graph.inputs if value in self.captures]
                bound += capture_more(graph)
                replacements[name] = self._library.add(graph, salt=name), bound
        self._objects.replace_functions(replacements)
