"""Runs a derived graph in an engine's place."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.conversion.check import cpu_host
from tftrt_py.runtime import reasons
from tftrt_py.runtime.cpu import CpuEngine
from tftrt_py.runtime.engine import Allocate
from tftrt_py.runtime.graphs import drop_weights
from tftrt_py.runtime.reasons import Declined


class TrialRunner:
    """It counts the calls that it hands to the native segment, whose exact answers must not flatter it."""

    def __init__(self, model: ir.Model, has_flag: bool, optimize: bool = True) -> None:
        self._engine = CpuEngine(model, cpu_host().threads, optimize=optimize)
        drop_weights(model)
        self._has_flag = has_flag
        self.declined = 0

    def run(self, inputs: list[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        try:
            outputs = self._engine.run(inputs)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            self.declined += 1
            raise Declined(reasons.BACKEND_FAILED, str(error)) from None
        if self._has_flag and not outputs.pop():
            self.declined += 1
            raise Declined(reasons.OTHER_VALUES)
        return outputs
