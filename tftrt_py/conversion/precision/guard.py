"""Raises the layers that put an output over the tolerance."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tftrt_py.conversion.precision.choices import Choices
from tftrt_py.conversion.precision.meter import Layer, Meter
from tftrt_py.conversion.precision.payoff import products
from tftrt_py.conversion.precision.search import fewest_to_raise, rank
from tftrt_py.conversion.precision.summary import OutputError, PrecisionReport
from tftrt_py.precision import Backend
from tftrt_py.precision.edit import array_of

# The effort of ranking comes from the model's size and not from a clock, so the result repeats.
_RANKING_SECONDS = 30
_SECONDS_PER_TRIAL, _WEIGHT_BYTES_PER_SECOND, _WORK_PER_SECOND = 0.1, 3e8, 1e11
_SAMPLE_SECONDS_PER_TRIAL = 0.2
_FEWEST_TRIALS = 12
_WORTHWHILE_ERROR = 0.8  # Of what there was.

_OVER_THE_TOLERANCE = "it put an output over the tolerance"
_SLOWER = "changing to int8 and back would cost more than it saves"


def guard(
    meter: Meter,
    engines: Sequence[Choices],
    backends: Sequence[Backend],
    report: PrecisionReport,
    progress: Callable[[str], None],
) -> None:
    layers, tolerance = meter.layers, report.tolerance
    if "cpu" in backends:
        _choose_scales(meter, engines, tolerance)
    before = {backend: meter.measure(backend, layers) for backend in backends}
    raised: dict[Backend, dict[Layer, str]] = {backend: {} for backend in backends}
    for backend in backends:
        if (error := before[backend].worst) > tolerance and layers:
            progress(f"Finding the layers behind an error of {error:.2g} in {report.precision}")
            raised[backend] = dict.fromkeys(_culprits(meter, engines, backend, tolerance), _OVER_THE_TOLERANCE)
    if "cpu" in backends:
        raised["cpu"] |= dict.fromkeys(_slower(meter, engines, raised["cpu"], tolerance), _SLOWER)
    after = {backend: meter.measure(backend, _without(layers, raised[backend])) for backend in backends}
    for backend, reasons in raised.items():
        for (number, name), reason in reasons.items():
            is_common = all((number, name) in others for others in raised.values())
            (engines[number].kept if is_common else engines[number].kept_on[backend])[name] = reason
    report.errors = [
        OutputError(output, backend, before[backend].errors[output], error)
        for backend in backends
        for output, error in after[backend].errors.items()
    ]
    report.within_tolerance = all(found.worst <= tolerance for found in after.values())
    if not report.within_tolerance:
        report.notes.append(f"Even in fp32 the error is over the tolerance of {tolerance:g}.")


def _without(layers: Sequence[Layer], raised: Collection[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer not in raised]


def _choose_scales(meter: Meter, engines: Sequence[Choices], tolerance: float) -> None:
    """Scaling each row takes a little longer than a calibrated range, so it is used where that falls short."""
    for engine in engines:
        engine.scales_rows = engine.multiplies_sequences()
    others = [e for e in engines if not e.scales_rows and any(n.op_type == "MatMul" for n in e.candidates())]
    if others and (error := meter.measure("cpu", meter.layers).worst) > tolerance:
        for engine in others:
            engine.scales_rows = True
        if meter.measure("cpu", meter.layers).worst > _WORTHWHILE_ERROR * error:
            for engine in others:
                engine.scales_rows = False


def _culprits(meter: Meter, engines: Sequence[Choices], backend: Backend, tolerance: float) -> list[Layer]:
    ranked = _ranked(meter, engines, backend, tolerance)
    return ranked[: fewest_to_raise(ranked, lambda rest: meter.measure(backend, rest).worst <= tolerance)]


def _slower(meter: Meter, engines: Sequence[Choices], raised: Collection[Layer], tolerance: float) -> list[Layer]:
    slower = [
        (number, name)
        for number, engine in enumerate(engines)
        for name in engine.slower_on_cpu([name for owner, name in raised if owner == number])
    ]
    # Fewer roundings nearly always give less error, but not surely.
    holds = meter.measure("cpu", _without(meter.layers, {*raised, *slower})).worst <= tolerance
    return slower if holds else []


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
    # Matrix products change type one by one, so raising one costs only its own time.
    by_work = backend == "cpu" and all(engine.scales_rows for engine in engines)
    works = {
        (number, str(layer.name)): products(layer)
        for number, engine in enumerate(engines if by_work else ())
        for layer in engine.candidates()
    }
    return rank(meter.layers, squared_error, allowed, max(trials, _FEWEST_TRIALS), lambda layer: works.get(layer) or 1)
