"""Measures the figures of docs/precision.md. Expected values come from stock TensorFlow.

    python benchmarks/accuracy.py classifier RESNET50_SAVED_MODEL [--calibration=METHOD]
    python benchmarks/accuracy.py embeddings MINILM_SAVED_MODEL
    python benchmarks/accuracy.py plans SAVED_MODEL...

`classifier` needs scikit-image for its photographs, and `embeddings` needs tokenizers 0.22. `plans`
reads each model's sample from SAVED_MODEL.npz. TensorRT plans are built and never run.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tensorflow as tf

import tftrt_py
from tftrt_py.api import converting
from tftrt_py.options import PRECISIONS, Options
from tftrt_py.runtime.cpu import CpuEngine
from tftrt_py.runtime.graphs import backend_graph

Feed = dict[str, np.ndarray]
Call = Callable[[Feed], list[np.ndarray]]

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry")
IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
CALIBRATION_SAMPLES, HELD_OUT_SAMPLES = 32, 200


def crops(count: int, seed: int) -> list[Feed]:
    """Squares of half to all of a photograph's shorter side."""
    from skimage import data

    photographs = [getattr(data, name)() for name in PHOTOGRAPHS] + [data.stereo_motorcycle()[0]]
    rng, feeds = np.random.default_rng(seed), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = int(min(photograph.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(size - side + 1) for size in photograph.shape[:2])
        crop = tf.image.resize(photograph[None, top : top + side, left : left + side], (224, 224), antialias=True)
        feeds.append({"images": (crop.numpy() / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION})
    return feeds


def paragraphs(count: int) -> list[Feed]:
    """From Python's own manual, padded to 128 tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(length=128)
    texts = sorted({text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 100})
    encodings = map(tokenizer.encode, np.random.default_rng(0).permutation(texts)[:count].tolist())
    return [
        {
            "token_ids": np.array([encoding.ids], np.int32),
            "segment_ids": np.array([encoding.type_ids], np.int32),
            "padding_mask": np.array([encoding.attention_mask], np.int32),
        }
        for encoding in encodings
    ]


def served(path: Path) -> Call:
    model = tftrt_py.load(path)

    def call(feed: Feed) -> list[np.ndarray]:
        outputs = model.signatures["serving_default"](**{key: tf.constant(x) for key, x in feed.items()})
        return [output.numpy() for output in outputs.values()]

    return call


def converted(source: Path, folder: Path, samples: Sequence[Feed], **options: str) -> dict[str, Call]:
    """The written model on the CPU engine, and its first engine with TensorRT's roundings simulated."""
    with converting(source, Options.of(backend="cpu", **options), samples) as conversion:
        rewritten, report = conversion.convert(), conversion.report
        conversion.model.write(folder, rewritten)
        record = rewritten.records[0]
        simulation = CpuEngine(backend_graph(record, rewritten.blobs, "simulation"), optimize=False)
    if report.precision:
        print(*report.precision.lines(), f"  Choosing took {report.seconds['precision']:.0f} s.", sep="\n")
    return {
        "CPU engine": served(folder),
        "simulation": lambda feed: simulation.run([feed[spec.source] for spec in record.inputs]),
    }


def classifier(source: Path, scratch: Path, calibration: str) -> None:
    samples, held_out = crops(CALIBRATION_SAMPLES, seed=0), crops(HELD_OUT_SAMPLES, seed=1)
    original = served(source)
    want = np.concatenate([original(feed)[0] for feed in held_out])
    int8 = converted(source, scratch / "int8", samples, precision="int8", calibration=calibration)
    for backend, call in int8.items():
        got = np.concatenate([call(feed)[0] for feed in held_out])
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        places = (want > want[np.arange(len(got)), got.argmax(1), None]).sum(1)
        print(
            f"int8, {backend}: median logit error {np.median(errors):.1%}, "
            f"label in the top five {np.mean(places < 5):.1%}, same label {np.mean(places == 0):.1%}"
        )
    calls = [converted(source, scratch / "fp32", samples[:1])["CPU engine"], int8["CPU engine"]]
    times: list[list[float]] = [[], []]
    for feed in held_out[:60]:
        for call, seconds in zip(calls, times, strict=True):
            started = time.perf_counter()
            call(feed)
            seconds.append(time.perf_counter() - started)
    slow, fast = (statistics.median(seconds) * 1e3 for seconds in times)
    print(f"CPU engine: fp32 {slow:.1f} ms, int8 {fast:.1f} ms, {slow / fast:.1f}x")
    print(f"Calls that fell back: {tftrt_py.stats()['fallback_calls']}")


def embeddings(source: Path, scratch: Path, calibration: str) -> None:
    feeds = paragraphs(CALIBRATION_SAMPLES + HELD_OUT_SAMPLES)
    samples, held_out = feeds[:CALIBRATION_SAMPLES], feeds[CALIBRATION_SAMPLES:]

    def embed(call: Call) -> np.ndarray:
        """The mean of the tokens' vectors, at unit length."""
        tokens = [next(y for y in call(feed) if y.ndim == 3)[feed["padding_mask"] > 0] for feed in held_out]
        means = np.stack([vectors.mean(0) for vectors in tokens])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    want = embed(served(source))
    for precision in PRECISIONS[1:]:
        calls = converted(source, scratch / precision, samples, precision=precision, calibration=calibration)
        for backend, call in calls.items():
            if precision == "int8" or backend == "simulation":
                print(f"{precision}, {backend}: least cosine {(embed(call) * want).sum(1).min():.5f}")
    print(f"Calls that fell back: {tftrt_py.stats()['fallback_calls']}")


def plans(source: Path, scratch: Path, calibration: str) -> None:
    cells = []
    for precision in PRECISIONS:
        options = Options.of(precision=precision, backend="tensorrt", calibration=calibration)
        with converting(source, options, source.with_suffix(".npz")) as conversion:
            conversion.convert()
        report = conversion.report
        cell = f"{max(engine.tensorrt_plan_bytes for engine in report.engines) / 1e6:.1f} MB"
        if reduced := report.precision:
            error = max(entry.after for entry in reduced.errors)
            counts = Counter(layer.only_on for layer in reduced.raised)
            cell += f", {counts[None] + counts['tensorrt']} of {reduced.layers + counts[None]} raised, {error:.2g}"
            cell += f", {report.seconds['precision']:.0f} s"
        cells.append(cell)
    print(f"| {source.name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    measures = {measure.__name__: measure for measure in (classifier, embeddings, plans)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--calibration", default=Options.calibration)
    arguments = parser.parse_args()
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            measures[arguments.measure](model, Path(scratch), arguments.calibration)


if __name__ == "__main__":
    main()
