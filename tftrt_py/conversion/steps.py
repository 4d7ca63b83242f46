"""A conversion from an opened model to its rewritten graphs and its report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tftrt_py._proto.engine_pb2 import BuildSettings, EngineRecord
from tftrt_py.conversion.building import add_plan, set_profiles_without_plan
from tftrt_py.conversion.check import Checker
from tftrt_py.conversion.engines import BlobStore, Draft, rewrite, set_keys
from tftrt_py.conversion.precision.reducer import Reducer
from tftrt_py.conversion.profiles import Profiles
from tftrt_py.conversion.ranges import InputRanges
from tftrt_py.conversion.report import EngineReport, RefusedNode, Report, plural
from tftrt_py.conversion.samples import bind_samples
from tftrt_py.conversion.speedup import measure_speedup
from tftrt_py.conversion.trial import CannotRun, observe_shapes, release_memory, spread
from tftrt_py.errors import BuildError, InvalidOption, TftrtError, Unsupported
from tftrt_py.graph import ops
from tftrt_py.graph.ir import Graph, Node
from tftrt_py.lowering.builder import source_of
from tftrt_py.lowering.lower import lower_segment
from tftrt_py.options import Options, suggest
from tftrt_py.passes.infer import Inference
from tftrt_py.passes.pipeline import simplify
from tftrt_py.rewrite.grouping import matching
from tftrt_py.rewrite.plan import EntryView, Plan, Planner, Segment
from tftrt_py.rewrite.record import record_of
from tftrt_py.rewrite.views import SeenShapes, at_shapes, identity_of, with_guessed_ranks
from tftrt_py.runtime import gpus
from tftrt_py.runtime.build import installed_flavour, parse_compute_capabilities
from tftrt_py.runtime.engine import choose_backend
from tftrt_py.runtime.graphs import weight_digests
from tftrt_py.runtime.pack import engine_key
from tftrt_py.tf import registry
from tftrt_py.tf.model import Model, Rewritten

Progress = Callable[[str], None]

# Each round takes out of the engines what failed its check or its build.
_MAX_BUILD_ROUNDS = 6


class Conversion:
    """Call `plan` for a dry run, or `convert`."""

    def __init__(
        self,
        model: Model,
        options: Options,
        samples: Any,
        scratch: Path,
        progress: Progress,
        shape_samples: Any = None,
    ) -> None:
        self.model, self.options, self.report = model, options, Report()
        self._progress = progress
        self._flavour = installed_flavour()
        if options.backend == "tensorrt" and self._flavour is None:
            raise BuildError("backend is tensorrt, but no TensorRT can build here. Run `tftrt doctor` to see why.")
        self._build_settings = BuildSettings(
            tf32=tf.config.experimental.tensor_float_32_execution_enabled() if options.tf32 is None else options.tf32,
            workspace_bytes=options.workspace_bytes,
            compute_capabilities=parse_compute_capabilities(options.compute_capability),
            build_at_runtime=options.build_at_runtime,
            max_runtime_builds=options.max_runtime_builds,
        )
        self.samples = bind_samples(samples, model.signatures)
        if options.min_speedup is not None and not self.samples:
            raise InvalidOption("min_speedup times each engine on the samples, so pass some with --samples.")
        self._ranges = InputRanges(
            model.signatures, bind_samples(shape_samples, model.signatures) or self.samples, options
        )
        self._planner = Planner(options, self._flavour or "classic", self._exclusions())
        self._reducer = Reducer(model, options, self.samples, progress)
        self._inference, self._seen = Inference(), SeenShapes()
        self.store = BlobStore(scratch)
        self._drafts: dict[Hashable, Draft] = {}
        self._profiles = Profiles(model.entries, self._ranges, self._seen, self._inference, options.profile_strategy)

    @contextlib.contextmanager
    def step(self, name: str, doing: str) -> Iterator[None]:
        self._progress(doing)
        started = time.perf_counter()
        yield
        self.report.seconds[name] = self.report.seconds.get(name, 0) + time.perf_counter() - started

    def _exclusions(self) -> dict[Hashable, str]:
        options = self.options
        if not options.exclude_nodes and not options.exclude_ops:
            return {}
        nodes = [node for entry in self.model.entries for graph in entry.graph.walk() for node in graph]
        present = {node.op for node in nodes}
        for op in options.exclude_ops:
            if op not in present and ops.op_def(op) is None and not set("*?[") & set(op):
                raise InvalidOption(f"exclude_ops: there is no op named {op!r}.{suggest(op, sorted(present))}")
        types = matching([op for op in options.exclude_ops if ops.op_def(op) is None], sorted(present), "exclude_ops")
        types.update(options.exclude_ops)
        names = matching(options.exclude_nodes, (node.name for node in nodes), "exclude_nodes")
        excluded = {identity_of(node): "exclude_ops names its op" for node in nodes if node.op in types}
        return excluded | {identity_of(node): "exclude_nodes names it" for node in nodes if node.name in names}

    @functools.cached_property
    def views(self) -> list[EntryView]:
        entries, typical = self.model.entries, self._ranges.typical()
        with self.step("passes", "Simplifying the graph"):
            for entry in entries:
                if entry.calls:
                    simplify(entry.graph, self._inference)

            def guessed(index: int) -> Graph:
                entry = entries[index]
                return with_guessed_ranks(entry, typical, self._seen, self._inference) if entry.calls else entry.graph

            top_level = guessed(0)
            with contextlib.suppress(CannotRun):
                if self.samples and observe_shapes(self.model, top_level, self.samples, self.store, self._seen):
                    top_level = guessed(0)
            return [
                EntryView(
                    entry,
                    guessed(index) if index else top_level,
                    functools.cache(functools.partial(at_shapes, entry, typical, self._seen, self._inference)),
                )
                for index, entry in enumerate(entries)
            ]

    def plan(self) -> Plan:
        """Chooses the segments and fills in the report, and lowers and builds nothing."""
        views = self.views
        with self.step("segmenting", "Choosing segments"):
            plan = self._planner.plan(views)
        self.report.engines = [
            EngineReport(s.graph.name, [node.name for node in s.nodes], s.work, s.peak_bytes, self.options.precision)
            for s in plan.segments
        ]
        self.report.refused = [RefusedNode(r.node.name, r.node.op, r.reason, r.work) for r in plan.refusals]
        return plan

    def what_if(self, **changes: Any) -> Plan:
        """The plan under other options for segmenting. The report stays as it is."""
        return self._planner.with_options(dataclasses.replace(self.options, **changes)).plan(self.views)

    def require_full_conversion(self) -> None:
        if self.options.require_full_conversion and self.report.refused:
            lines = [
                "require_full_conversion is set, and not every node converts.",
                *self.report.refusal_lines(),
            ]
            raise TftrtError("\n".join(lines))

    def convert(self) -> Rewritten:
        self._reducer.require_ranges()
        checker = Checker(self.model, spread(self.samples)) if self.samples else None
        build_rounds = 0
        while True:
            plan, self.report.output_errors = self.plan(), {}
            self.require_full_conversion()
            with self.step("lowering", f"Lowering {plural(len(plan.segments), 'segment')}"):
                drafts = [draft for segment in plan.segments if (draft := self._draft(segment))]
                if len(drafts) < len(plan.segments):
                    continue
                self._reducer.undo(drafts)
                rewritten = rewrite(self.model.entries, drafts, self.store)
            if checker and drafts:
                try:
                    with self.step("checking", f"Checking on {plural(len(checker.samples), 'sample call')}"):
                        verdict = checker.check(rewritten, drafts)
                except CannotRun as error:
                    self.report.notes.append(f"The result was not checked on the samples. {error}")
                    checker = None
                else:
                    for nodes, reason in verdict.rejected:
                        self._planner.bar(nodes, reason)
                    if verdict.rejected:
                        continue
                    self.report.output_errors = verdict.errors
            self.report.precision = None
            if drafts and self.options.precision != "fp32":
                with self.step("precision", f"Choosing what runs in {self.options.precision}"):
                    steady = [name for name, error in self.report.output_errors.items() if error is not None]
                    self.report.precision = self._reducer.reduce(rewritten, drafts, checker, steady)
            release_memory()
            build_rounds += 1
            if self._build(drafts, may_split=build_rounds < _MAX_BUILD_ROUNDS) and self._are_fast_enough(drafts):
                break
        rewritten.blobs = self.store.blobs
        set_keys(rewritten, [engine_key(draft.record) for draft in drafts])
        self._finish_report(drafts)
        return rewritten

    def _draft(self, segment: Segment) -> Draft | None:
        """None if a rule refuses the nodes together, although it took each alone."""
        if segment.key not in self._drafts:
            try:
                model = lower_segment(segment.graph, self._flavour or "classic")
            except Unsupported as refusal:
                self._planner.bar(segment.nodes, f"its segment cannot be lowered: {refusal}")
                return None
            record, blobs = record_of(segment.graph, model, self.store.digest_of_array)
            self.store.add(blobs)
            for spec, source in zip(record.inputs, segment.sources, strict=True):
                spec.source = source
            record.node_count = len(segment.nodes)
            record.build.CopyFrom(self._build_settings)
            self._drafts[segment.key] = Draft(segment, record, weight_digests(record, self.store.blobs))
        draft = self._drafts[segment.key]
        draft.segment, draft.record.name = segment, segment.graph.name
        return draft

    def _build(self, drafts: Sequence[Draft], may_split: bool) -> bool:
        """Gives each engine its profiles and its plan. False if TensorRT named nodes that it cannot build."""
        builds = self.options.backend != "cpu" and self._flavour is not None
        settled = True
        for number, draft in enumerate(drafts, start=1):
            if draft.record.plans or (draft.record.profiles and not builds):
                continue
            if not builds:
                set_profiles_without_plan(draft.record, next(self._profiles.choices(draft)))
                continue
            with self.step("building", f"Building TensorRT plan {number} of {len(drafts)}"):
                error = add_plan(draft.record, self._profiles.choices(draft), self.store)
            if error is None:
                continue
            sources = {source_of(name) for name in error.onnx_nodes}
            culprits: list[Node] = [node for node in draft.segment.nodes if node.name in sources]
            if self._reducer.give_up(draft, error):
                settled = False
            elif culprits and may_split:
                self._planner.bar(culprits, f"TensorRT cannot build it: {error}")
                settled = False
            elif self.options.backend == "tensorrt":
                raise BuildError(f"TensorRT could not build {draft.record.name}: {error}")
            else:
                draft.build_error = str(error)
        return settled

    def _are_fast_enough(self, drafts: Sequence[Draft]) -> bool:
        wanted, settled = self.options.min_speedup, True
        for draft in drafts:
            if wanted is None or draft.speedup is not None or not draft.seen_inputs:
                continue
            with self.step("timing", f"Timing {draft.record.name}"):
                draft.speedup = measure_speedup(draft, self.store)
            if draft.speedup < wanted:
                reason = f"its engine ran at {draft.speedup:.2f}x of TensorFlow here, and min_speedup is {wanted:g}"
                self._planner.bar(draft.segment.nodes, reason)
                settled = False
        return settled

    def _finish_report(self, drafts: Sequence[Draft]) -> None:
        report = self.report
        for engine, draft in zip(report.engines, drafts, strict=True):
            engine.error, engine.speedup, engine.build_error = draft.error, draft.speedup, draft.build_error
            describe_record(engine, draft.record)
        report.backend, report.backend_reason = choose_backend(drafts[0].record if drafts else None, registry.host())
        if drafts and not self.samples:
            report.notes.append("No samples were given, so the result was not compared with the original.")
        if drafts and self._flavour is None and self.options.backend == "auto":
            report.notes.append("No TensorRT can build here, so no plan is stored. `tftrt doctor` says why.")


def describe_record(engine: EngineReport, record: EngineRecord) -> None:
    engine.precision = record.precision.precision
    engine.tensorrt_plan_bytes = sum(plan.size for plan in record.plans)
    for plan in record.plans:
        engine.tensorrt = f"{gpus.PRODUCTS[plan.flavour]} {plan.tensorrt_version}"
        engine.compute_capabilities = list(plan.compute_capabilities)
    engine.profiles = [
        {
            spec.source: [list(bounds.shape.min), list(bounds.shape.opt), list(bounds.shape.max)]
            for spec, bounds in zip(record.inputs, profile.inputs, strict=True)
        }
        for profile in record.profiles
    ]
