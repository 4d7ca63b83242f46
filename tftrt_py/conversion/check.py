"""Compares each engine with its native segment, and the whole result with the original, on the samples."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tftrt_py.conversion.compare import agrees, is_float, relative_error, worst
from tftrt_py.conversion.engines import Draft
from tftrt_py.conversion.samples import Sample, Spool
from tftrt_py.conversion.trial import CannotRun, Outputs, release_memory, run_converted, run_samples
from tftrt_py.errors import Fallback, InvalidOption
from tftrt_py.graph.fingerprint import SMALL_ELEMENTS
from tftrt_py.graph.ir import Node, with_inner_nodes
from tftrt_py.passes.execute import run_graph
from tftrt_py.rewrite.entry import Call
from tftrt_py.runtime import reasons
from tftrt_py.runtime.engine import Allocate, Engine, Host
from tftrt_py.runtime.pack import digest_of
from tftrt_py.tf import registry
from tftrt_py.tf.model import Model, Rewritten

# An engine in a loop runs many times for one sample. Only its first calls are kept whole.
_KEPT_CALLS_PER_SAMPLE = 2


class Watched:
    """Stands in for an engine. It notes each call in the draft, and passes it on."""

    def __init__(self, draft: Draft, engine: registry.Runner) -> None:
        self._draft, self._engine = draft, engine
        self._lock = threading.Lock()
        self._room = 0
        draft.seen_inputs, draft.seen_shapes, draft.seen_values = Spool(), [], {}
        self.results = Spool()  # One for each of the draft's `seen_inputs`; empty where the engine declined.
        self.failure: str | None = None

    def next_sample(self) -> None:
        self._room = _KEPT_CALLS_PER_SAMPLE

    def run(self, inputs: list[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        try:
            results = self._engine.run(inputs)
            return results
        except Fallback as declined:
            if str(declined) == reasons.BACKEND_FAILED:
                self.failure = "ONNX Runtime failed on its segment"
            raise
        finally:
            with self._lock:
                self._note(inputs, results)

    def _note(self, inputs: list[np.ndarray], results: list[np.ndarray]) -> None:
        draft = self._draft
        draft.seen_shapes.append(tuple(array.shape for array in inputs))
        for index, (array, spec) in enumerate(zip(inputs, draft.record.inputs, strict=True)):
            if array.dtype.kind == "i" and array.size <= SMALL_ELEMENTS and list(array.shape) == list(spec.shape):
                draft.seen_values.setdefault(index, []).append(array.copy())
        if self._room:
            self._room -= 1
            draft.seen_inputs.append(inputs)
            self.results.append(results)


@dataclass
class Verdict:
    rejected: list[tuple[Sequence[Node], str]] = field(default_factory=list)  # Nodes to keep out, and why.
    # For each signature's outputs, against the original. None for one that is random.
    errors: dict[str, float | None] = field(default_factory=dict)


def cpu_host() -> Host:
    return Host(registry.host().threads, cpu_only=True)


class Checker:
    def __init__(self, model: Model, samples: Sequence[Sample]) -> None:
        self._model, self.samples = model, samples
        self._names: list[list[str]] = []

    @functools.cached_property
    def _expected(self) -> Spool:
        spool = Spool()
        for outputs in run_samples(self._model.original(), self.samples):
            self._names.append(list(outputs))
            spool.append(outputs.values())
        release_memory()
        return spool

    def expected(self, index: int) -> Outputs:
        """The original's outputs for one of the samples."""
        arrays = self._expected[index]
        return dict(zip(self._names[index], arrays, strict=True))

    def label(self, sample: Sample, output: str) -> str:
        return output if len(self._model.signatures) == 1 else f"{sample.signature.name}/{output}"

    def check(self, rewritten: Rewritten, drafts: Sequence[Draft]) -> Verdict:
        """The drafts must still be in fp32."""
        self.expected(0)
        watched = [Watched(draft, Engine(draft.record, rewritten.blobs, cpu_host())) for draft in drafts]
        verdict, differing = Verdict(), set()
        confirmed: dict[str, float] = {}  # The error of each output that agrees, by its content.

        def next_sample() -> None:
            for engine in watched:
                engine.next_sample()

        runs = run_converted(self._model, rewritten, watched, self.samples, next_sample)
        try:
            for index, outputs in enumerate(runs):
                for name, want in self.expected(index).items():
                    label, error = self.label(self.samples[index], name), relative_error(outputs[name], want)
                    verdict.errors[label] = worst([verdict.errors.get(label), error])
                    if not agrees(outputs[name], want):
                        differing.add(label)
                    elif is_float(want):
                        confirmed[digest_of(outputs[name])] = error
        except (InvalidOption, CannotRun) as error:
            # The original ran, so the fault is ours, and must not reach the user's model.
            why = f"with engines in it, the model failed its check ({error})"
            return Verdict([(draft.segment.nodes, why) for draft in drafts])
        results = [(engine.results, engine.failure) for engine in watched]
        del watched[:]  # Frees the engines' weights before TensorFlow takes its own.
        release_memory()
        has_empty_sample = any(0 in shape for sample in self.samples for shape in sample.shapes.values())
        for draft, (got, failure) in zip(drafts, results, strict=True):
            if reason := failure or _why_wrong(draft, got, confirmed):
                verdict.rejected.append((draft.segment.nodes, reason))
            elif not has_empty_sample and (nodes := _readers_of_empty_inputs(draft)):
                verdict.rejected.append((nodes, "on the samples it reads an empty tensor, which no engine takes"))
        if differing and not verdict.rejected:
            self._judge_outputs(verdict, differing, drafts)
        return verdict

    def _judge_outputs(self, verdict: Verdict, differing: set[str], drafts: Sequence[Draft]) -> None:
        """Every engine is right to within rounding, so the model is random, or else it magnifies rounding."""
        model = self._model
        for label in sorted(differing):
            sample = next(s for s in self.samples for name in s.signature.outputs if self.label(s, name) == label)
            if _is_random(model.entries[0].needed_by(model.entries[0].graph, _call_of(model, sample))):
                verdict.errors[label] = None
            elif suspects := [draft for draft in drafts if draft.seen_shapes]:
                culprit = max(suspects, key=lambda draft: draft.error or 0)
                reason = f"with its segment in an engine, the output {label} is off by {verdict.errors[label]:.2g}"
                verdict.rejected.append((culprit.segment.nodes, reason))
                return


