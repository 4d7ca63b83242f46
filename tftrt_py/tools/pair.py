"""An original and its converted model, loaded side by side as their users load them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_py.api import PathLike
from tftrt_py.conversion.samples import Sample, bind_samples
from tftrt_py.conversion.steps import Progress
from tftrt_py.conversion.trial import CannotRun, Outputs, gist
from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph.graphdef import read_graph
from tftrt_py.options import Options
from tftrt_py.tf.graphdef_model import GraphDefModel
from tftrt_py.tf.known_ops import check_ops, load_op_libraries
from tftrt_py.tf.meta_graph import choose_signatures, read_signatures
from tftrt_py.tf.model import Feed, Program, Signature, session_caller
from tftrt_py.tools.activity import Activity
from tftrt_py.tools.random_inputs import random_samples
from tftrt_py.tools.stored import StoredModel

Caller = Callable[[Signature, Feed], Outputs]

_TF2, _TF1, _GRAPH = "tf.saved_model.load", "tf.compat.v1.saved_model.load", "tf.import_graph_def"


class Pair:
    """Make one with `side_by_side`."""

    def __init__(
        self,
        original: StoredModel,
        converted: StoredModel,
        options: Options,
        samples: Any,
        batch_size: int | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._stack = stack
        self._original, self.records = original, converted.records
        self._programs: dict[StoredModel, Program] = {}
        self.signatures = self._read_signatures(original, converted, options)
        self.samples = bind_samples(samples, self.signatures)
        self.is_random = not self.samples
        if self.is_random:
            self.samples = random_samples(self.signatures, self.records.values(), options, batch_size)
        elif options.shapes or batch_size:
            raise InvalidOption("shapes and batch_size are for random inputs. Samples have their own shapes.")
        self.loader = _GRAPH if original.meta is None else _TF2
        try:
            self.original = self.load_original()
        except CannotRun:
            if self.loader != _TF2:
                raise
            self.loader = _TF1
            self.original = self.load_original()
        self.converted = self._load(converted)
        self.activity = Activity(self.records)

    def _read_signatures(self, original: StoredModel, converted: StoredModel, options: Options) -> list[Signature]:
        if (original.meta is None) != (converted.meta is None):
            raise InvalidModel("One model is a SavedModel and the other a GraphDef, so they are not a pair.")
        if original.meta is None or converted.meta is None:
            # The conversion may have been given outputs, and have pruned the rest.
            new = GraphDefModel(converted.graph_def, options)
            outputs = options.outputs or tuple(new.signatures[0].outputs)
            old = GraphDefModel(original.graph_def, dataclasses.replace(options, outputs=outputs))
            self._programs = {original: old.original(), converted: new.original()}
            return old.signatures
        check_ops(original.graph_def)
        signatures = read_signatures(original.meta, read_graph(original.graph_def))
        signatures = choose_signatures(signatures, options.signatures)
        if not signatures:
            raise InvalidModel(f"{original.path} has no signature to run. Save it with `signatures=`.")
        for name in (signature.name for signature in signatures):
            ours, theirs = original.meta.signature_def[name], converted.meta.signature_def.get(name)
            if theirs is None or (set(ours.inputs), set(ours.outputs)) != (
                set(theirs.inputs),
                set(theirs.outputs),
            ):
                raise InvalidModel(
                    f"The models differ in the signature {name!r}, "
                    f"so {converted.path} was not made from {original.path}."
                )
        return signatures

    def load_original(self) -> Caller:
        """A new copy, with its state as it was saved."""
        return self._load(self._original)

    def _load(self, model: StoredModel) -> Caller:
        try:
            if model.meta is None:
                call = self._stack.enter_context(self._programs[model].running(for_checking=False))
            elif self.loader == _TF2:
                call = _load_objects(model, list(model.meta.meta_info_def.tags), self.samples)
            else:
                session = tf.compat.v1.Session(graph=tf.Graph())
                self._stack.callback(session.close)
                with session.graph.as_default():
                    tf.compat.v1.saved_model.load(session, model.meta.meta_info_def.tags, str(model.path))
                call = session_caller(session)
        except Exception as error:  # TensorFlow's loaders raise every kind.
            raise CannotRun(f"{self.loader} cannot load {model.path}: {gist(error)}") from error

        def guarded(signature: Signature, feed: Feed) -> Outputs:
            try:
                return call(signature, feed)
            except (tf.errors.OpError, ValueError, TypeError) as error:
                advice = " These inputs are random: pass --samples with real ones." if self.is_random else ""
                raise CannotRun(
                    f"{model.path} fails in {signature.name!r}: {gist(error).rstrip('.')}.{advice}"
                ) from error

        return guarded


def _load_objects(model: StoredModel, tags: list[str], samples: Sequence[Sample]) -> Caller:
    loaded = tf.saved_model.load(str(model.path), tags=tags)
    for sample in samples:
        function = loaded.signatures[sample.signature.name]
        names = set(function.structured_input_signature[1]), set(function.structured_outputs)
        if names != (set(sample.shapes), set(sample.signature.outputs)):
            raise ValueError("only a Session takes the parts of a sparse tensor, or leaves out an input")

    def call(signature: Signature, feed: Feed) -> Outputs:
        results = loaded.signatures[signature.name](**{key: tf.constant(x) for key, x in feed.items()})
        return {name: np.asarray(result) for name, result in results.items()}

    return call


@contextlib.contextmanager
def side_by_side(
    original: PathLike,
    converted: PathLike,
    samples: Any,
    batch_size: int | None,
    progress: Progress,
    options: Options,
) -> Iterator[Pair]:
    progress("Loading both models")
    load_op_libraries(options.op_library)
    old, new = StoredModel(original, options.tags), StoredModel(converted, options.tags)
    if old.records or old.has_legacy_engines:
        raise InvalidModel(f"{old.path} has engines. Give the original first, and then the converted model.")
    new.require_engines()
    with contextlib.ExitStack() as stack:
        yield Pair(old, new, options, samples, batch_size, stack)
