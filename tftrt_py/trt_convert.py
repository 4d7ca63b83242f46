"""A drop-in for `tensorflow.python.compiler.tensorrt.trt_convert`. See docs/migration.md."""

from tftrt_py.compat.converter_v1 import TrtGraphConverter, create_inference_graph
from tftrt_py.compat.converter_v2 import TrtGraphConverterV2
from tftrt_py.compat.parameters import (
    DEFAULT_TRT_CONVERSION_PARAMS,
    DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    PROFILE_STRATEGY_IMPLICIT_BATCH_MODE_COMPATIBLE,
    PROFILE_STRATEGY_OPTIMAL,
    PROFILE_STRATEGY_RANGE,
    PROFILE_STRATEGY_RANGE_OPTIMAL,
    TrtConversionParams,
    TrtPrecisionMode,
    supported_profile_strategies,
)
from tftrt_py.tf.engine_op import register

# The names that these have in tf.experimental.tensorrt.
Converter = TrtGraphConverterV2
ConversionParams = TrtConversionParams

__all__ = [
    "DEFAULT_TRT_CONVERSION_PARAMS",
    "DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES",
    "PROFILE_STRATEGY_IMPLICIT_BATCH_MODE_COMPATIBLE",
    "PROFILE_STRATEGY_OPTIMAL",
    "PROFILE_STRATEGY_RANGE",
    "PROFILE_STRATEGY_RANGE_OPTIMAL",
    "ConversionParams",
    "Converter",
    "TrtConversionParams",
    "TrtGraphConverter",
    "TrtGraphConverterV2",
    "TrtPrecisionMode",
    "create_inference_graph",
    "supported_profile_strategies",
]

# A TF-TRT script goes on to load its model with TensorFlow's own loader.
register()
