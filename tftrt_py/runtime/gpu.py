"""The TensorRT backend of one engine: finds or builds a plan for each call, and runs it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tftrt_py import __version__
from tftrt_py._proto.engine_pb2 import EngineRecord, Plan, Profile
from tftrt_py.errors import BuildError
from tftrt_py.runtime import build, cuda, gpus, reasons, settings, stats
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.pack import Blobs, DamagedPack, digest_of, engine_key, read_blob
from tftrt_py.runtime.pool import LanePool
from tftrt_py.runtime.profiles import binds_values, covers, profiles_to_build
from tftrt_py.runtime.reasons import Declined, EngineLog, Unusable
from tftrt_py.runtime.reference import reference_engine
from tftrt_py.runtime.runner import Allocate, remember
from tftrt_py.runtime.trt_plan import GpuRefused, LoadedPlan, PlanRefused
from tftrt_py.runtime.verdict import Verdict

RETRY_SECONDS = 30.0  # Before a load or a shape that found the GPU full is tried again.

_MEMORY_ADVICE = "TensorFlow takes nearly all GPU memory by default; set TF_FORCE_GPU_ALLOW_GROWTH=true to leave some"


@dataclass(frozen=True)
class _Route:
    """One profile of one loaded plan."""

    plan: LoadedPlan
    profile: Profile
    pool: LanePool
    verdict: Verdict


class GpuEngine:
    def __init__(
        self, record: EngineRecord, blobs: Blobs, target: gpus.Target, log: EngineLog, threads: int = 0
    ) -> None:
        self._record, self._blobs, self._target, self._log = record, blobs, target, log
        self._threads = threads
        self._cache = DiskCache(target)
        self._source = _source_digest(record)
        self._lock = threading.Lock()  # Held while a plan is loaded or built. Known shapes go past it.
        self._routes: list[_Route] = []
        self._route_by_shapes: dict[tuple, _Route] = {}
        self._tried: set[tuple[str, str | None]] = set()  # Plan digests with their cache entries.
        self._no_room_until: dict[tuple, float] = {}
        self._retry_at = 0.0
        may_build = settings.build_at_runtime(record.build.build_at_runtime)
        self._builds_left = record.build.max_runtime_builds if may_build else 0
        self._why_no_build = "its run-time builds are used up" if may_build else "run-time builds are off"

    def run(self, inputs: Sequence[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        shapes = tuple([array.shape for array in inputs])
        try:
            route = self._route_by_shapes.get(shapes)
            if route is not None:
                return route.pool.run(shapes, inputs, allocate)
            return self._run_new(shapes, inputs, allocate)
        except cuda.OutOfMemory as error:
            self._route_by_shapes.pop(shapes, None)
            remember(self._no_room_until, shapes, time.monotonic() + RETRY_SECONDS)
            raise Declined(reasons.OUT_OF_MEMORY, f"{error}. {_MEMORY_ADVICE}.") from None

    def close(self) -> None:
        for route in self._routes:
            route.pool.close_idle()

    def _run_new(self, shapes: tuple, inputs: Sequence[np.ndarray], allocate: Allocate | None) -> list[np.ndarray]:
        if time.monotonic() < self._no_room_until.get(shapes, 0):
            raise Declined(reasons.OUT_OF_MEMORY)
        route = self._loaded_route(inputs) or self._new_route(inputs)
        verdict = route.verdict
        if verdict.trusted:
            if not binds_values(route.profile):
                remember(self._route_by_shapes, shapes, route)
            return route.pool.run(shapes, inputs, allocate)
        try:
            if not verdict.failure:
                outputs = route.pool.run(shapes, inputs, None)
                verdict.judge(inputs, outputs)
                route.plan.save_kernels()
                return outputs
        except PlanRefused as refusal:
            verdict.failure = f"its plan is not used: {refusal}"
        except Declined:
            if not verdict.failure:
                raise
        route.pool.close_idle()
        others_work = any(not other.verdict.failure for other in self._routes)
        raise (Declined if others_work else Unusable)(reasons.WRONG_PLAN, verdict.failure)

    def _loaded_route(self, inputs: Sequence[np.ndarray]) -> _Route | None:
        return next((route for route in self._routes if covers(route.profile, inputs)), None)

    def _new_route(self, inputs: Sequence[np.ndarray]) -> _Route:
        with self._lock:
            if time.monotonic() < self._retry_at:
                raise Declined(reasons.OUT_OF_MEMORY)
            try:
                route = self._loaded_route(inputs) or self._load_existing(inputs)
                if route is None and self._builds_left:
                    cuda.open_device(self._target.gpu.index)  # A full GPU should cost no build.
                    with self._cache.building(self._source):
                        route = self._load_existing(inputs) or self._build(inputs)
            except cuda.OutOfMemory:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                raise
            if route is not None:
                return route
            detail = f"no plan serves inputs of shapes {[a.shape for a in inputs]}, and {self._why_no_build}"
            may_serve_others = self._routes or any(True for _ in self._untried_plans())
            raise (Declined if may_serve_others else Unusable)(reasons.NO_PLAN, detail)

    def _untried_plans(self) -> Iterator[tuple[Plan, str | None]]:
        """The model's plans for this GPU and TensorRT, then the cache's with their entries."""
        for plan, entry in (*((plan, None) for plan in self._record.plans), *self._cache.plans(self._source)):
            if (plan.digest, entry) in self._tried:
                continue
            if entry is None and (obstacle := self._target.why_foreign(plan)):
                self._log.once(obstacle, f"its stored plan is not used: {obstacle}")
            else:
                yield plan, entry

    def _load_existing(self, inputs: Sequence[np.ndarray]) -> _Route | None:
        for plan, entry in self._untried_plans():
            if not any(covers(profile, inputs) for profile in plan.profiles or [Profile()]):
                continue
            try:
                data = read_blob(self._blobs, plan.digest) if entry is None else self._cache.read(entry)
            except DamagedPack as damage:
                self._log.once(plan.digest, f"its stored plan is not used: {damage}")
                data = None
            loaded = data is not None and self._load(plan, data)
            self._tried.add((plan.digest, entry))
            if loaded:
                return self._loaded_route(inputs)
        return None

    def _load(self, plan: Plan, data: memoryview) -> bool:
        record, blobs, threads = self._record, self._blobs, self._threads
        try:
            loaded = LoadedPlan(record, plan, data, self._target, self._cache)
        except PlanRefused as refusal:
            self._log.once(plan.digest, f"a plan is not used: {refusal}")
            named_this_card = self._target.gpu.compute_capability in plan.compute_capabilities
            if isinstance(refusal, GpuRefused) and named_this_card:  # Another build would not help.
                self._stop_building(f"this GPU needs classic TensorRT; run: {gpus.INSTALL_CLASSIC}")
            return False
        for index, profile in enumerate(plan.profiles or [Profile()]):
            entry = f"{plan.digest}-{index}-{self._target.gpu.driver_version}.verdict"
            verdict = Verdict(record, lambda: reference_engine(record, blobs, threads), self._cache, entry)
            self._routes.append(_Route(loaded, profile, LanePool(loaded, index), verdict))
        return True

    def _build(self, inputs: Sequence[np.ndarray]) -> _Route | None:
        if not self._builds_left:
            return None
        request = EngineRecord()
        request.CopyFrom(self._record)
        request.ClearField("profiles")
        request.profiles.extend(profiles_to_build(self._record, inputs))
        request.build.compute_capabilities[:] = self._target.capabilities_to_build()
        self._builds_left -= 1
        stats.record_build()
        self._log.note(f"building a TensorRT plan for inputs of shapes {[array.shape for array in inputs]}")
        try:
            plan, data = build.build_plan(request, self._blobs)
        except BuildError as error:
            self._stop_building(f"a run-time build failed: {error}")
            return None
        finally:
            build.stop_builder()  # It holds host memory, and a context on the GPU.
        ranges = digest_of(Plan(profiles=plan.profiles).SerializeToString(deterministic=True))
        entry = f"{self._source}-{ranges}.plan"
        self._cache.write(entry, data, plan)
        if not self._load(plan, data) and self._builds_left:
            self._stop_building("a plan built here did not load")
        self._tried.add((plan.digest, entry))
        return self._loaded_route(inputs)

    def _stop_building(self, why: str) -> None:
        self._builds_left, self._why_no_build = 0, why


def _source_digest(record: EngineRecord) -> str:
    """Names all that decides a plan's answers, so equal engines in different models share plans."""
    source = EngineRecord(
        name=__version__,
        onnx_digest=record.onnx_digest,
        precision=record.precision,
        build={"tf32": record.build.tf32},
    )
    return engine_key(source)
