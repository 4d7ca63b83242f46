"""Gives each engine of a conversion its precision recipe."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

from tftrt_py._proto.engine_pb2 import PrecisionRecipe
from tftrt_py.conversion.check import Checker
from tftrt_py.conversion.engines import Draft
from tftrt_py.conversion.precision.calibration import Observer, magnitude
from tftrt_py.conversion.precision.choices import Choices
from tftrt_py.conversion.precision.guard import guard
from tftrt_py.conversion.precision.meter import Meter, repeated_signatures
from tftrt_py.conversion.precision.summary import PrecisionReport, RaisedLayer
from tftrt_py.conversion.precision.trained import is_fake_quant
from tftrt_py.conversion.samples import Sample
from tftrt_py.conversion.trial import run_converted
from tftrt_py.errors import BuildError, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.ir import Node, with_inner_nodes
from tftrt_py.lowering.builder import source_of
from tftrt_py.options import Options
from tftrt_py.precision import DEFAULT_TOLERANCES, Backend
from tftrt_py.rewrite.grouping import matching
from tftrt_py.rewrite.views import identity_of
from tftrt_py.runtime.graphs import drop_weights
from tftrt_py.tf.model import Model, Rewritten

AnyObserver = TypeVar("AnyObserver", bound=Observer)

_FP32 = PrecisionRecipe(precision="fp32")
_NO_RANGES = (
    "int8 needs the range of each tensor. Pass --samples with some typical inputs (samples= in Python), "
    "or use a model that was trained with fake-quant ops, or choose fp16."
)


class Reducer:
    def __init__(
        self, model: Model, options: Options, samples: Sequence[Sample], progress: Callable[[str], None]
    ) -> None:
        self._model, self._options, self._samples, self._progress = model, options, samples, progress
        self._kept = self._named_by(options.keep_fp32)
        self._recipes: dict[Draft, PrecisionRecipe] = {}
        self._unbuildable: dict[Draft, str] = {}

    def _nodes(self) -> list[Node]:
        return [node for entry in self._model.entries for graph in entry.graph.walk() for node in graph]

    def _named_by(self, patterns: Sequence[str]) -> set[Hashable]:
        """A pattern is a node or an op type. An op type that the model lacks is no mistake."""
        nodes = self._nodes() if patterns else []
        known = dict.fromkeys(text for node in nodes for text in (node.name, node.op))
        picked = matching([p for p in patterns if p in known or ops.op_def(p) is None], known, "keep_fp32")
        return {identity_of(node) for node in nodes if node.name in picked or node.op in picked}

    def require_ranges(self) -> None:
        if self._options.precision == "int8" and not self._samples and not any(map(is_fake_quant, self._nodes())):
            raise InvalidOption(_NO_RANGES)

    def undo(self, drafts: Sequence[Draft]) -> None:
        """Puts back in fp32 the drafts of an earlier round, so that they can be checked again."""
        for draft in drafts:
            draft.record.precision.CopyFrom(_FP32)

    def give_up(self, draft: Draft, error: BuildError) -> bool:
        """Whether an engine that did not build has fp32 left to try."""
        if draft.record.precision.precision == "fp32":
            return False
        self._unbuildable[draft] = str(error)
        return True

    def reduce(
        self, rewritten: Rewritten, drafts: Sequence[Draft], checker: Checker | None, outputs: Collection[str]
    ) -> PrecisionReport:
        """The drafts have passed their check in fp32. `outputs` are those that are not random."""
        options, precision = self._options, self._options.precision
        tolerance = DEFAULT_TOLERANCES[precision] if options.tolerance is None else options.tolerance
        report = PrecisionReport(precision, tolerance)
        engines = [self._start(draft, rewritten) for draft in drafts]
        if checker:
            repeats = repeated_signatures(checker)
            self._observe(rewritten, engines, [s for s in self._samples if s.signature.name not in repeats])
            report.calibration = options.calibration if precision == "int8" else None
        if precision == "int8":
            self._note_missing_ranges(engines, report)
        if checker and outputs:
            meter = Meter(self._model, rewritten, checker, engines, outputs)
            guard(meter, engines, self._backends(), report, self._progress)
        else:
            report.notes.append(f"The error in {precision} was not measured, so the tolerance was not applied.")
        for engine in engines:
            self._finish(engine, report)
            drop_weights(engine.model)
        return report

    def _start(self, draft: Draft, rewritten: Rewritten) -> Choices:
        engine = Choices(draft, rewritten.blobs, self._options.precision)
        if draft in self._unbuildable:
            reason = f"TensorRT cannot build its engine in {self._options.precision}: {self._unbuildable[draft]}"
            engine.keep_layers(reason)
        if self._kept:
            graph = draft.segment.graph
            named = {node.name for node in draft.segment.nodes if self._is_kept(node)}
            engine.keep([node for node in graph if node.name in named], "keep_fp32 names it")
        return engine

    def _is_kept(self, node: Node) -> bool:
        """A loop or a branch is kept whole if a node in it is named."""
        return any(identity_of(other) in self._kept for other in with_inner_nodes([node]))

    def _backends(self) -> list[Backend]:
        options = self._options
        if options.precision != "int8":
            return ["simulation"]
        return ["cpu"] if options.backend == "cpu" and not options.build_at_runtime else ["cpu", "simulation"]

    def _observe(self, rewritten: Rewritten, engines: Sequence[Choices], samples: Sequence[Sample]) -> None:
        def stream(observers: list[AnyObserver]) -> list[AnyObserver]:
            if any(observer.names for observer in observers):
                for _ in run_converted(self._model, rewritten, observers, samples):
                    pass
            return observers

        is_int8, method = self._options.precision == "int8", self._options.calibration
        if is_int8:
            for engine, peaks in zip(engines, stream([e.watch_channels() for e in engines]), strict=True):
                engine.learn_channels(peaks)
        seen = [
            {name: bounds for name, bounds in extremes.ranges.items() if magnitude(bounds)}
            for extremes in stream([engine.watch_extremes() for engine in engines])
        ]
        if is_int8 and method != "minmax":
            pairs = zip(engines, seen, strict=True)
            for histograms in stream([e.watch_histograms(ranges, method) for e, ranges in pairs]):
                histograms.narrow_ranges(method)
        for engine, ranges in zip(engines, seen, strict=True):
            engine.learn(ranges)

    def _note_missing_ranges(self, engines: Sequence[Choices], report: PrecisionReport) -> None:
        if not self._samples and not any(engine.ranges for engine in engines):
            raise InvalidOption(f"No fake-quant op gives a fixed range to a tensor in an engine. {_NO_RANGES}")
        if any(bounds.step for engine in engines for bounds in engine.ranges.values()):
            report.calibration = f"fake-quant and {report.calibration}" if report.calibration else "fake-quant"
        for engine in engines:
            reason = (
                "its input is always zero on the samples"
                if engine.draft.seen_shapes
                else "no sample reached it, and no fake-quant op gives its input a range"
            )
            engine.keep_layers(reason, but=set(engine.layers()))

    def _finish(self, engine: Choices, report: PrecisionReport) -> None:
        draft, layers = engine.draft, engine.layers()
        recipe = engine.recipe() if layers else _FP32
        if layers and self._options.tolerance:
            recipe.tolerance = self._options.tolerance
        self._set_recipe(draft, recipe)
        report.layers += len(layers)
        kept_on = {None: engine.kept, "cpu": engine.kept_on["cpu"], "tensorrt": engine.kept_on["simulation"]}
        for backend, kept in kept_on.items():
            reasons = {source_of(name): reason for name, reason in kept.items()}
            report.raised += [RaisedLayer(draft.record.name, node, why, backend) for node, why in reasons.items()]

    def _set_recipe(self, draft: Draft, recipe: PrecisionRecipe) -> None:
        if self._recipes.get(draft, recipe) != recipe:
            del draft.record.plans[:]
        self._recipes[draft] = recipe
        draft.record.precision.CopyFrom(recipe)
