"""Measures the whole model's outputs against the original's, with some layers in the low type."""

from __future__ import annotations

import collections
import gc
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tftrt_py.conversion.check import Checker
from tftrt_py.conversion.compare import is_float
from tftrt_py.conversion.precision.choices import Choices
from tftrt_py.conversion.precision.runner import TrialRunner
from tftrt_py.conversion.trial import CannotRun, run_converted
from tftrt_py.errors import InvalidOption
from tftrt_py.precision import Backend, derive
from tftrt_py.runtime.pack import digest_of
from tftrt_py.tf.model import Model, Rewritten

Layer = tuple[int, str]  # The engine's number, and the ONNX node.


def squared_error(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """The squared L2 norms of the error and of `want`. For other than floats, how many differ of how many."""
    if got.shape != want.shape:
        return np.array([math.inf, 1.0])
    if not is_float(want):
        return np.array([np.count_nonzero(got != want), want.size], np.float64)
    finite, wide = np.isfinite(want), np.complex128 if want.dtype.kind == "c" else np.float64
    a, b = got.astype(wide), want.astype(wide)
    matches = np.array_equal(a[~finite], b[~finite], equal_nan=True) and np.isfinite(a[finite]).all()
    a, b = a[finite], b[finite]
    return np.array([np.sum(np.abs(a - b) ** 2) if matches else math.inf, np.sum(np.abs(b) ** 2)])


def repeated_signatures(checker: Checker) -> set[str]:
    """Those that gave the very outputs of an earlier one, as the two of a Keras export do."""
    answers: dict[str, list[Hashable]] = collections.defaultdict(list)
    for index, sample in enumerate(checker.samples):
        outputs = checker.expected(index).items()
        answers[sample.signature.name] += [(sample.number, name, digest_of(y.tobytes())) for name, y in outputs]
    first = {tuple(found): name for name, found in reversed(answers.items())}
    return set(answers) - set(first.values())


@dataclass
class Measurement:
    errors: dict[str, float] = field(default_factory=dict)  # By output, over all the samples together.
    by_sample: dict[int, float] = field(default_factory=dict)  # The share of each in the squared errors.
    declined: int = 0

    @property
    def worst(self) -> float:
        return max(self.errors.values(), default=0.0)


class Meter:
    def __init__(
        self,
        model: Model,
        rewritten: Rewritten,
        checker: Checker,
        engines: Sequence[Choices],
        outputs: Collection[str],
    ) -> None:
        self._model, self._rewritten, self._checker = model, rewritten, checker
        self._engines, self._outputs = engines, outputs
        self.layers = [(number, name) for number, engine in enumerate(engines) for name in engine.layers()]
        repeats = repeated_signatures(checker)
        self.samples = [i for i, sample in enumerate(checker.samples) if sample.signature.name not in repeats]
        self._runners: dict[int, tuple[Hashable, TrialRunner]] = {}
        self._known: dict[Hashable, Measurement] = {}

    def measure(self, backend: Backend, low: Collection[Layer], samples: Sequence[int] | None = None) -> Measurement:
        """With only these layers in the low type, on these of the checked samples or else on all."""
        chosen = tuple(self.samples if samples is None else samples)
        key = (self._variant(backend) if low else None, frozenset(low), chosen)
        if key not in self._known:
            found = self._run(backend, set(low), chosen)
            gc.collect(0)  # A conversion pauses the collector, and each trial leaves cyclic graphs behind.
            if low and found.declined and found.declined > self.measure(backend, (), chosen).declined:
                found.errors = dict.fromkeys(self._outputs, math.inf)
            self._known[key] = found
        return self._known[key]

    def _variant(self, backend: Backend) -> Hashable:
        return backend, backend == "cpu" and tuple(engine.scales_rows for engine in self._engines)

    def _run(self, backend: Backend, low: set[Layer], chosen: Sequence[int]) -> Measurement:
        checker, samples = self._checker, [self._checker.samples[index] for index in chosen]
        raised: list[list[str]] = [[] for _ in self._engines]
        for number, name in self.layers:
            raised[number] += [] if (number, name) in low else [name]
        runners = [self._runner(number, backend, names) for number, names in enumerate(raised)]
        sums: dict[str, np.ndarray] = {}
        exact: set[str] = set()
        try:
            for place, outputs in enumerate(run_converted(self._model, self._rewritten, runners, samples)):
                for name, want in checker.expected(chosen[place]).items():
                    if (label := checker.label(samples[place], name)) in self._outputs:
                        sums.setdefault(label, np.zeros((len(chosen), 2)))[place] = squared_error(outputs[name], want)
                        exact.update([] if is_float(want) else [label])
        except (InvalidOption, CannotRun):  # The original ran, so a later op rejects what an engine gave.
            return Measurement(dict.fromkeys(self._outputs, math.inf), dict.fromkeys(chosen, math.inf))
        shares = {label: rows[:, 0] / (rows[:, 1].sum() or 1) for label, rows in sums.items()}
        errors = {label: float(part.sum()) ** (1 if label in exact else 0.5) for label, part in shares.items()}
        by_sample = dict(zip(chosen, sum(shares.values(), np.zeros(len(chosen))).tolist(), strict=True))
        return Measurement(errors, by_sample, sum(runner.declined for runner in runners))

    def _runner(self, number: int, backend: Backend, raised: list[str]) -> TrialRunner:
        """Each engine keeps its last one, since most trials change few engines."""
        key, engine = (self._variant(backend), tuple(raised)), self._engines[number]
        if number not in self._runners or self._runners[number][0] != key:
            self._runners.pop(number, None)
            model = engine.model.clone()
            derive(model, engine.recipe(raised), backend)
            # The optimizer could take out a rounding.
            runner = TrialRunner(model, engine.has_flag, optimize=backend == "cpu")
            self._runners[number] = key, runner
        runner = self._runners[number][1]
        runner.declined = 0
        return runner
