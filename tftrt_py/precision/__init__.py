"""Derives reduced-precision graphs from a stored fp32 one. It needs neither TensorFlow nor a backend."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import PrecisionRecipe
from tftrt_py.precision.fake_quant import skip_fake_quant
from tftrt_py.precision.grids import Ranges
from tftrt_py.precision.half import to_half
from tftrt_py.precision.half_choice import HALF_TYPES
from tftrt_py.precision.int8_cpu import quantize_for_cpu
from tftrt_py.precision.int8_tensorrt import quantize_for_tensorrt
from tftrt_py.precision.smoothing import smooth

# "simulation" is TensorRT's graph in fp32 ops, with a real rounding wherever that holds a low type.
Backend = Literal["tensorrt", "cpu", "simulation"]

# On the L2 norm of an output's error over that of the output.
DEFAULT_TOLERANCES = {"fp16": 0.01, "bf16": 0.04, "int8": 0.025}


def derive(model: ir.Model, recipe: PrecisionRecipe, backend: Backend) -> None:
    """Edits a model whose weights are folded. Its inputs and outputs keep their names and types."""
    kept = {*recipe.fp32_nodes, *(recipe.cpu_fp32_nodes if backend == "cpu" else recipe.tensorrt_fp32_nodes)}
    simulate = backend == "simulation"
    if recipe.precision == "int8":
        ranges: Ranges = {entry.name: entry for entry in recipe.ranges}
        by_row = backend == "cpu" and recipe.cpu_scales_rows
        prepare_for_int8(model, kept, ranges, by_row)
        if backend == "cpu":
            quantize_for_cpu(model, kept, ranges, by_row)
        else:
            quantize_for_tensorrt(model, kept, ranges, simulate)
    elif recipe.precision in HALF_TYPES and backend != "cpu":
        to_half(model, HALF_TYPES[recipe.precision], kept, simulate)


def prepare_for_int8(model: ir.Model, kept: Collection[str], ranges: Ranges, by_row: bool = False) -> None:
    """Gives the fp32 graph whose tensors the ranges describe."""
    skip_fake_quant(model, kept, ranges)
    smooth(model, kept, ranges, by_row)
