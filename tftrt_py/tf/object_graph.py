"""The Python objects of a TensorFlow 2 SavedModel: which are variables and functions, and edits to them."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph
from tensorflow.core.protobuf.struct_pb2 import StructuredValue
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

_PLAIN_OBJECT = SavedObject(
    user_object={"identifier": "_generic_user_object", "version": {"producer": 1, "min_consumer": 1}}
)


@dataclass(frozen=True)
class SavedFunction:
    """One concrete function, and what it is to the model."""

    name: str
    signature: str | None = None
    # Loading or saving runs it: it belongs to a resource, an asset or a checkpoint.
    is_internal: bool = False
    # Keras 2 traced it unasked, for the whole model or for one layer.
    keras_role: str | None = None


class ObjectGraph:
    def __init__(self, proto: SavedObjectGraph, in_checkpoint: TrackableObjectGraph | None) -> None:
        """Edits both protos in place."""
        self.proto = proto
        self._in_checkpoint = in_checkpoint or TrackableObjectGraph(nodes=[{}])
        self._twins = self._match_checkpoint()

    def kind(self, node_id: int) -> str | None:
        return self.proto.nodes[node_id].WhichOneof("kind")

    def child(self, node_id: int, name: str) -> int | None:
        return next((edge.node_id for edge in self.proto.nodes[node_id].children if edge.local_name == name), None)

    def _match_checkpoint(self) -> dict[int, int]:
        """The checkpoint has a graph of its own, whose objects are found by the same names."""
        pending = [0] if self.proto.nodes else []
        twins = dict.fromkeys(pending, 0)
        for node_id in pending:
            stored = {edge.local_name: edge.node_id for edge in self._in_checkpoint.nodes[twins[node_id]].children}
            for edge in self.proto.nodes[node_id].children:
                if edge.node_id not in twins and edge.local_name in stored:
                    twins[edge.node_id] = stored[edge.local_name]
                    pending.append(edge.node_id)
        for node_id in pending:
            stored_slots = self._in_checkpoint.nodes[twins[node_id]].slot_variables
            slots = {(s.original_variable_node_id, s.slot_name): s.slot_variable_node_id for s in stored_slots}
            for slot in self.proto.nodes[node_id].slot_variables:
                if (key := (twins.get(slot.original_variable_node_id), slot.slot_name)) in slots:
                    twins[slot.slot_variable_node_id] = slots[key]
        return twins

    def checkpoint_keys(self) -> dict[int, str]:
        """The key of each variable's value."""
        return {
            node_id: attributes[0].checkpoint_key
            for node_id, twin in self._twins.items()
            if self.kind(node_id) == "variable" and len(attributes := self._in_checkpoint.nodes[twin].attributes) == 1
        }

    def slots(self) -> dict[int, list[int]]:
        """The optimizers' variables for each variable."""
        found: dict[int, list[int]] = {}
        for slot in (slot for node in self.proto.nodes for slot in node.slot_variables):
            found.setdefault(slot.original_variable_node_id, []).append(slot.slot_variable_node_id)
        return found

    def _names_in(self, node_id: int) -> list[str]:
        node = self.proto.nodes[node_id]
        if node.HasField("bare_concrete_function"):
            return [node.bare_concrete_function.concrete_function_name]
        return list(node.function.concrete_functions)

    def functions(self) -> list[SavedFunction]:
        """Signatures first, then the rest from the root outward."""
        found: dict[str, SavedFunction] = {}
        signatures = self.child(0, "signatures") if self.proto.nodes else None
        for edge in self.proto.nodes[signatures].children if signatures is not None else ():
            for name in self._names_in(edge.node_id):
                found.setdefault(name, SavedFunction(name, signature=edge.local_name))
        roles: dict[int, str] = {}
        for node_id, node in enumerate(self.proto.nodes):
            if node.user_object.identifier.startswith("_tf_keras"):
                role = "layer" if node.user_object.identifier.endswith("layer") else "model"
                roles.update(dict.fromkeys({node_id, self.child(node_id, "keras_api") or node_id}, role))
        for node_id, owner, edge_name in self._walk():
            if self.kind(owner) != "user_object" or edge_name.startswith("_self_"):
                continue
            keras_role = roles.get(owner) if edge_name in _KERAS_TRACES else None
            for name in self._names_in(node_id):
                found.setdefault(name, SavedFunction(name, keras_role=keras_role))
        return [
            *found.values(),
            *(SavedFunction(n, is_internal=True) for n in sorted(self.proto.concrete_functions) if n not in found),
        ]

    def _walk(self) -> Iterator[tuple[int, int, str]]:
        """Each object that the root reaches, with the nearest object that holds it, and its name there."""
        seen, pending = {0}, collections.deque([0] if self.proto.nodes else [])
        while pending:
            owner = pending.popleft()
            for edge in self.proto.nodes[owner].children:
                if edge.node_id not in seen:
                    seen.add(edge.node_id)
                    pending.append(edge.node_id)
                    yield edge.node_id, owner, edge.local_name

    def bound_inputs(self, function: str) -> list[int]:
        return list(self.proto.concrete_functions[function].bound_inputs)

    def was_traced_for_training(self, function: str) -> bool:
        return _holds_true(self.proto.concrete_functions[function].canonicalized_input_signature)

    def replace_functions(self, replacements: Mapping[str, tuple[str, Sequence[int]]]) -> None:
        """Points each function's users at another, given as its name and bound inputs."""
        functions = self.proto.concrete_functions
        for old, (new, bound_inputs) in replacements.items():
            functions[new].CopyFrom(functions[old])
            functions[new].bound_inputs[:] = bound_inputs
            del functions[old]
        for node_id, node in enumerate(self.proto.nodes):
            names = self._names_in(node_id)
            if replacements.keys().isdisjoint(names):
                continue
            names = [replacements[name][0] if name in replacements else name for name in names]
            holder = getattr(node, node.WhichOneof("kind"))
            if node.HasField("function"):
                holder.concrete_functions[:] = names
            else:
                [holder.concrete_function_name] = names
            if holder.HasField("function_spec"):
                holder.function_spec.ClearField("jit_compile")  # XLA cannot compile an engine.

    def remove_functions(self, names: Collection[str]) -> None:
        holders = set()
        for node_id, node in enumerate(self.proto.nodes):
            if node.HasField("function"):
                traces = node.function.concrete_functions
                traces[:] = [name for name in traces if name not in names]
            elif any(name in names for name in self._names_in(node_id)):
                holders.add(node_id)
        for name in names:
            del self.proto.concrete_functions[name]
        self.remove(holders)

    def remove(self, node_ids: Collection[int]) -> None:
        """Takes the objects out of everything that holds them. Ids do not change: a plain object takes each place."""
        lists = {
            node_id
            for node_id, _, name in self._walk()
            if name.endswith(("variables", "weights"))
            and "_wrapper" in self.proto.nodes[node_id].user_object.identifier
        }
        twins = {self._twins[node_id] for node_id in node_ids if node_id in self._twins}
        twin_lists = {self._twins[node_id] for node_id in lists if node_id in self._twins}
        _cut_edges(self.proto.nodes, set(node_ids), lists)
        _cut_edges(self._in_checkpoint.nodes, twins, twin_lists)
        for node_id in node_ids:
            self.proto.nodes[node_id].CopyFrom(_PLAIN_OBJECT)
        for twin in twins:
            self._in_checkpoint.nodes[twin].Clear()

    def remove_with_parts(self, node_ids: Collection[int]) -> set[int]:
        """Also removes their children and functions. Returns all that went."""
        doomed = list(node_ids)
        for node_id in doomed:
            doomed += [edge.node_id for edge in self.proto.nodes[node_id].children if edge.node_id not in doomed]
        for name in {name for node_id in doomed for name in self._names_in(node_id)}:
            del self.proto.concrete_functions[name]
        self.remove(doomed)
        return set(doomed)

    def forget_keras(self) -> None:
        """Keras would otherwise rebuild its layers from their configs, with untrained weights."""
        for node in self.proto.nodes:
            if node.HasField("user_object") and node.user_object.identifier.startswith("_tf_keras"):
                node.user_object.CopyFrom(_PLAIN_OBJECT.user_object)

    def hold_from_functions(self, captured: int) -> None:
        """A loaded function refers to a variable only weakly, and so fails once the model's object is dropped."""
        for node_id, node in enumerate(self.proto.nodes):
            if any(captured in self.bound_inputs(name) for name in self._names_in(node_id)):
                node.children.add(node_id=captured, local_name="_tftrt_token")

    def add(self, owner: int, name: str, checkpoint_key: str | None = None, **fields: Any) -> int:
        self.proto.nodes.add(**fields)
        node_id = len(self.proto.nodes) - 1
        self.proto.nodes[owner].children.add(node_id=node_id, local_name=name)
        stored = self._in_checkpoint.nodes
        stored.add(attributes=[{"name": "VARIABLE_VALUE", "checkpoint_key": checkpoint_key}] if checkpoint_key else [])
        self._twins[node_id] = len(stored) - 1
        stored[self._twins[owner]].children.add(node_id=len(stored) - 1, local_name=name)
        return node_id


_KERAS_TRACES = (
    "__call__",
    "call_and_return_all_conditional_losses",
    "call_and_return_conditional_losses",
    "_default_save_signature",
)


def _holds_true(value: StructuredValue) -> bool:
    parts = (*value.tuple_value.values, *value.list_value.values, *value.dict_value.fields.values())
    return value.bool_value or any(map(_holds_true, parts))


def _cut_edges(nodes: Sequence[Any], removed: set[int], lists: set[int]) -> None:
    def keep(edges: Any, wanted: Any) -> None:
        for index in reversed(range(len(edges))):
            if not wanted(edges[index]):
                del edges[index]

    for node_id, node in enumerate(nodes):
        for edges in (node.children, getattr(node, "dependencies", [])):
            keep(edges, lambda edge: edge.node_id not in removed)
        keep(
            node.slot_variables,
            lambda slot: not {slot.original_variable_node_id, slot.slot_variable_node_id} & removed,
        )
        # A list of variables closes up. Any other keeps its positions, with None in the gaps.
        if node_id in lists and all(edge.local_name.isdecimal() for edge in node.children):
            for position, edge in enumerate(sorted(node.children, key=lambda edge: int(edge.local_name))):
                edge.local_name = str(position)
