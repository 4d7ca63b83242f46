"""TensorFlow's C API for ops and kernels, through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_py.errors import TftrtError
from tftrt_py.graph.types import dtype_name, numpy_dtype
from tftrt_py.runtime.buffers import aligned_empty

_P = c_void_p
_DIMS = POINTER(c_int64)
# name: (result, *arguments)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "NewStatus": (_P,),
    "DeleteStatus": (None, _P),
    "SetStatus": (None, _P, c_int, c_char_p),
    "GetCode": (c_int, _P),
    "Message": (c_char_p, _P),
    "NewOpDefinitionBuilder": (_P, c_char_p),
    "OpDefinitionBuilderAddInput": (None, _P, c_char_p),
    "OpDefinitionBuilderAddOutput": (None, _P, c_char_p),
    "OpDefinitionBuilderAddAttr": (None, _P, c_char_p),
    "OpDefinitionBuilderSetIsStateful": (None, _P, ctypes.c_bool),
    "OpDefinitionBuilderSetShapeInferenceFunction": (None, _P, _P),
    "ShapeInferenceContextSetUnknownShape": (None, _P, _P),
    "RegisterOpDefinition": (None, _P, _P),
    "NewKernelBuilder": (_P, c_char_p, c_char_p, _P, _P, _P),
    "KernelBuilder_HostMemory": (None, _P, c_char_p),
    "KernelBuilder_Priority": (None, _P, c_int32),
    "RegisterKernelBuilder": (None, c_char_p, _P, _P),
    "OpKernelConstruction_GetAttrSize": (None, _P, c_char_p, POINTER(c_int32), POINTER(c_int32), _P),
    "OpKernelConstruction_GetAttrString": (None, _P, c_char_p, _P, c_size_t, _P),
    "OpKernelConstruction_GetAttrTypeList": (None, _P, c_char_p, _P, c_int, _P),
    "OpKernelConstruction_Failure": (None, _P, _P),
    "OpKernelContext_Failure": (None, _P, _P),
    "GetInput": (None, _P, c_int, POINTER(_P), _P),
    "AllocateOutput": (_P, _P, c_int, c_int, _DIMS, c_int, c_size_t, _P),
    "SetOutput": (None, _P, c_int, _P, _P),
    "AllocateTensor": (_P, c_int, _DIMS, c_int, c_size_t),
    "DeleteTensor": (None, _P),
    "NumDims": (c_int, _P),
    "Dim": (c_int64, _P, c_int),
    "TensorData": (_P, _P),
    "StringGetDataPointer": (_P, _P),
    "StringGetSize": (c_size_t, _P),
}


class _Api:
    def __init__(self) -> None:
        folder = Path(tf.sysconfig.get_lib())
        paths = [*sorted(folder.glob("libtensorflow_framework*")), *sorted(folder.glob("libtensorflow_cc*"))]
        # These calls are short and never wait for Python, so they keep the GIL.
        libraries = [ctypes.PyDLL(str(path)) for path in paths]
        for name, (result, *arguments) in _PROTOTYPES.items():
            library = next((lib for lib in libraries if hasattr(lib, f"TF_{name}")), None)
            if library is None:
                raise TftrtError(f"TensorFlow {tf.__version__} in {folder} does not export TF_{name}.")
            function = getattr(library, f"TF_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)


@functools.cache
def api() -> Any:
    return _Api()


class Status:
    """One TF_Status. It serves one thread at a time."""

    def __init__(self) -> None:
        self._api = api()
        self.pointer = self._api.NewStatus()

    def check(self) -> None:
        if self._api.GetCode(self.pointer):
            raise RuntimeError(self._api.Message(self.pointer).decode(errors="replace"))

    def __del__(self) -> None:
        self._api.DeleteStatus(self.pointer)


# A buffer type that is as long as any tensor, so that a view needs no new ctypes type.
_Memory: Any = ctypes.c_char * 2**46


def view(tensor: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    address = api().TensorData(tensor)
    return np.ndarray(shape, dtype, _Memory.from_address(address)) if address else np.empty(shape, dtype)


def dims_array(shape: Sequence[int]) -> Any:
    return (c_int64 * len(shape))(*shape)


class Attributes:
    """The attributes of the node for which a kernel is being made."""

    def __init__(self, construction: int) -> None:
        self._construction = construction
        self._status = Status()

    def _sizes(self, name: str) -> tuple[int, int]:
        count, size = c_int32(), c_int32()
        api().OpKernelConstruction_GetAttrSize(self._construction, name.encode(), count, size, self._status.pointer)
        self._status.check()
        return count.value, size.value

    def data(self, name: str) -> memoryview:
        buffer = aligned_empty(self._sizes(name)[1], 64)
        api().OpKernelConstruction_GetAttrString(
            self._construction, name.encode(), buffer.ctypes.data, len(buffer), self._status.pointer
        )
        self._status.check()
        return buffer.data

    def text(self, name: str) -> str:
        return bytes(self.data(name)).decode()

    def types(self, name: str) -> list[tuple[int, np.dtype]]:
        """Each type as TensorFlow's number and as NumPy's dtype."""
        enums = (c_int * self._sizes(name)[0])()
        api().OpKernelConstruction_GetAttrTypeList(
            self._construction, name.encode(), enums, len(enums), self._status.pointer
        )
        self._status.check()
        return [(enum, numpy_dtype(dtype_name(enum))) for enum in enums]
