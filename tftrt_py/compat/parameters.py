"""TF-TRT's parameters and environment variables, as our options."""

from __future__ import annotations

import csv
import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tftrt_py.conversion.report import Report, printable
from tftrt_py.errors import InvalidOption
from tftrt_py.options import suggest

_log = logging.getLogger("tftrt")

# TF-TRT's default means "no limit". Ours is a bound that leaves TensorFlow room on the card.
DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES = 2**63 - 513

PROFILE_STRATEGY_RANGE = "Range"
PROFILE_STRATEGY_OPTIMAL = "Optimal"
PROFILE_STRATEGY_RANGE_OPTIMAL = "Range+Optimal"
PROFILE_STRATEGY_IMPLICIT_BATCH_MODE_COMPATIBLE = "ImplicitBatchModeCompatible"


def supported_profile_strategies() -> list[str]:
    return [
        PROFILE_STRATEGY_RANGE,
        PROFILE_STRATEGY_OPTIMAL,
        PROFILE_STRATEGY_RANGE_OPTIMAL,
        PROFILE_STRATEGY_IMPLICIT_BATCH_MODE_COMPATIBLE,
    ]


class TrtPrecisionMode:
    FP32 = "FP32"
    FP16 = "FP16"
    INT8 = "INT8"
    BF16 = "BF16"

    @staticmethod
    def supported_precision_modes() -> list[str]:
        modes = [TrtPrecisionMode.FP32, TrtPrecisionMode.FP16, TrtPrecisionMode.INT8, TrtPrecisionMode.BF16]
        return modes + [mode.lower() for mode in modes]


class TrtConversionParams(NamedTuple):
    max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES
    precision_mode: str = TrtPrecisionMode.FP32
    minimum_segment_size: int = 3
    maximum_cached_engines: int = 1
    use_calibration: bool = True
    allow_build_at_runtime: bool = True


DEFAULT_TRT_CONVERSION_PARAMS = TrtConversionParams()

_NO_EFFECT = {
    "use_dynamic_shape": "every engine takes dynamic shapes",
    "use_implicit_batch": "every engine takes dynamic shapes",
    "is_dynamic_op": "plans are built during conversion, and again at run time for shapes that they do not cover",
    "use_explicit_precision": "int8 always uses the ranges of fake-quant ops where a model has them",
    "trt_logger": "TensorRT's messages go to the report and to Python's 'tftrt' logger",
}


def no_effect(name: str, why: str) -> None:
    _log.info("%s has no effect: %s.", name, why)


def to_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `convert` for TF-TRT's parameters and environment variables."""
    options: dict[str, Any] = {"exclude_ops": os.environ.get("TF_TRT_OP_DENYLIST")}
    if limit := os.environ.get("TF_TRT_MAX_ALLOWED_ENGINES", "").strip():
        if not limit.lstrip("-").isdecimal():
            raise InvalidOption(f"TF_TRT_MAX_ALLOWED_ENGINES must be a whole number, not {limit!r}.")
        options["max_engines"] = int(limit) if int(limit) > 0 else None
    for name, value in parameters.items():
        if value is None or name == "use_calibration":
            continue
        if name in _NO_EFFECT:
            no_effect(name, _NO_EFFECT[name])
        elif name in _TRANSLATIONS:
            option, translate = _TRANSLATIONS[name]
            options[option] = translate(value)
        else:
            raise InvalidOption(f"TF-TRT has no parameter {name!r}.{suggest(name, [*_TRANSLATIONS, *_NO_EFFECT])}")
    return options


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _strategy(value: str | bytes) -> str:
    name = _text(value).lower()
    if name not in (strategy.lower() for strategy in supported_profile_strategies()):
        raise InvalidOption(f"The profile strategy must be one of {supported_profile_strategies()}, not {value!r}.")
    return "generous" if name == PROFILE_STRATEGY_IMPLICIT_BATCH_MODE_COMPATIBLE.lower() else name


_TRANSLATIONS: dict[str, tuple[str, Any]] = {
    "precision_mode": ("precision", _text),
    "max_workspace_size_bytes": ("workspace_bytes", lambda size: int(size) if 0 < size < 2**62 else None),
    # -1 asked for the whole graph.
    "minimum_segment_size": ("minimum_segment_size", lambda size: 1 if size == -1 else size),
    "maximum_cached_engines": ("max_runtime_builds", int),
    "allow_build_at_runtime": ("build_at_runtime", bool),
    "max_batch_size": ("max_batch_size", lambda size: size if size > 0 else None),
    "profile_strategy": ("profile_strategy", _strategy),
}


def show_detailed_report(report: Report) -> None:
    """TF_TRT_SHOW_DETAILED_REPORT is 1 for the summary, 2 for every node that stays, or the path of a CSV file."""
    setting = os.environ.get("TF_TRT_SHOW_DETAILED_REPORT", "").strip()
    if setting.isdecimal() and int(setting):
        print(report)
        for node in report.refused if int(setting) > 1 else ():
            print(printable(f"{node.node} ({node.op}): {node.reason}"))
    elif setting and not setting.isdecimal():
        with open(setting, "w", newline="", encoding="utf-8") as file:
            rows = [("OP Name", "Reason", "Node"), *((n.op, n.reason, n.node) for n in report.refused)]
            # A spreadsheet would run a cell that starts like a formula.
            csv.writer(file, delimiter=";").writerows(
                [f"'{cell}" if cell[:1] in "=+-@" else cell for cell in row] for row in rows
            )