def _call_of(model: Model, sample: Sample) -> Call:
    return next(call for call in model.entries[0].calls if call.name == sample.signature.name)


def _is_random(nodes: Collection[Node]) -> bool:
    return any(_RANDOM.search(node.op) and node.has_side_effects for node in with_inner_nodes(nodes))


_RANDOM = re.compile("Random|Multinomial|TruncatedNormal|Sample|Shuffle|Timestamp|PyFunc|Stateful(?!Partitioned)")


def _readers_of_empty_inputs(draft: Draft) -> list[Node]:
    """A detector that finds nothing would otherwise send its whole engine to the native segment."""
    graph = draft.segment.graph
    tainted = {
        value.producer
        for shapes in draft.seen_shapes
        for value, shape in zip(graph.inputs, shapes, strict=True)
        if 0 in shape and 0 not in (value.shape or ())
    }
    for node in graph.order() if tainted else ():
        if any(value.producer in tainted for value in node.inputs):
            tainted.add(node)
    names = {node.name for node in tainted}
    return [node for node in draft.segment.nodes if node.name in names]


def _why_wrong(draft: Draft, results: Spool, confirmed: Mapping[str, float]) -> str | None:
    for inputs, got in zip(draft.seen_inputs, results, strict=True):
        # Results that are the model's own outputs have been compared already.
        known = [confirmed.get(digest_of(result)) for result in got]
        if None not in known:
            draft.error = worst([draft.error, *known])
            continue
        want = run_graph(draft.segment.graph, inputs)
        draft.error = worst([draft.error, *map(relative_error, got, want)])
        if not all(map(agrees, got, want)):
            return f"its segment's result on a sample differs from TensorFlow's by {draft.error:.2g}"
    return None
