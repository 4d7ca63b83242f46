"""The stored graph, run as it stands, and how far another result may be from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime.cpu import CpuEngine
from tftrt_py.runtime.graphs import load_graph
from tftrt_py.runtime.pack import Blobs

# On the L2 norm of the error over that of the reference. These catch a broken plan, whose error is
# near 1. They do not vouch for a model's accuracy.
TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 5e-2, "bf16": 0.2, "int8": 0.5}
_LOOSEST = 0.9  # Whatever error a conversion accepted, a plan that returns zeros must fail.


@dataclass(frozen=True)
class Difference:
    error: float  # The worst relative error over the finite values of float outputs.
    # Outputs whose shape, integers or non-finite values differ. A near tie or an overflow can do that.
    mismatches: int

    def within(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.mismatches

    def __str__(self) -> str:
        exact = f" and {self.mismatches} outputs with other shapes, integers or NaNs" if self.mismatches else ""
        return f"a relative error of {self.error:.2g}{exact}"


def reference_engine(record: EngineRecord, blobs: Blobs, threads: int = 0) -> CpuEngine:
    return CpuEngine(load_graph(record, blobs), threads, optimize=False)


def tolerance_of(record: EngineRecord) -> float:
    dtypes = {spec.dtype for spec in (*record.inputs, *record.outputs)}
    coarser = {"tf32": record.build.tf32, "fp16": "float16" in dtypes, "bf16": "bfloat16" in dtypes}
    in_use = [record.precision.precision or "fp32", *(name for name, used in coarser.items() if used)]
    accepted = min(2 * record.precision.tolerance, _LOOSEST)
    return max(accepted, *(TOLERANCES[name] for name in in_use))


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "iub"  # bfloat16 has a kind of its own.


def compare(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Difference:
    error, mismatches = 0.0, 0
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape or not is_float(wanted):
            mismatches += not np.array_equal(got, wanted)
            continue
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(got) & np.isfinite(wanted)
        mismatches += not np.array_equal(got[~finite], wanted[~finite], equal_nan=True)
        got, wanted = got[finite], wanted[finite]
        scale = float(np.linalg.norm(wanted)) or math.sqrt(wanted.size or 1)  # Absolute, against zeros.
        error = max(error, float(np.linalg.norm(got - wanted)) / scale)
    return Difference(error, mismatches)
