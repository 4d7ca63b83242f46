"""The whole path on a ResNet-50 that needs no download."""

from __future__ import annotations

import contextlib
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tftrt_py.api import PathLike, convert, silent
from tftrt_py.conversion.report import BACKEND_NAMES, Report
from tftrt_py.conversion.steps import Progress
from tftrt_py.options import Options
from tftrt_py.tf.files import absolute
from tftrt_py.tf.output import staged
from tftrt_py.tools.bench import Benchmark, time_pair
from tftrt_py.tools.pair import side_by_side
from tftrt_py.tools.verify import Verification, compare_outputs

_TIMED_SECONDS = 3.0
_SAMPLES = 4


@dataclass
class Demo:
    conversion: Report
    verification: Verification
    benchmark: Benchmark

    @property
    def failure(self) -> str | None:
        return self.verification.failure or self.benchmark.failure

    def to_dict(self) -> dict[str, Any]:
        return {name: part.to_dict() for name, part in vars(self).items()} | {"failure": self.failure}

    def __str__(self) -> str:
        parts = [str(self.conversion), str(self.verification), str(self.benchmark)]
        if not self.failure:
            [measurement] = self.benchmark.measurements
            backends = sorted({BACKEND_NAMES[engine.backend] for engine in measurement.engines if engine.backend})
            error = max(check.l2_error for check in self.verification.outputs)
            parts.append(
                f"On {' and '.join(backends)}, it ran at {measurement.speedup:.1f}x the speed of "
                f"stock TensorFlow, with a relative error of {error:.1e}."
            )
        return "\n\n".join(parts)


def _resnet50() -> keras.Model:
    return keras.applications.ResNet50(weights=None, classifier_activation=None)


def _images(rng: np.random.Generator, model: keras.Model, count: int) -> np.ndarray:
    return rng.random((count, *model.input_shape[1:]), np.float32) * 255


def _export(model: keras.Model, images: np.ndarray, folder: Path) -> None:
    """Left as they start, the activations fade with depth, and any conversion would look exact."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)  # Each batch norm takes the statistics of these images.
    archive = keras.export.ExportArchive()
    archive.track(model)
    spec = tf.TensorSpec(model.input_shape, tf.float32, "images")
    archive.add_endpoint("serve", lambda images: model(images, training=False), [spec])
    with contextlib.redirect_stdout(io.StringIO()):
        archive.write_out(str(folder))


def demo(
    output: PathLike | None = None, *, overwrite: bool = False, progress: Progress = silent, **options: Any
) -> Demo:
    """Exports, converts, verifies and times a ResNet-50. `output` is a folder in which to keep the files."""
    with contextlib.ExitStack() as stack:
        if output is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tftrt-demo-")))
        else:
            folder = stack.enter_context(staged(absolute(output), overwrite=overwrite))
            folder.mkdir()
        original, converted = folder / "original", folder / "converted"
        progress("Exporting a ResNet-50 with seeded random weights")
        keras.utils.set_random_seed(0)
        model, rng = _resnet50(), np.random.default_rng(0)
        images = _images(rng, model, _SAMPLES)
        _export(model, images, original)
        np.savez(folder / "sample.npz", images=images[:1])
        report = convert(original, converted, samples=list(images[:, None]), progress=progress, **options)
        unseen = [_images(rng, model, 1)]
        serving = Options.of(signatures="serving_default")
        pair = stack.enter_context(side_by_side(original, converted, unseen, None, progress, serving))
        benchmark = time_pair(pair, _TIMED_SECONDS, progress)
        return Demo(report, compare_outputs(pair, None, progress), benchmark)
