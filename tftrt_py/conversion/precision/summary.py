"""The part of a report that is about reduced precision."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

_LISTED_LAYERS = 12
_BACKENDS = {
    "cpu": "on the CPU engine",
    "simulation": "in a CPU simulation of TensorRT's roundings",
}
_RAISED_ON = {"cpu": "on the CPU engine", "tensorrt": "in TensorRT"}


@dataclass
class RaisedLayer:
    engine: str
    node: str
    reason: str
    only_on: str | None = None  # "cpu" or "tensorrt", if it is in the low type on the other.

    def __str__(self) -> str:
        where = f", only {_RAISED_ON[self.only_on]}" if self.only_on else ""
        return f"{self.node}  ({self.reason}{where})"


@dataclass
class OutputError:
    """The L2 norm of the error over that of the original's output, on the samples."""

    output: str
    backend: str  # "cpu" or "simulation".
    before: float  # The guard raised any layer.
    after: float


@dataclass
class PrecisionReport:
    precision: str
    tolerance: float
    calibration: str | None = None
    layers: int = 0  # Those that run in this precision, on at least one backend.
    raised: list[RaisedLayer] = field(default_factory=list)
    errors: list[OutputError] = field(default_factory=list)
    within_tolerance: bool | None = None  # None: not measured.
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        how = f", with {self.calibration} calibration" if self.calibration else ""
        counts = collections.Counter(layer.only_on for layer in self.raised)
        more = "".join(f", and {counts[name]} more {where}" for name, where in _RAISED_ON.items() if counts[name])
        lines = [f"Layers in {self.precision}: {self.layers}{how}. Raised to fp32: {counts[None]}{more}."]
        lines += [f"    {layer}" for layer in self.raised[:_LISTED_LAYERS]]
        if others := len(self.raised[_LISTED_LAYERS:]):
            lines.append(f"    and {others} more, which the JSON report lists")
        for backend, where in _BACKENDS.items():
            if errors := [error for error in self.errors if error.backend == backend]:
                before, worst = (
                    max(error.before for error in errors),
                    max(errors, key=lambda error: error.after),
                )
                change = "" if before == worst.after else f", {before:.2g} before the guard"
                lines.append(
                    f"  {self.precision} error {where}: {worst.after:.2g} ({worst.output}){change}; "
                    f"the tolerance is {self.tolerance:g}."
                )
        return lines + self.notes
