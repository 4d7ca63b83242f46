"""Raises the layers that put an output over the tolerance."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tftrt_py.conversion.precision.choices import Choices
from tftrt_py.conversion.precision.meter import Layer, Meter
from tftrt_py.conversion.precision.search import fewest_to_raise, rank
from tftrt_py.conversion.precision.summary import OutputError, PrecisionReport
from tftrt_py.precision import Backend
from tftrt_py.precision.edit import array_of

# The effort of ranking comes from the model's size and not from a clock, so the result repeats.
_RANKING_SECONDS = 30
_SECONDS_PER_TRIAL, _WEIGHT_BYTES_PER_SECOND, _WORK_PER_SECOND = 0.1, 3e8, 1e11
_SAMPLE_SECONDS_PER_TRIAL = 0.2
_FEWEST_TRIALS = 12


def guard(
    meter: Meter,
    engines: Sequence[Choices],
    backends: Sequence[Backend],
    report: PrecisionReport,
    progress: Callable[[str], None],
) -> None:
    layers, tolerance = meter.layers, report.tolerance
    before = {backend: meter.measure(backend, layers) for backend in backends}
    failing = sorted(backends, key=lambda backend: -before[backend].worst)
    low: Sequence[Layer] = layers
    if (error := before[failing[0]].worst) > tolerance and layers:
        progress(f"Finding the layers behind an error of {error:.2g} in {report.precision}")
        ranked = _ranked(meter, engines, failing[0], tolerance)
        count = fewest_to_raise(
            ranked, lambda rest: all(meter.measure(backend, rest).worst <= tolerance for backend in failing)
        )
        low = ranked[count:]
        for number, name in ranked[:count]:
            engines[number].kept[name] = "it put an output over the tolerance"
    after = {backend: meter.measure(backend, low) for backend in backends}
    report.errors = [
        OutputError(output, backend, before[backend].errors[output], error)
        for backend in backends
        for output, error in after[backend].errors.items()
    ]
    report.within_tolerance = all(found.worst <= tolerance for found in after.values())
    if not report.within_tolerance:
        report.notes.append(f"Even in fp32 the error is over the tolerance of {tolerance:g}.")


def _ranked(meter: Meter, engines: Sequence[Choices], backend: Backend, tolerance: float) -> list[Layer]:
    """Ranks on the few samples that suffer most."""
    everything = meter.measure(backend, meter.layers)
    weights = (array_of(value) for engine in engines for value in engine.model.graph.initializers.values())
    loading = sum(array.nbytes for array in weights if array is not None) / _WEIGHT_BYTES_PER_SECOND
    each = max(1, sum(engine.draft.segment.work for engine in engines)) / _WORK_PER_SECOND
    worst_first = sorted(meter.samples, key=lambda index: -everything.by_sample[index])
    samples = sorted(worst_first[: max(2, int(max(loading, _SAMPLE_SECONDS_PER_TRIAL) / each))])
    trials = int(_RANKING_SECONDS / (_SECONDS_PER_TRIAL + loading + each * len(samples)))

    def squared_error(low: Sequence[Layer]) -> float:
        return meter.measure(backend, low, samples).worst ** 2

    # Those samples are worse than the average, and there must be room for some single layers too.
    allowed = tolerance**2 / 2
    return rank(meter.layers, squared_error, allowed, max(trials, _FEWEST_TRIALS))
