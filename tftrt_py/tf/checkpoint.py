"""A SavedModel's checkpoint, and the saver ops that tie its keys to variables."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from tftrt_py.errors import InvalidModel, TftrtError
from tftrt_py.graph.attrs import types_attr
from tftrt_py.graph.bodies import behind_identities
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.graph.types import Constant, format_shape, numpy_dtype, shape_fits
from tftrt_py.passes.execute import eager_on_cpu
from tftrt_py.tf.files import refuse_other_formats

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


class Key(NamedTuple):
    """A tensor of the checkpoint, or for a partitioned variable one slice of it."""

    name: str
    slice: str = ""


class Checkpoint:
    """Opening it reads no weights."""

    def __init__(self, folder: Path) -> None:
        self.prefix = folder / "variables" / "variables"
        self.dtypes: dict[str, str] = {}
        self._shapes: dict[str, list[int]] = {}
        self._constants: dict[Key, Constant] = {}
        index = self.prefix.with_suffix(".index")
        if not index.exists():
            return
        refuse_other_formats(index)
        if "[" in str(folder):
            raise InvalidModel(f"TensorFlow cannot read a checkpoint whose path has a '[' in it. Rename {folder}.")
        self._check_shards()
        try:
            self._reader = tf.compat.v1.train.NewCheckpointReader(str(self.prefix))
            self._shapes = self._reader.get_variable_to_shape_map()
            self.dtypes = {name: dtype.name for name, dtype in self._reader.get_variable_to_dtype_map().items()}
        except (tf.errors.OpError, RuntimeError) as error:
            raise self._damaged(error) from None

    def _check_shards(self) -> None:
        shards = sorted(self.prefix.parent.glob("variables.data-*-of-[0-9]*"))
        count = int(shards[0].name.rpartition("-")[2][:5]) if shards else 1
        for number in range(count):
            shard = self.prefix.with_suffix(f".data-{number:05d}-of-{count:05d}")
            if not shard.exists():
                raise InvalidModel(f"The checkpoint lacks its shard {shard}. Copy the whole model again.")
            if shard.stat().st_size < 200 and shard.read_bytes().startswith(b"version https://git-lfs"):
                refuse_other_formats(shard)

    def _damaged(self, error: Exception) -> InvalidModel:
        why = str(getattr(error, "message", error)).splitlines()[0]
        return InvalidModel(f"The checkpoint in {self.prefix.parent} is damaged ({why}). Copy the model again.")

    def read(self, name: str) -> np.ndarray:
        try:
            return np.asarray(self._reader.get_tensor(name), numpy_dtype(self.dtypes[name]))
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise self._damaged(error) from None

    def require(self, restored: Restored) -> None:
        """Raises if the checkpoint cannot fill the variable."""
        key, node = restored.key, restored.variable.producer
        problem = f"has no tensor {key.name!r}" if key.name not in self.dtypes else None
        takes_any_shape = node.op == "Variable" or (
            restored.assign.op == "Assign" and not restored.assign.attr("validate_shape")
        )
        if (
            not problem
            and not takes_any_shape
            and not shape_fits(shape := self.constant(key).shape, node.attr("shape"))
        ):
            problem = f"gives {node.name!r} the shape {format_shape(shape)}, not {format_shape(node.attr('shape'))}"
        if problem:
            raise InvalidModel(f"The checkpoint in {self.prefix.parent} {problem}. Is it from another model?")

    def constant(self, key: Key) -> Constant:
        if key not in self._constants:
            whole = self._shapes[key.name]
            # A slice is written as the whole shape and then, for each axis, "-" or "start,length".
            specs = key.slice.split()[-1].split(":") if key.slice else ["-"] * len(whole)
            spans = [(0, n) if s == "-" else tuple(map(int, s.split(","))) for s, n in zip(specs, whole, strict=True)]
            part: Any = (..., *(slice(start, start + length) for start, length in spans))

            def load() -> np.ndarray:
                return self.read(key.name)[part].copy() if key.slice else self.read(key.name)

            self._constants[key] = Constant(self.dtypes[key.name], tuple(length for _, length in spans), load)
        return self._constants[key]

    @functools.cached_property
    def object_graph(self) -> TrackableObjectGraph | None:
        if OBJECT_GRAPH_KEY not in self.dtypes:
            return None
        return TrackableObjectGraph.FromString(self.read(OBJECT_GRAPH_KEY).item())

    def write(self, folder: Path, without: Collection[str], empty_key: str) -> None:
        """Writes a copy that lacks those tensors, has `object_graph` as it now is, and has one empty tensor more."""
        names = sorted(self.dtypes.keys() - {*without, OBJECT_GRAPH_KEY, empty_key})
        (folder / "variables").mkdir()
        with eager_on_cpu():
            tensors = []
            try:
                if names:
                    dtypes = [self.dtypes[name] for name in names]
                    tensors = tf.raw_ops.RestoreV2(
                        prefix=str(self.prefix),
                        tensor_names=names,
                        shape_and_slices=[""] * len(names),
                        dtypes=dtypes,
                    )
            except tf.errors.OpError as error:
                raise self._damaged(error) from None
            names, tensors = [*names, empty_key], [*tensors, np.zeros(0, np.int64)]
            if self.object_graph is not None:
                names, tensors = [*names, OBJECT_GRAPH_KEY], [*tensors, self.object_graph.SerializeToString()]
            prefix, slices = str(folder / "variables" / "variables"), [""] * len(names)
            try:
                tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors)
            except tf.errors.OpError as error:
                raise TftrtError(f"Cannot write the checkpoint: {error.message}. Nothing was written.") from None


@dataclass(frozen=True)
class Restored:
    """A variable of the top-level graph, and the node that restores it."""

    key: Key
    variable: Value
    assign: Node


def _keys_of(saver_op: Node) -> list[Key] | None:
    names, slices = (behind_identities(value).constant for value in saver_op.inputs[1:3])
    if names is None or slices is None:
        return None
    return [Key(name.decode(), spec.decode()) for name, spec in zip(names, slices, strict=True)]


def restored_variables(restore_nodes: Iterable[Node]) -> list[Restored]:
    """The variables that these nodes fill straight from the checkpoint."""
    found = []
    keys_of = functools.cache(_keys_of)
    for node in restore_nodes:
        if node.op in ("Assign", "AssignVariableOp"):
            variable, source = map(behind_identities, node.inputs)
            if source.producer.op == "RestoreV2" and (keys := keys_of(source.producer)):
                found.append(Restored(keys[source.index], variable, node))
    return found


def forget_keys(graph: Graph, dropped: Collection[Key]) -> None:
    """Takes the keys out of the graph's save and restore ops. Their assignments must be pruned already."""
    for node in graph:
        keys = _keys_of(node) if node.op in ("SaveV2", "RestoreV2") else None
        if not keys or not any(key in dropped for key in keys):
            continue
        kept = [index for index, key in enumerate(keys) if key not in dropped]
        keys, tensors = [keys[index] for index in kept], []
        if node.op == "RestoreV2":
            node.outputs = [node.outputs[index] for index in kept]
            for index, value in enumerate(node.outputs):
                value.index = index
        else:
            tensors = [node.inputs[3 + index] for index in kept]
            if not kept:
                # The op takes at least one tensor, and a later op looks for its file.
                keys, tensors = (
                    [Key("tftrt/empty")],
                    [graph.add_constant("empty", Constant.of(np.zeros(0, np.float32)))],
                )
        columns = [np.array([text.encode() for text in column], object) for column in zip(*keys, strict=True)]
        if not columns:
            graph.replace_node(node, [], list(node.control_inputs))
            continue
        lists = [graph.add_constant(f"{node.name}/keys", Constant.of(column, "string")) for column in columns]
        node.set_inputs([node.inputs[0], *lists, *tensors])
        node.set_attr("dtypes", types_attr(value.dtype for value in tensors or node.outputs))
        node.set_attr("_output_shapes", None)
