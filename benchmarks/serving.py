"""What serving a converted model costs beyond its arithmetic. Each measurement has a process to itself."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tftrt_py
from benchmarks import models, runtimes
from benchmarks.inference import FP32_TOLERANCE, check
from benchmarks.process import Failed, Row
from benchmarks.runtimes import Call
from benchmarks.timing import Probe, interleave, timed

CHAIN_ENGINES = 50
WEIGHT_COUNTS = (2, 400)
CALLERS = (1, 4)
CALLS_EACH = 8


def checked_pair(source: Path, converted: Path, sample: Path) -> tuple[Call, Call]:
    feed = runtimes.read_sample(source, sample)
    original, ours = runtimes.tensorflow(source)(feed), runtimes.tftrt(converted)(feed)
    check(ours, original(), FP32_TOLERANCE, engines=True)
    return original, ours


def converted_pair(source: Path, engines: int, **options: Any) -> tuple[Call, Call]:
    target, sample = source.with_name(f"converted_{source.name}"), source.with_suffix(".npz")
    samples = [dict(np.load(sample))]
    report = tftrt_py.convert(
        source, target, samples=samples, backend="cpu", minimum_segment_size=1, overwrite=True, **options
    )
    if len(report.engines) != engines:
        raise Failed(f"{len(report.engines)} engines, not {engines}")
    return checked_pair(source, target, sample)


def kernel_seconds() -> float:
    return sum(engine["seconds"] for engine in tftrt_py.engine_stats().values())


def with_kernel_time(call: Call, combine: Callable[[float, float], float]) -> Probe:
    """`combine` takes the time of the call, and the part of it that engine kernels counted."""

    def probe() -> float:
        before = kernel_seconds()
        return combine(timed(call)(), kernel_seconds() - before)

    return probe


def bare_onnx_runtime(feed: runtimes.Feed, path: Path) -> Call:
    import onnx

    graph = f"tanh (float[1, {models.NARROW}] x) => (float[1, {models.NARROW}] y) {{ y = Tanh(x) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}'), path)
    return runtimes.onnx_runtime(path)(feed)


def overheads(folder: Path, seconds: float) -> Row:
    """In seconds. The engines here hold next to no arithmetic."""
    chain = folder / "alternating"
    models.alternating(chain, CHAIN_ENGINES)
    original, ours = converted_pair(chain, CHAIN_ENGINES, exclude_ops=[models.DIVIDER])
    feed = runtimes.read_sample(chain, chain.with_suffix(".npz"))
    probes = {
        "empty": timed(runtimes.empty_signature(folder / "empty")(feed)),
        "onnx_runtime": timed(bare_onnx_runtime(feed, folder / "tanh.onnx")),
        "original": timed(original),
        "converted": timed(ours),
        "kernel": with_kernel_time(ours, lambda whole, inside: inside / CHAIN_ENGINES),
    }
    for count in WEIGHT_COUNTS:
        models.dense(path := folder / f"weights{count}", count, models.NARROW)
        probes[str(count)] = with_kernel_time(converted_pair(path, 1)[1], lambda whole, inside: whole - inside)
    times, _ = interleave(probes, seconds)
    plain_op = (times["original"] - times["empty"]) / (2 * CHAIN_ENGINES)
    return {
        "empty": times["empty"],
        "onnx_runtime": times["onnx_runtime"],
        "kernel": times["kernel"],
        "plain_op": plain_op,
        "engine_node": (times["converted"] - times["original"]) / CHAIN_ENGINES + plain_op,
        "outside_kernel": {count: times[str(count)] for count in WEIGHT_COUNTS},
    }


def first_call(runtime: str, path: Path, sample: Path) -> Row:
    """TensorFlow is imported already. Nearly all of tftrt, and ONNX Runtime, are not."""
    feed = runtimes.read_sample(path, sample)
    started = time.perf_counter()
    runtimes.LOADERS[runtime](path)(feed)()
    seconds = time.perf_counter() - started
    counts = tftrt_py.stats()
    if runtime != "tensorflow" and (counts["fallback_calls"] or not counts["engine_calls"]):
        raise Failed("the engines did not serve the call")
    return {"seconds": seconds}


def cold_costs(paths: Mapping[str, Path], sample: Path, folder: Path, seconds: float) -> Row:
    """TensorFlow's part of a call, once a model's weights have pushed its code out of the processor's caches."""
    # Not at the top, since `first_call` times these imports.
    from tftrt_py.runtime.engine import Engine
    from tftrt_py.tools.stored import StoredModel

    _, ours = checked_pair(paths["tensorflow"], paths["fp32"], sample)
    stored, feed = StoredModel(paths["fp32"]), runtimes.read_sample(paths["tensorflow"], sample)
    record, *others = stored.records.values()
    if others or any(spec.source not in feed for spec in record.inputs):
        return {}  # Only a whole model can be run without TensorFlow.
    engine, inputs = Engine(record, stored.blobs), [feed[spec.source] for spec in record.inputs]
    empty = timed(runtimes.empty_signature(folder / "empty")({}))

    def empty_after_model() -> float:
        engine.run(inputs)
        return empty()

    empty_after_model()
    outside = with_kernel_time(ours, lambda whole, inside: whole - inside)
    return interleave({"outside_kernel": outside, "empty_after": empty_after_model, "empty": empty}, seconds)[0]


def concurrency(paths: Mapping[str, Path], sample: Path, seconds: float) -> Row:
    """Calls a second, by runtime and number of callers."""
    calls = dict(zip(paths, checked_pair(paths["tensorflow"], paths["fp32"], sample), strict=True))
    with ThreadPoolExecutor(max(CALLERS)) as pool:

        def crowd(call: Call, callers: int) -> Probe:
            whole = timed(lambda: list(pool.map(lambda _: [call() for _ in range(CALLS_EACH)], range(callers))))
            whole()
            return lambda: whole() / (callers * CALLS_EACH)

        times, _ = interleave({f"{name} {n}": crowd(calls[name], n) for name in calls for n in CALLERS}, seconds)
    if tftrt_py.stats()["fallback_calls"]:
        raise Failed("an engine fell back while it was timed")
    return {name: {n: 1 / times[f"{name} {n}"] for n in CALLERS} for name in calls}
