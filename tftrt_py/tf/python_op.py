"""Registers a real TensorFlow op whose kernel is a Python object."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_py.errors import TftrtError
from tftrt_py.tf.c_api import Attributes, Status, api, dims_array, view

_QUIET_SECONDS = 0.05
_EXIT_WAIT_SECONDS = 30


class Call:
    """The inputs and outputs of a kernel's run. There is one for each thread, which it reuses."""

    def __init__(self) -> None:
        self.context = 0
        self._api = api()
        self._status = Status()
        self._handle = c_void_p()
        if threading.current_thread() is not threading.main_thread():
            # Without this, Python makes and frees a thread state on each of TensorFlow's calls.
            ctypes.pythonapi.PyGILState_Ensure()

    def _input(self, index: int) -> int:
        self._api.GetInput(self.context, index, self._handle, self._status.pointer)
        self._status.check()
        return self._handle.value or 0

    def input(self, index: int, dtype: np.dtype) -> np.ndarray:
        """A view that is valid until the kernel returns."""
        c, tensor = self._api, self._input(index)
        array = view(tensor, [c.Dim(tensor, axis) for axis in range(c.NumDims(tensor))], dtype)
        c.DeleteTensor(tensor)
        return array

    def input_text(self, index: int) -> bytes:
        c, tensor = self._api, self._input(index)
        text = c.TensorData(tensor)
        data = ctypes.string_at(c.StringGetDataPointer(text), c.StringGetSize(text))
        c.DeleteTensor(tensor)
        return data

    def allocate(self, index: int, enum: int, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        c, status = self._api, self._status
        tensor = c.AllocateOutput(self.context, index, enum, dims_array(shape), len(shape), size, status.pointer)
        status.check()
        array = view(tensor, shape, dtype)
        c.DeleteTensor(tensor)
        return array

    def share(self, index: int, tensor: Tensor) -> None:
        self._api.SetOutput(self.context, index, tensor.pointer, self._status.pointer)
        self._status.check()


class Tensor:
    """A tensor that any number of runs can output without a copy."""

    def __init__(self, enum: int, array: np.ndarray) -> None:
        self._delete = api().DeleteTensor
        self.pointer = api().AllocateTensor(enum, dims_array(array.shape), array.ndim, array.nbytes)
        view(self.pointer, array.shape, array.dtype)[...] = array

    def __del__(self) -> None:
        self._delete(self.pointer)


Kernel = Callable[[Call], None]

# By the address of a cell that TensorFlow holds as the kernel's state.
_kernels: dict[int, tuple[ctypes.c_int64, Kernel]] = {}
_callbacks: list[Any] = []
_threads = threading.local()
_running: set[Call] = set()
_exiting = False
_last_call = 0.0


def release_deleted_kernels() -> None:
    """Frees what deleted kernels held.

    A Python delete callback can crash, so TensorFlow calls C's `time`, which stamps the kernel's cell.
    """
    for address, (cell, _) in list(_kernels.items()):
        if cell.value:
            _kernels.pop(address, None)


class _Interrupt:
    """Raises Ctrl-C again once ctypes, which would swallow it, lets go of the callback's result."""

    __del__ = staticmethod(_thread.interrupt_main)


def _fail(report: Callable[[int, int], None], context: int, error: BaseException) -> _Interrupt | None:
    code = tf.errors.FAILED_PRECONDITION if isinstance(error, TftrtError) else tf.errors.INTERNAL
    message = str(error) if isinstance(error, TftrtError) else f"{type(error).__name__}: {error}"
    status = Status()
    api().SetStatus(status.pointer, code, f"tftrt: {message}".encode(errors="replace"))
    report(context, status.pointer)
    return _Interrupt() if isinstance(error, KeyboardInterrupt) else None


def _compute(address: int, context: int) -> _Interrupt | None:
    global _last_call
    call = None
    try:
        call = getattr(_threads, "call", None)
        if call is None:
            call = _threads.call = Call()
        _running.add(call)
        if _exiting:
            raise TftrtError("the process is exiting")
        call.context = context
        _kernels[address][1](call)
    except BaseException as error:
        return _fail(api().OpKernelContext_Failure, context, error)
    finally:
        _last_call = time.monotonic()
        _running.discard(call)
    return None


@atexit.register
def _wait_for_quiet() -> None:
    """A callback that enters Python while it shuts down aborts the process."""
    global _exiting
    _exiting = True
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while (_running or time.monotonic() - _last_call < _QUIET_SECONDS) and time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS / 5)


def register_op(
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attrs: Sequence[str],
    make_kernel: Callable[[Attributes], Kernel],
) -> None:
    """The op is stateful, or Grappler would run it while folding constants. Its tensors are on the host."""
    c, status = api(), Status()
    definition = c.NewOpDefinitionBuilder(name.encode())
    for add, specs in (
        (c.OpDefinitionBuilderAddInput, inputs),
        (c.OpDefinitionBuilderAddOutput, outputs),
        (c.OpDefinitionBuilderAddAttr, attrs),
    ):
        for spec in specs:
            add(definition, spec.encode())
    c.OpDefinitionBuilderSetIsStateful(definition, True)
    # A shape function in Python deadlocks, so nodes state their shapes in attributes instead.
    c.OpDefinitionBuilderSetShapeInferenceFunction(definition, _address(c.ShapeInferenceContextSetUnknownShape))
    c.RegisterOpDefinition(definition, status.pointer)
    status.check()

    def create(construction: int) -> int | None:
        try:
            release_deleted_kernels()
            cell = ctypes.c_int64(0)
            _kernels[ctypes.addressof(cell)] = cell, make_kernel(Attributes(construction))
            return ctypes.addressof(cell)
        except BaseException as error:
            _fail(c.OpKernelConstruction_Failure, construction, error)
            return None

    _callbacks.append(ctypes.CFUNCTYPE(c_void_p, c_void_p)(create))
    _callbacks.append(ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(_compute))
    functions = [*map(_address, _callbacks[-2:]), _address(ctypes.CDLL(None).time)]
    # The GPU kernel exists so that a graph pinned to a GPU can be placed. Others prefer the CPU's.
    for device, priority in (("CPU", 1), ("GPU", 0)):
        kernel = c.NewKernelBuilder(name.encode(), device.encode(), *functions)
        c.KernelBuilder_Priority(kernel, priority)
        for spec in (*inputs, *outputs) if device == "GPU" else ():
            c.KernelBuilder_HostMemory(kernel, spec.partition(":")[0].encode())
        c.RegisterKernelBuilder(name.encode(), kernel, status.pointer)
        status.check()


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value
