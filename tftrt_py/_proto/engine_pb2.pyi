from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PackIndex(_message.Message):
    __slots__ = ("engines", "blobs")
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    engines: _containers.RepeatedScalarFieldContainer[bytes]
    blobs: _containers.RepeatedCompositeFieldContainer[BlobLocation]
    def __init__(self, engines: _Optional[_Iterable[bytes]] = ..., blobs: _Optional[_Iterable[_Union[BlobLocation, _Mapping]]] = ...) -> None: ...

class BlobLocation(_message.Message):
    __slots__ = ("digest", "offset", "size")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    digest: str
    offset: int
    size: int
    def __init__(self, digest: _Optional[str] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class EngineRecord(_message.Message):
    __slots__ = ("format_version", "name", "inputs", "outputs", "onnx_digest", "has_validity_flag", "precision", "build", "profiles", "plans", "node_count")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ONNX_DIGEST_FIELD_NUMBER: _ClassVar[int]
    HAS_VALIDITY_FLAG_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    PROFILES_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNT_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    name: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    onnx_digest: str
    has_validity_flag: bool
    precision: PrecisionRecipe
    build: BuildSettings
    profiles: _containers.RepeatedCompositeFieldContainer[Profile]
    plans: _containers.RepeatedCompositeFieldContainer[Plan]
    node_count: int
    def __init__(self, format_version: _Optional[int] = ..., name: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., onnx_digest: _Optional[str] = ..., has_validity_flag: bool = ..., precision: _Optional[_Union[PrecisionRecipe, _Mapping]] = ..., build: _Optional[_Union[BuildSettings, _Mapping]] = ..., profiles: _Optional[_Iterable[_Union[Profile, _Mapping]]] = ..., plans: _Optional[_Iterable[_Union[Plan, _Mapping]]] = ..., node_count: _Optional[int] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "source")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    source: str
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., source: _Optional[str] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[InputRange]
    def __init__(self, inputs: _Optional[_Iterable[_Union[InputRange, _Mapping]]] = ...) -> None: ...

class InputRange(_message.Message):
    __slots__ = ("shape", "values")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    shape: Range
    values: Range
    def __init__(self, shape: _Optional[_Union[Range, _Mapping]] = ..., values: _Optional[_Union[Range, _Mapping]] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("min", "opt", "max")
    MIN_FIELD_NUMBER: _ClassVar[int]
    OPT_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    min: _containers.RepeatedScalarFieldContainer[int]
    opt: _containers.RepeatedScalarFieldContainer[int]
    max: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, min: _Optional[_Iterable[int]] = ..., opt: _Optional[_Iterable[int]] = ..., max: _Optional[_Iterable[int]] = ...) -> None: ...

class BuildSettings(_message.Message):
    __slots__ = ("tf32", "workspace_bytes", "compute_capabilities", "build_at_runtime", "max_runtime_builds")
    TF32_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    BUILD_AT_RUNTIME_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNTIME_BUILDS_FIELD_NUMBER: _ClassVar[int]
    tf32: bool
    workspace_bytes: int
    compute_capabilities: _containers.RepeatedScalarFieldContainer[str]
    build_at_runtime: bool
    max_runtime_builds: int
    def __init__(self, tf32: bool = ..., workspace_bytes: _Optional[int] = ..., compute_capabilities: _Optional[_Iterable[str]] = ..., build_at_runtime: bool = ..., max_runtime_builds: _Optional[int] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("digest", "size", "flavour", "tensorrt_version", "compute_capabilities", "gpu_name", "profiles")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FLAVOUR_FIELD_NUMBER: _ClassVar[int]
    TENSORRT_VERSION_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    GPU_NAME_FIELD_NUMBER: _ClassVar[int]
    PROFILES_FIELD_NUMBER: _ClassVar[int]
    digest: str
    size: int
    flavour: str
    tensorrt_version: str
    compute_capabilities: _containers.RepeatedScalarFieldContainer[str]
    gpu_name: str
    profiles: _containers.RepeatedCompositeFieldContainer[Profile]
    def __init__(self, digest: _Optional[str] = ..., size: _Optional[int] = ..., flavour: _Optional[str] = ..., tensorrt_version: _Optional[str] = ..., compute_capabilities: _Optional[_Iterable[str]] = ..., gpu_name: _Optional[str] = ..., profiles: _Optional[_Iterable[_Union[Profile, _Mapping]]] = ...) -> None: ...

class PrecisionRecipe(_message.Message):
    __slots__ = ("precision", "fp32_nodes", "ranges", "tolerance", "cpu_fp32_nodes", "tensorrt_fp32_nodes", "cpu_scales_rows")
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    FP32_NODES_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    CPU_FP32_NODES_FIELD_NUMBER: _ClassVar[int]
    TENSORRT_FP32_NODES_FIELD_NUMBER: _ClassVar[int]
    CPU_SCALES_ROWS_FIELD_NUMBER: _ClassVar[int]
    precision: str
    fp32_nodes: _containers.RepeatedScalarFieldContainer[str]
    ranges: _containers.RepeatedCompositeFieldContainer[TensorRange]
    tolerance: float
    cpu_fp32_nodes: _containers.RepeatedScalarFieldContainer[str]
    tensorrt_fp32_nodes: _containers.RepeatedScalarFieldContainer[str]
    cpu_scales_rows: bool
    def __init__(self, precision: _Optional[str] = ..., fp32_nodes: _Optional[_Iterable[str]] = ..., ranges: _Optional[_Iterable[_Union[TensorRange, _Mapping]]] = ..., tolerance: _Optional[float] = ..., cpu_fp32_nodes: _Optional[_Iterable[str]] = ..., tensorrt_fp32_nodes: _Optional[_Iterable[str]] = ..., cpu_scales_rows: bool = ...) -> None: ...

class TensorRange(_message.Message):
    __slots__ = ("name", "low", "high", "step", "unrounded", "shifts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    UNROUNDED_FIELD_NUMBER: _ClassVar[int]
    SHIFTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    low: float
    high: float
    step: float
    unrounded: str
    shifts: bytes
    def __init__(self, name: _Optional[str] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., step: _Optional[float] = ..., unrounded: _Optional[str] = ..., shifts: _Optional[bytes] = ...) -> None: ...
