"""Compares each output of a converted model with the original's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tftrt_py.api import PathLike, silent
from tftrt_py.conversion.compare import agrees, relative_error
from tftrt_py.conversion.report import plural, printable
from tftrt_py.conversion.samples import Spool
from tftrt_py.conversion.steps import Progress
from tftrt_py.options import Options
from tftrt_py.tools.activity import EngineActivity, describe_activity, why_not_engine_results
from tftrt_py.tools.pair import Caller, Pair, side_by_side
from tftrt_py.tools.text import Findings, table

_TOLERANCES = {"tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1, "int8": 2.5e-1}


@dataclass
class OutputCheck:
    signature: str
    output: str
    error: float = 0.0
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
            return f"The output {check.output!r} differs from the original's by {check.error:.2g}."
        if all(check.status == "random" for check in self.outputs):
            return "Every output of the original is random, so none could be compared."
        return why_not_engine_results(self.engines)

    def __str__(self) -> str:
        inputs = "seeded random inputs" if self.random_inputs else "the samples"
        allowed = "rounding" if self.tolerance is None else f"{self.tolerance:g}"
        several = len({check.signature for check in self.outputs}) > 1
        rows = [
            (
                f"{check.signature}/{check.output}" if several else check.output,
                f"{check.error:.1e}",
                check.status,
            )
            for check in self.outputs
        ]
        return "\n".join(
            [
                printable(f"{plural(self.calls, 'call')} on {inputs}, loaded by {self.loader}."),
                *table([("output", "relative error", f"within {allowed}"), *rows]),
                *(f"  {describe_activity(engine)}" for engine in self.engines),
                "Not verified." if self.failure else "Verified: the engines ran, and the outputs match.",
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
    for check, got, want in results_of(pair.converted):
        check.error = max(check.error, relative_error(got, want))
        if not agrees(got, want):
            check.status = "differs"
    engines = pair.activity.since_restart()
    if tolerance is None:
        tolerance = _default_tolerance(pair, engines)
    if tolerance is not None:
        for check in checks.values():
            check.status = "ok" if check.error <= tolerance else "differs"
    if any(check.status == "differs" for check in checks.values()):
        # A new copy repeats the answers of a stateful model, but not those of a random one.
        for check, again, want in results_of(pair.load_original()):
            if check.status == "differs" and not agrees(again, want):
                check.status = "random"
    return Verification(
        pair.loader, len(pair.samples), pair.is_random, tolerance, list(checks.values()), engines
    )


def _default_tolerance(pair: Pair, engines: list[EngineActivity]) -> float | None:
    """By the arithmetic that really ran: the CPU engine runs fp16 and bf16 models in fp32."""
    used = set()
    for record, engine in zip(pair.records.values(), engines, strict=True):
        if engine.backend == "tensorrt" and record.build.tf32:
            used.add("tf32")
        if engine.backend == "tensorrt" or (engine.calls and record.precision.precision == "int8"):
            used.add(record.precision.precision)
    return max((_TOLERANCES[name] for name in used & _TOLERANCES.keys()), default=None)
