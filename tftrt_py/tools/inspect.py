"""Describes a converted model's engines from their records. Reads no weight and no plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tftrt_py._proto.engine_pb2 import EngineRecord, Plan, Profile, TensorSpec
from tftrt_py.api import Names, PathLike
from tftrt_py.conversion.report import BACKEND_NAMES, format_range, megabytes, plural, printable
from tftrt_py.graph.types import format_shape
from tftrt_py.options import Options
from tftrt_py.runtime import gpus
from tftrt_py.runtime.engine import choose_backend
from tftrt_py.runtime.graphs import weight_digests
from tftrt_py.tf import registry
from tftrt_py.tools.stored import StoredModel
from tftrt_py.tools.text import Findings


@dataclass
class TensorInfo:
    name: str
    dtype: str
    shape: list[int | None]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {format_shape(tuple(self.shape))}"


@dataclass
class PlanInfo:
    bytes: int
    tensorrt: str
    compute_capabilities: list[str]
    gpu: str | None  # Classic TensorRT builds for one model of card.
    why_not_here: str | None

    def __str__(self) -> str:
        target = self.gpu or f"compute capability {', '.join(self.compute_capabilities)}"
        here = f"It cannot run here: {self.why_not_here}" if self.why_not_here else "It suits this GPU"
        return f"{megabytes(self.bytes)} by {self.tensorrt}, for {target}. {here}."


@dataclass
class EngineInfo:
    name: str
    node_count: int
    precision: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    profiles: list[list[list[list[int]]]]  # For each profile and each input: the min, opt and max shape.
    weight_bytes: int
    plans: list[PlanInfo]
    build_at_runtime: bool
    backend: str
    backend_reason: str

    def lines(self) -> list[str]:
        facts = [("input", str(tensor)) for tensor in self.inputs]
        facts += [("output", str(tensor)) for tensor in self.outputs]
        for profile in filter(None, self.profiles):
            ranges = (
                f"{tensor.name} {format_range(bounds)}, best at {bounds[1]}"
                for tensor, bounds in zip(self.inputs, profile, strict=True)
                if None in tensor.shape
            )
            facts.append(("profile", "; ".join(ranges) or "fixed shapes"))
        later = "one is built at the first call on a GPU" if self.build_at_runtime else "run-time builds are off"
        facts += [("plan", str(plan)) for plan in self.plans] or [("plan", f"none is stored, and {later}.")]
        builds = self.backend == "tensorrt" and all(plan.why_not_here for plan in self.plans)
        how = ", after a build at the first call" if builds else ""
        facts.append(("here", f"runs on {BACKEND_NAMES[self.backend]}{how}: {self.backend_reason}."))
        size = f"{megabytes(self.weight_bytes)} of weights"
        heading = f"{self.name}: {plural(self.node_count, 'node')}, {self.precision}, {size}"
        return [heading, *(f"  {label:8} {text}" for label, text in facts)]


@dataclass
class Inspection(Findings):
    model: str
    kind: str  # "SavedModel" or "GraphDef".
    engines: list[EngineInfo]
    note: str | None

    def __str__(self) -> str:
        heading = self.note or f"{self.model} is a {self.kind} with {plural(len(self.engines), 'engine')}."
        return "\n".join(map(printable, [heading, *(line for e in self.engines for line in e.lines())]))


def inspect(input: PathLike, tags: Names = None) -> Inspection:
    """The engines of a converted model, and what would run them on this machine."""
    model = StoredModel(input, Options.of(tags=tags).tags)
    engines = [_engine_info(model, record) for record in model.records.values()]
    engines.sort(key=lambda engine: (len(engine.name), engine.name))
    kind = "GraphDef" if model.meta is None else "SavedModel"
    return Inspection(str(model.path), kind, engines, None if engines else model.why_no_engines())


def _engine_info(model: StoredModel, record: EngineRecord) -> EngineInfo:
    sizes = (
        next((pack.size_of(digest) for pack in model.packs if digest in pack), 0)
        for digest in weight_digests(record, model.blobs)
    )
    return EngineInfo(
        record.name,
        record.node_count,
        record.precision.precision,
        _tensor_infos(record.inputs),
        _tensor_infos(record.outputs),
        list(map(_ranges, record.profiles)),
        sum(sizes),
        list(map(_plan_info, record.plans)),
        record.build.build_at_runtime,
        *choose_backend(record, registry.host()),
    )


def _tensor_infos(specs: Iterable[TensorSpec]) -> list[TensorInfo]:
    return [
        TensorInfo(spec.source or spec.name, spec.dtype, [None if size < 0 else size for size in spec.shape])
        for spec in specs
    ]


def _ranges(profile: Profile) -> list[list[list[int]]]:
    corners: Iterable[Sequence[Sequence[int]]] = ((i.shape.min, i.shape.opt, i.shape.max) for i in profile.inputs)
    return [list(map(list, shapes)) for shapes in corners]


def _plan_info(plan: Plan) -> PlanInfo:
    gpu = gpus.chosen_gpu()
    if gpu is None:
        obstacle: str | None = "there is no NVIDIA GPU"
    else:
        obstacle = gpus.why_tensorrt_cannot_run(gpu) or gpus.target_for(gpu).why_foreign(plan)
    built_by = f"{gpus.PRODUCTS.get(plan.flavour, plan.flavour)} {plan.tensorrt_version}"
    return PlanInfo(plan.size, built_by, list(plan.compute_capabilities), plan.gpu_name or None, obstacle)
