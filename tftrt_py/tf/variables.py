"""Decides which of a SavedModel's variables are only ever read, and freezes those in every graph."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from tftrt_py.graph import ops
from tftrt_py.graph.graphdef import fetched, find_node, keep_fetchable, split_name
from tftrt_py.graph.ir import Node, Value, ancestors, descendants
from tftrt_py.graph.types import HANDLE_DTYPES, Constant, shape_fits
from tftrt_py.passes.freeze import freeze_variable, is_only_read
from tftrt_py.passes.simplify import prune
from tftrt_py.rewrite.entry import Entry
from tftrt_py.rewrite.grouping import matching
from tftrt_py.tf.checkpoint import Checkpoint, Key, Restored, forget_keys, restored_variables
from tftrt_py.tf.known_ops import all_nodes
from tftrt_py.tf.meta_graph import edit_variable_defs
from tftrt_py.tf.object_graph import ObjectGraph

_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def _shared_name(attrs: Mapping[str, AttrValue], node_name: str) -> bytes:
    """Nodes with the same one are the same variable."""
    return (attrs["shared_name"].s if "shared_name" in attrs else b"") or node_name.encode()


class Variables:
    """A variable is known by its key in the checkpoint, which is all that its many handles have in common."""

    def __init__(
        self,
        meta: MetaGraphDef,
        checkpoint: Checkpoint,
        objects: ObjectGraph,
        top_level: Entry,
        captures: Mapping[Value, tuple[Entry, int]],
        handles: Mapping[Value, int],
    ) -> None:
        """`captures` holds each captured argument of a saved function, with its entry and the object bound to it.

        `handles` holds what the top-level graph passes for such an object.
        """
        self._meta, self._checkpoint, self._objects = meta, checkpoint, objects
        self._top_level, self._captures = top_level, captures
        graph, restore_op = top_level.graph, meta.saver_def.restore_op_name
        restored = restored_variables(ancestors([fetched(graph, restore_op)] if restore_op else []))
        stored_as = {node_id: Key(name) for node_id, name in objects.checkpoint_keys().items()}
        # A Keras 3 export stores each weight twice: once for its functions, and once for its top-level graph.
        same = {
            user.key: stored_as[handles[user.variable]] for user in restored if handles.get(user.variable) in stored_as
        }
        self._restored: dict[Key, list[Restored]] = {}
        for user in restored:
            checkpoint.require(user)
            self._restored.setdefault(same.get(user.key, user.key), []).append(user)
        self._object_keys = {node_id: same.get(key, key) for node_id, key in stored_as.items()}
        self.frozen: set[Key] = set()

    def choose(self, keep: Sequence[str], pinned_objects: Collection[int]) -> None:
        """`pinned_objects` are captured by functions that are not rewritten."""
        entry, graph = self._top_level, self._top_level.graph
        serving = {node for call in entry.calls for node in entry.needed_by(graph, call)}
        reachable = serving.union(*(entry.needed_by(graph, call) for call in entry.other_calls))
        unreachable = {node for node in graph if node not in reachable}
        startup, fed = entry.needed_at_startup(graph), {value.producer for value in graph.inputs}
        sharers = collections.Counter(
            _shared_name(node.attr, node.name) for node in all_nodes(self._meta.graph_def) if node.op in ops.VARIABLES
        )

        def can_freeze(key: Key, restored: Restored) -> bool:
            variable, node = restored.variable, restored.variable.producer
            return (
                node.op in ops.VARIABLES
                and self._checkpoint.dtypes[key.name] not in ("string", *HANDLE_DTYPES)
                and self._checkpoint.dtypes[key.name] == node.attr("dtype")
                and sharers[_shared_name(node.attrs, node.name)] <= 1
                and shape_fits(self._checkpoint.constant(key).shape, node.attr("shape"))
                and node not in startup
                and fed.isdisjoint([node, *variable.consumers])
                and is_only_read(variable, unreachable)
            )

        free = {key for key, users in self._restored.items() if all(can_freeze(key, user) for user in users)}
        free -= {self._object_keys.get(node_id) for node_id in pinned_objects} | self._named(keep)
        wanted = {key for key in free if any(user.variable.producer in serving for user in self._restored[key])}
        for argument, (function, node_id) in self._captures.items():
            if (key := self._object_keys.get(node_id)) is not None:
                if not is_only_read(argument):
                    free.discard(key)
                elif function.calls and argument.uses:
                    wanted.add(key)
        self.frozen = wanted & free
        slots_of = self._objects.slots()
        # An optimizer cannot be loaded with a slot for a variable that is gone.
        for owner in self._frozen_objects():
            slots = {self._object_keys.get(slot) for slot in slots_of.get(owner, ())}
            if slots <= free:
                self.frozen.update(filter(None, slots))
            else:
                self.frozen.discard(self._object_keys[owner])

    def _frozen_objects(self) -> set[int]:
        return {node_id for node_id, key in self._object_keys.items() if key in self.frozen}

    def _named(self, patterns: Sequence[str]) -> set[Key]:
        names: dict[str, set[Key]] = collections.defaultdict(set)
        for key, users in self._restored.items():
            for user in users:
                path = user.key.name.removesuffix(_VALUE_SUFFIX)
                for name in (path, path.replace("/", "."), user.variable.producer.name):
                    names[name].add(key)
        for node_id, key in self._object_keys.items():
            names[self._objects.proto.nodes[node_id].variable.name].add(key)
        return {key for name in matching(patterns, names, "keep_variables") for key in names[name]}

    def constant_of(self, node_id: int) -> Constant | None:
        key = self._object_keys.get(node_id)
        return self._checkpoint.constant(key) if key is not None and key in self.frozen else None

    def freeze_top_level(self) -> None:
        graph = self._top_level.graph
        frozen = {user.variable: key for key in sorted(self.frozen) for user in self._restored[key]}
        self._keep_other_variables({variable.producer for variable in frozen})
        for user in self._frozen_users():
            graph.replace_node(user.assign, user.assign.inputs[: len(user.assign.outputs)], [])
        prune(graph)
        forget_keys(graph, {user.key for user in self._frozen_users()})
        prune(graph)
        for variable, key in frozen.items():
            if variable.producer in graph:
                freeze_variable(graph, variable, self._checkpoint.constant(key))

    def _frozen_users(self) -> list[Restored]:
        return [user for key in sorted(self.frozen) for user in self._restored[key]]

    def _keep_other_variables(self, frozen: set[Node]) -> None:
        """TensorFlow 1 lists its variables, with their initializers, in collections."""
        graph = self._top_level.graph
        tainted = descendants(graph, frozen)

        def edit(variable: VariableDef) -> bool:
            node = graph.find(split_name(variable.variable_name)[0])
            if node is None or node in frozen:
                return False
            if find_node(graph, variable.initializer_name) in tainted:
                variable.initializer_name = graph.add("tftrt/no_initializer", "NoOp").name
                variable.ClearField("initial_value_name")
            names = (
                variable.variable_name,
                variable.initializer_name,
                variable.snapshot_name,
                variable.initial_value_name,
            )
            for name in filter(None, names):
                keep_fetchable(graph, name)
            return True

        edit_variable_defs(self._meta, edit)

    def remove_from_objects(self) -> set[str]:
        """Stops offering the frozen variables. Returns the checkpoint's tensors that nothing restores any more."""
        self._objects.remove(self._frozen_objects())
        kept = (user for key, users in self._restored.items() if key not in self.frozen for user in users)
        return {user.key.name for user in self._frozen_users()} - {user.key.name for user in kept}
