"""Checks and times one model in several runtimes. Each public function has a process to itself."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tftrt_py
from benchmarks import runtimes
from benchmarks.process import Failed, Row
from benchmarks.runtimes import Call, Feed, Runtime
from benchmarks.timing import interleave, timed
from tftrt_py.conversion.compare import relative_error

BATCH = 32
TEXT_SHAPES = [(1, 16), (1, 512), (BATCH, 32)]
FP32_TOLERANCE = 2e-3
INT8_TOLERANCE = 0.25  # Only tells a broken answer from a rounded one. The tables give the error itself.


def reshaped(array: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """Cuts or repeats the leading axes."""
    for axis, size in enumerate(sizes[: array.ndim]):
        array = array.take(range(size), axis, mode="wrap")
    return array


def feeds(sample: Feed) -> Iterator[tuple[str, Feed]]:
    """The sample first, and then other shapes. Each is named by its batch and, for text, its length."""
    is_text = all(array.ndim == 2 and array.dtype.kind == "i" for array in sample.values())
    own = next(iter(sample.values())).shape[: 2 if is_text else 1]
    for sizes in dict.fromkeys([own, *(TEXT_SHAPES if is_text else [(1,), (BATCH,)])]):
        yield "x".join(map(str, sizes)), {key: reshaped(array, sizes) for key, array in sample.items()}


def check(call: Call, want: Mapping[str, Any], tolerance: float, engines: bool) -> float:
    """Warms a call up and gives its error. Neither a wrong answer nor a fallback earns a time."""
    before = tftrt_py.stats()
    got = call()
    after = tftrt_py.stats()
    if after["fallback_calls"] > before["fallback_calls"]:
        raise Failed("fell back")
    if engines and after["engine_calls"] == before["engine_calls"]:
        raise Failed("no engine")
    error = max(relative_error(np.asarray(got[key]), np.asarray(want[key])) for key in want)
    if not error <= tolerance:
        raise Failed(f"wrong by {error:.1g}")
    return error


def failure(error: Exception) -> Row:
    return {"failed": str(error) if isinstance(error, Failed) else "fails", "detail": repr(error)[:1000]}


def race(loaded: Mapping[str, Runtime], feed: Feed, seconds: float, engines: bool = True) -> Row:
    calls = {"tensorflow": loaded["tensorflow"](feed)}
    want = calls["tensorflow"]()
    cells: Row = {"tensorflow": {}}
    for name in [name for name in loaded if name not in calls]:
        try:
            call = loaded[name](feed)
            tolerance = INT8_TOLERANCE if name == "int8" else FP32_TOLERANCE
            cells[name] = {"error": check(call, want, tolerance, engines and name in ("fp32", "int8"))}
            if name in ("tf2onnx", "fp32", "int8"):
                call()  # ONNX Runtime lays out its memory anew on the second call with a shape.
            calls[name] = call
        except Exception as error:
            cells[name] = failure(error)
    fallbacks = tftrt_py.stats()["fallback_calls"]
    times, rounds = interleave({name: timed(call) for name, call in calls.items()}, seconds)
    if tftrt_py.stats()["fallback_calls"] > fallbacks:
        raise Failed("an engine fell back while it was timed")
    for name, median in times.items():
        cells[name]["seconds"] = median
    return {"rounds": rounds, **cells}


def measure(paths: Mapping[str, Path], sample: Path, seconds: float) -> Row:
    """`paths` says what each runtime loads."""
    loaded, unloaded = {}, {}
    for name, path in paths.items():
        try:
            loaded[name] = runtimes.LOADERS[name](path)
        except Exception as error:
            if name == "tensorflow":
                raise
            unloaded[name] = failure(error)
    shapes: Row = {}
    for label, feed in feeds(runtimes.read_sample(paths["tensorflow"], sample)):
        try:
            shapes[label] = race(loaded, feed, seconds / 2 if shapes else seconds) | unloaded
        except (tf.errors.InvalidArgumentError, TypeError, ValueError):
            if not shapes:  # Otherwise it is the original that does not take this shape.
                raise
    with tempfile.TemporaryDirectory() as scratch:
        empty, _ = interleave({"seconds": timed(runtimes.empty_signature(Path(scratch))({}))}, seconds / 20)
    return {"shapes": shapes, "empty": empty}


def case_arguments(folder: Path, case: Row) -> tuple[Row, Row]:
    """A corpus case's input, and the options that say what to convert."""
    arrays = np.load(folder / "io.npz")
    feed = {key: arrays[name] for key, name in case["inputs"].items()}
    feed = {key: array.astype(object) if array.dtype.kind == "S" else array for key, array in feed.items()}
    is_saved_model = (folder / case["model"]).is_dir()
    return feed, {"tags": case["tags"]} if is_saved_model else {"inputs": list(feed), "outputs": case["outputs"]}


def measure_case(folder: Path, case: Row, seconds: float) -> Row:
    """Converts a corpus model with default options, and calls it as its original is called."""
    tftrt_py.register()
    source = folder / case["model"]
    feed, ends = case_arguments(folder, case)
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, case["model"])
        report = tftrt_py.convert(source, target, samples=[feed], **ends)
        loaded = {
            "tensorflow": runtimes.corpus_case(source, case),
            "fp32": runtimes.corpus_case(target, case),
        }
        return race(loaded, feed, seconds, bool(report.engines)) | {"engines": len(report.engines)}
