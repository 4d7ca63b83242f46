"""What a conversion did, as data and as text."""

from __future__ import annotations

import collections
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from tftrt_py.conversion.precision.summary import PrecisionReport

_LISTED_REASONS = 12
_LISTED_ENGINES = 12


@dataclass
class EngineReport:
    name: str
    nodes: list[str]
    work: int
    peak_activation_bytes: int
    precision: str = "fp32"
    tensorrt_plan_bytes: int = 0
    # What the plan serves: the builder, its cards, and for each profile each input's min, opt and max shape.
    tensorrt: str | None = None
    compute_capabilities: list[str] = field(default_factory=list)
    profiles: list[dict[str, list[list[int]]]] = field(default_factory=list)
    build_error: str | None = None
    error: float | None = None  # On the CPU engine in fp32, against its native segment.
    speedup: float | None = None


@dataclass
class RefusedNode:
    node: str
    op: str
    reason: str
    work: int


@dataclass
class Report:
    engines: list[EngineReport] = field(default_factory=list)
    refused: list[RefusedNode] = field(default_factory=list)
    # Against the original, on the samples. None for an output that is random.
    output_errors: dict[str, float | None] = field(default_factory=dict)
    precision: PrecisionReport | None = None  # None in fp32.
    backend: str | None = None  # What runs the engines on this machine.
    backend_reason: str | None = None
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def nodes_converted(self) -> int:
        return sum(len(engine.nodes) for engine in self.engines)

    @property
    def nodes_total(self) -> int:
        return self.nodes_converted + len(self.refused)

    @property
    def work_share(self) -> float:
        converted = sum(engine.work for engine in self.engines)
        return converted / max(1, converted + sum(node.work for node in self.refused))

    def to_dict(self) -> dict[str, Any]:
        totals = {
            "nodes_total": self.nodes_total,
            "nodes_converted": self.nodes_converted,
            "work_share": self.work_share,
        }
        return totals | finite(dataclasses.asdict(self))

    def __str__(self) -> str:
        lines = [self.headline()]
        for engine in self.engines[:_LISTED_ENGINES]:
            lines += _engine_lines(engine, built=self.backend is not None)
        if len(self.engines) > _LISTED_ENGINES:
            lines.append(f"  and {len(self.engines) - _LISTED_ENGINES} more engines")
        lines += self.refusal_lines()
        measured = {name: error for name, error in self.output_errors.items() if error is not None}
        if self.precision:
            lines += map(printable, self.precision.lines())
        elif measured:
            name = max(measured, key=measured.__getitem__)
            lines.append(f"Largest relative error on the samples: {measured[name]:.2g} ({printable(name)}).")
        if self.engines and self.backend:
            lines.append(f"On this machine the engines run on {BACKEND_NAMES[self.backend]}: {self.backend_reason}.")
        return "\n".join([*lines, *self.notes])

    def headline(self) -> str:
        if not self.engines:
            return f"No engine: all {self.nodes_total} nodes stay in TensorFlow."
        return (
            f"{plural(len(self.engines), 'engine')}, with {self.nodes_converted} of {self.nodes_total} nodes "
            f"({percent(self.nodes_converted / self.nodes_total)}) "
            f"and {percent(self.work_share)} of the estimated work."
        )

    def refusal_lines(self) -> list[str]:
        kinds: dict[tuple[str, str], list[RefusedNode]] = collections.defaultdict(list)
        for node in self.refused:
            kinds[node.op, node.reason].append(node)
        ranked = sorted(kinds.values(), key=lambda nodes: (-sum(node.work for node in nodes), -len(nodes)))
        lines = ["These nodes stay in TensorFlow:"] if ranked else []
        width = max((len(nodes[0].op) for nodes in ranked[:_LISTED_REASONS]), default=0)
        for first, *rest in ranked[:_LISTED_REASONS]:
            where = f"{'first: ' if rest else ''}{first.node}"
            lines.append(printable(f"{len(rest) + 1:5} x {first.op:{width}}  {first.reason}  ({where})"))
        if others := sum(map(len, ranked[_LISTED_REASONS:])):
            lines.append(f"      and {others} more, which the JSON report lists")
        return lines


BACKEND_NAMES = {
    "tensorrt": "TensorRT",
    "cpu": "the CPU engine (ONNX Runtime)",
    "native": "TensorFlow's own ops",
}


def finite(data: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(finite, data))
    return 1e308 if isinstance(data, float) and not math.isfinite(data) else data


def printable(text: str) -> str:
    """A name from a model must not move a terminal's cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounds up to 100%."""
    return f"{math.floor(share * 100 + 1e-9)}%"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


def format_range(bounds: list[list[int]]) -> str:
    sizes = (str(low) if low == high else f"{low}..{high}" for low, _, high in zip(*bounds, strict=True))
    return f"[{', '.join(sizes)}]"


def _engine_lines(engine: EngineReport, built: bool) -> list[str]:
    facts = [
        plural(len(engine.nodes), "node"),
        engine.precision,
        f"{megabytes(engine.peak_activation_bytes)} of activations",
    ]
    if engine.speedup is not None:
        facts.append(f"{engine.speedup:.1f}x its TensorFlow ops")
    lines = [f"  {engine.name}: {', '.join(facts)}"]
    if engine.tensorrt_plan_bytes:
        cards = ", ".join(engine.compute_capabilities)
        lines.append(
            f"    {megabytes(engine.tensorrt_plan_bytes)} plan by {engine.tensorrt}, for compute capability {cards}"
        )
        for profile in filter(None, engine.profiles):
            shown = [f"{name} {format_range(bounds)}" for name, bounds in profile.items()]
            lines.append(printable(f"    shapes: {', '.join(shown[:4])}{', ...' if shown[4:] else ''}"))
    elif built:
        lines.append(printable(f"    no TensorRT plan{f': {engine.build_error}' if engine.build_error else ''}"))
    return lines
