"""What conversion needs of a model, whether it is a GraphDef or a SavedModel."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.graph.ir import Graph, Node
from tftrt_py.graph.types import Shape
from tftrt_py.rewrite.entry import Entry
from tftrt_py.runtime.pack import Blobs

Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Input:
    tensor: str
    dtype: str
    shape: Shape
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: Mapping[str, Input]
    outputs: Mapping[str, str]  # Each output's name for the user, with its tensor.


def session_caller(session: tf.compat.v1.Session) -> Callable[[Signature, Feed], dict[str, np.ndarray]]:
    def call(signature: Signature, feed: Feed) -> dict[str, np.ndarray]:
        tensors = {signature.inputs[name].tensor: array for name, array in feed.items()}
        results = session.run(dict(signature.outputs), tensors)
        return {name: np.asarray(result) for name, result in results.items() if result is not None}

    return call


@dataclass(frozen=True)
class Program:
    """A graph that a Session can run, and the ops that make it ready, each with its feeds."""

    graph_def: GraphDef
    startup: Sequence[tuple[str, Mapping[str, Any]]] = ()

    @contextlib.contextmanager
    def running(self, for_checking: bool = True) -> Iterator[Callable[[Signature, Feed], dict[str, np.ndarray]]]:
        """Yields a function that calls a signature. State lasts only as long as the block.

        For checking, it runs on the CPU, whose results do not depend on the card, and skips Grappler.
        """
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True, isolate_session_state=True)
        config.gpu_options.allow_growth = True
        if for_checking:
            config.device_count["GPU"] = 0
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(self.graph_def, name="")
        session = tf.compat.v1.Session(graph=graph, config=config)
        try:
            for target, feeds in self.startup:
                session.run(graph.get_operation_by_name(target.partition(":")[0]), feeds)
            yield session_caller(session)
        finally:
            session.close()


@dataclass
class Rewritten:
    """A model's graphs as they are to be stored, one for each entry, and what they refer to."""

    graphs: list[Graph | None]  # None: the entry stays as it was.
    # Each engine's nodes, and the digests of the weights that it and its native segment read.
    engine_nodes: list[list[Node]] = field(default_factory=list)
    engine_weights: list[list[str]] = field(default_factory=list)
    records: list[EngineRecord] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    blobs: Blobs = field(default_factory=dict)


def engine_blobs(record: EngineRecord, blobs: Blobs) -> list[tuple[str, memoryview]]:
    return [(digest, blobs[digest]) for digest in (record.onnx_digest, *(plan.digest for plan in record.plans))]


class Model(abc.ABC):
    """The entries have their calls inlined, their read-only variables frozen and any old engines removed."""

    entries: list[Entry]  # The top-level graph comes first.
    signatures: list[Signature]
    # It came with engines, ours or the old TF-TRT's.
    had_engines: bool = False

    @abc.abstractmethod
    def original(self) -> Program:
        """The model as it was given."""

    @abc.abstractmethod
    def program(self, top_level: Graph) -> Program:
        """The model with another top-level graph."""

    @abc.abstractmethod
    def write(self, path: Path, rewritten: Rewritten) -> None:
        """Stores the model in the kind that it came in."""
