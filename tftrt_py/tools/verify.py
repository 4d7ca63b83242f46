"""Compares each output of a converted model with the original's."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tftrt_py.api import PathLike, silent
from tftrt_py.conversion.compare import agrees, is_float, relative_error
from tftrt_py.conversion.precision.meter import squared_error
from tftrt_py.conversion.report import plural, printable
from tftrt_py.conversion.samples import Spool
from tftrt_py.conversion.steps import Progress
from tftrt_py.options import Options
from tftrt_py.precision import DEFAULT_TOLERANCES
from tftrt_py.tools.activity import EngineActivity, describe_activity, why_not_engine_results
from tftrt_py.tools.pair import Caller, Pair, side_by_side
from tftrt_py.tools.text import Findings, table

# Over what the conversion accepted, which it fitted to its own samples.
_SLACK = 2


@dataclass(eq=False)
class OutputCheck:
    signature: str
    output: str
    error: float = 0.0  # The largest difference over the largest magnitude, in the worst call.
    l2_error: float = 0.0  # Over all the calls together. A tolerance is on this, as in a conversion.
    status: str = "ok"  # Or "differs", or "random": the original does not agree with itself.


@dataclass
class Verification(Findings):
    loader: str
    calls: int
    random_inputs: bool
    tolerance: float | None  # None: the rounding of each output's own type.
    outputs: list[OutputCheck]
    engines: list[EngineActivity]

    @property
    def failure(self) -> str | None:
        if differing := [check for check in self.outputs if check.status == "differs"]:
            check = max(differing, key=lambda check: check.error)
            reduced = self.random_inputs and self.tolerance is not None
            advice = " Random inputs are hard on a reduced precision, so pass --samples." if reduced else ""
            return f"The output {check.output!r} differs from the original's by up to {check.error:.2g}.{advice}"
        if all(check.status == "random" for check in self.outputs):
            return "Every output of the original is random, so none could be compared."
        return why_not_engine_results(self.engines)

    def __str__(self) -> str:
        inputs = "seeded random inputs" if self.random_inputs else "the samples"
        allowed = "rounding" if self.tolerance is None else f"{self.tolerance:g}"
        ran = f"{sum(engine.calls > 0 for engine in self.engines)} of {plural(len(self.engines), 'engine')}"
        several = len({check.signature for check in self.outputs}) > 1
        rows = [
            (
                f"{check.signature}/{check.output}" if several else check.output,
                f"{check.error:.1e}",
                f"{check.l2_error:.1e}",
                check.status,
            )
            for check in self.outputs
        ]
        return "\n".join(
            [
                printable(f"{plural(self.calls, 'call')} on {inputs}, loaded by {self.loader}."),
                *table([("output", "largest error", "L2 error", f"within {allowed}"), *rows]),
                *(f"  {describe_activity(engine)}" for engine in self.engines),
                "Not verified." if self.failure else f"Verified: {ran} ran, and the outputs match.",
            ]
        )


def verify(
    original: PathLike,
    converted: PathLike,
    samples: Any = None,
    *,
    batch_size: int | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Verification:
    """Runs both models on the samples, or on seeded random inputs. See docs/tools.md."""
    settings = Options.of(**options)
    with side_by_side(original, converted, samples, batch_size, progress, settings) as pair:
        return compare_outputs(pair, settings.tolerance, progress)


def compare_outputs(pair: Pair, tolerance: float | None, progress: Progress) -> Verification:
    progress(f"Comparing the outputs of {plural(len(pair.samples), 'call')}")
    expected = Spool()
    for sample in pair.samples:
        outputs = pair.original(sample.signature, sample.feed)
        expected.append(outputs[name] for name in sorted(outputs))
    checks: dict[tuple[str, str], OutputCheck] = {}

    def results_of(model: Caller) -> Iterator[tuple[OutputCheck, np.ndarray, np.ndarray]]:
        for sample, wanted in zip(pair.samples, expected, strict=True):
            outputs = model(sample.signature, sample.feed)
            pair.activity.note_backends()
            for name, want in zip(sorted(outputs), wanted, strict=True):
                key = sample.signature.name, name
                yield checks.setdefault(key, OutputCheck(*key)), outputs[name], want

    pair.activity.restart()
    sums: dict[OutputCheck, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for check, got, want in results_of(pair.converted):
        check.error = max(check.error, relative_error(got, want))
        sums[check] += squared_error(got, want)
        check.l2_error = float(sums[check][0] / (sums[check][1] or 1)) ** (0.5 if is_float(want) else 1)
        if not agrees(got, want):
            check.status = "differs"
    engines = pair.activity.since_restart()
    if tolerance is None:
        tolerance = _default_tolerance(pair, engines)
    if tolerance is not None:
        for check in checks.values():
            check.status = "ok" if check.l2_error <= tolerance else "differs"
    if any(check.status == "differs" for check in checks.values()):
        # A new copy repeats the answers of a stateful model, but not those of a random one.
        for check, again, want in results_of(pair.load_original()):
            if check.status == "differs" and not agrees(again, want):
                check.status = "random"
    return Verification(pair.loader, len(pair.samples), pair.is_random, tolerance, list(checks.values()), engines)


def _default_tolerance(pair: Pair, engines: list[EngineActivity]) -> float | None:
    """By the arithmetic that really ran: the CPU engine runs fp16 and bf16 models in fp32."""
    accepted = []
    for record, engine in zip(pair.records.values(), engines, strict=True):
        recipe, on_gpu = record.precision, engine.backend == "tensorrt"
        if on_gpu and record.build.tf32:
            accepted.append(DEFAULT_TOLERANCES["fp16"])  # TF32 has the same mantissa.
        if recipe.precision in DEFAULT_TOLERANCES and (on_gpu or (engine.calls and recipe.precision == "int8")):
            accepted.append(recipe.tolerance or DEFAULT_TOLERANCES[recipe.precision])
    return _SLACK * max(accepted) if accepted else None
