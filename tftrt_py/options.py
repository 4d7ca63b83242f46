"""The settings of a conversion, checked and put in one spelling."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tftrt_py.errors import InvalidOption

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
BACKENDS = ("auto", "tensorrt", "cpu")
SEGMENTERS = ("contraction", "forward", "pairwise")
CALIBRATIONS = ("mse", "minmax", "percentile", "entropy")
PROFILE_STRATEGIES = ("generous", "range", "optimal", "range+optimal")
DEFAULT_MINIMUM_SEGMENT_SIZE = 3

Dims = tuple[int, ...]
ShapeRange = tuple[Dims, Dims, Dims]


@dataclass(frozen=True)
class Options:
    """docs/reference.md describes each. Make one with `Options.of`, which takes looser values."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    signatures: tuple[str, ...] = ()
    keep_variables: tuple[str, ...] = ()
    op_library: tuple[str, ...] = ()

    minimum_segment_size: int | None = None
    exclude_nodes: tuple[str, ...] = ()
    exclude_ops: tuple[str, ...] = ()
    segmenter: str = "contraction"
    merge_segments: bool = True
    max_engines: int | None = None
    min_speedup: float | None = None
    require_full_conversion: bool = False

    precision: str = "fp32"
    keep_fp32: tuple[str, ...] = ()
    tolerance: float | None = None
    calibration: str = "mse"

    backend: str = "auto"
    shapes: Mapping[str, ShapeRange] = field(default_factory=dict)
    max_batch_size: int | None = None
    profile_strategy: str = "generous"
    compute_capability: tuple[str, ...] = ()
    tf32: bool | None = None
    workspace_bytes: int | None = None
    build_at_runtime: bool = True
    max_runtime_builds: int = 8

    @classmethod
    def of(cls, **settings: Any) -> Options:
        """None stands for the default. A list of names may be one string with commas."""
        defaults = dataclasses.asdict(cls())
        values: dict[str, Any] = {}
        for name, value in settings.items():
            if name not in defaults:
                raise InvalidOption(f"There is no option {name!r}.{suggest(name, defaults)}")
            if value is None:
                continue
            if name in _CHOICES:
                value = _choice(name, value)
            elif name in _LOWEST:
                value = _number(name, value)
            elif name == "shapes":
                value = _shapes(value)
            elif isinstance(defaults[name], tuple):
                value = name_list(value)
            elif value not in (True, False):
                raise InvalidOption(f"{name} must be true or false, not {value!r}.")
            values[name] = value
        return cls(**values)


_CHOICES = {
    "precision": PRECISIONS,
    "backend": BACKENDS,
    "segmenter": SEGMENTERS,
    "calibration": CALIBRATIONS,
    "profile_strategy": PROFILE_STRATEGIES,
}
_SYNONYMS = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "min-max": "minmax"}
# A float as the lowest value lets the option be a float.
_LOWEST: dict[str, float] = {
    "minimum_segment_size": 1,
    "max_engines": 0,
    "max_batch_size": 1,
    "workspace_bytes": 1,
    "max_runtime_builds": 0,
    "tolerance": 0.0,
    "min_speedup": 0.0,
}


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, with a leading space, or nothing."""
    names = list(dict.fromkeys(known))
    near = [other for other in names if other.endswith(f"/{name}") or other.lower() == name.lower()]
    near = near[:3] or difflib.get_close_matches(name, names[:20_000])
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def name_list(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.split(",")
    elif isinstance(value, os.PathLike | numbers.Number):
        value = [value]
    elif isinstance(value, set | frozenset):
        value = sorted(value)
    return tuple(dict.fromkeys(name for item in value if (name := str(item).strip())))


def _choice(name: str, value: Any) -> str:
    word = str(value).strip().lower()
    word = _SYNONYMS.get(word, word)
    if word not in _CHOICES[name]:
        raise InvalidOption(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}.")
    return word


def _number(name: str, value: Any) -> float:
    lowest = _LOWEST[name]
    whole = isinstance(lowest, int)
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not float(value) >= lowest:
        kind = "a whole number" if whole else "a number"
        raise InvalidOption(f"{name} must be {kind} of at least {lowest:g}, not {value!r}.")
    return int(value) if whole else float(value)  # type: ignore[call-overload]


def _shapes(value: Any) -> dict[str, ShapeRange]:
    if not isinstance(value, Mapping):
        raise InvalidOption("shapes must map each input's name to (min, opt, max).")
    return {str(name).strip(): _shape_range(name, bounds) for name, bounds in value.items()}


def _shape_range(name: str, bounds: Sequence[Sequence[int]]) -> ShapeRange:
    try:
        low, best, high = (tuple(int(size) for size in shape) for shape in bounds)
        ordered = all(0 <= a <= b <= c for a, b, c in zip(low, best, high, strict=True))
    except (TypeError, ValueError):
        ordered = False
    if not ordered:
        raise InvalidOption(
            f"The shapes of {name!r} must be three of one rank, with min <= opt <= max in each dimension, "
            f"not {bounds!r}."
        )
    return low, best, high
