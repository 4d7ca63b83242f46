"""A stand-in for TensorRT that multiplies by a constant, with a real CUDA kernel where there is a GPU.

It drives the runtime's buffers, streams, graphs, pool and verdicts. It proves nothing about TensorRT.
"""

import ctypes
import enum
import json
import math
import types
import weakref
from collections import Counter

import numpy as np

from tests.runtime.models import model_of, stored
from tftrt_py._proto.engine_pb2 import Plan, Range
from tftrt_py.runtime import build, cuda, gpus, trt_plan
from tftrt_py.runtime.pack import BlobSet, digest_of

_PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry scale(.param .u64 source, .param .u64 target, .param .f32 factor, .param .u32 count)
{
    .reg .pred %p;
    .reg .b32 %r<5>;
    .reg .b64 %rd<4>;
    .reg .f32 %f<2>;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    ld.param.u32 %r4, [count];
    setp.ge.u32 %p, %r3, %r4;
    @%p ret;
    mul.wide.u32 %rd0, %r3, 4;
    ld.param.u64 %rd1, [source];
    ld.param.u64 %rd2, [target];
    add.u64 %rd1, %rd1, %rd0;
    add.u64 %rd2, %rd2, %rd0;
    ld.param.f32 %f0, [factor];
    ld.f32 %f1, [%rd1];
    mul.f32 %f1, %f1, %f0;
    st.f32 [%rd2], %f1;
    ret;
}
"""

_MODELS = {
    "plain": "plain (float[N, 4] x) => (float[N, 4] y) { y = Mul(x, two) }",
    # TensorRT reads `n` on the host, as a shape tensor.
    "reshape": "reshape (float[N, 4] x, int64[2] n) => (float[A, B] y) { z = Mul(x, two) y = Reshape(z, n) }",
    # The stand-in reads `n` from the device, so the output's shape depends on data.
    "head": """head (float[N, 4] x, int64[1] n) => (float[A, 4] y) <int64[1] zero = {0}> {
        z = Mul(x, two)
        y = Slice(z, zero, n)
    }""",
}

Location = enum.Enum("Location", "DEVICE HOST")
Validity = enum.Enum("Validity", "VALID INVALID")


def real_kernel(device):
    driver = cuda.driver
    with device:
        function = cuda.check(driver.cuModuleGetFunction(cuda.check(driver.cuModuleLoadData(_PTX)), b"scale"))
    kinds = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float, ctypes.c_uint32)

    def scale(stream, *arguments):
        blocks = arguments[-1] // 256 + 1
        cuda.check(driver.cuLaunchKernel(function, blocks, 1, 1, 256, 1, 1, 0, stream, (arguments, kinds), 0))

    return scale


class StandIn:
    """Plays both the `tensorrt` module and the builder. `events` counts what was asked of it."""

    __version__ = "99.0"
    TensorLocation = Location
    EngineValidity = Validity
    ExecutionContextAllocationStrategy = enum.Enum("Strategy", "STATIC USER_MANAGED")
    CudaGraphStrategy = enum.Enum("Graphs", "DISABLED WHOLE_GRAPH_CAPTURE")
    IErrorRecorder = IOutputAllocator = type("Base", (), {})
    Logger = enum.Enum("Logger", "INTERNAL_ERROR")

    def __init__(self, gpu, scale):
        self.gpu, self.scale = gpu, scale
        self.flavour = "classic"
        self.ComputeCapability = enum.Enum("Capability", ["SM" + gpu.compute_capability.replace(".", "")])
        self.events = Counter()
        self.refusal_bits = 0
        self.context_limit = math.inf
        self.during_execute = lambda: None
        self.starts = self.shares_profiles = True
        self.released = []  # Each object's kind, and whether a CUDA context was current.

    def watch(self, thing, kind):
        def note(driver, released):
            released.append((kind, bool(int(driver.cuCtxGetCurrent()[1]))))

        weakref.finalize(thing, note, cuda.driver, self.released).atexit = False
        return thing

    def engine(self, kind="plain", *, dynamic=(1, 2, 8), precision="fp32", **behaviour):
        """A record that doubles its input, with a stored plan, and its blobs."""
        record, blobs = stored(model_of(_MODELS[kind], two=np.float32(2)), dynamic=dynamic, precision=precision)
        if kind == "reshape":
            record.profiles[0].inputs[1].values.CopyFrom(Range(min=[1, 1], opt=[2, 4], max=[32, 32]))
        plan, data = self._plan(record, behaviour)
        record.plans.append(plan)
        return record, BlobSet(blobs, {plan.digest: data})

    def build_plan(self, record, blobs):
        self.events["build"] += 1
        return self._plan(record, {})

    def _plan(self, record, behaviour):
        data = json.dumps({"kind": record.name, "ranges": str(record.profiles), **behaviour}).encode()
        plan = Plan(digest=digest_of(data), size=len(data), profiles=record.profiles, flavour=self.flavour)
        plan.tensorrt_version, plan.gpu_name = self.__version__, self.gpu.name
        plan.compute_capabilities.append(self.gpu.compute_capability)
        for profile in plan.profiles if record.name == "head" else ():
            profile.inputs[1].ClearField("values")
        return plan, memoryview(data)

    def Runtime(self, logger):
        if not self.starts:
            raise TypeError("pybind11::init(): factory function returned nullptr")
        return self.watch(_Runtime(self), "runtime")


class _Runtime:
    engine_header_size = 8

    def __init__(self, trt):
        self._trt = trt

    def deserialize_cuda_engine(self, data):
        self._trt.events["load"] += 1
        description = json.loads(bytes(data))
        if description.get("unloadable"):
            return None
        return self._trt.watch(_Engine(self._trt, description, self.error_recorder), "engine")

    def get_engine_validity(self, header):
        return Validity.INVALID if self._trt.refusal_bits else Validity.VALID, self._trt.refusal_bits


class _Engine:
    device_memory_size_v2 = 1 << 20

    def __init__(self, trt, description, recorder):
        self.recorder, self.profiles_in_use = recorder, weakref.WeakValueDictionary()
        self.trt, self.description, self.kind = trt, description, description["kind"]
        self._shapes = {"x": (-1, 4), "y": (-1, 4)}
        if self.kind != "plain":
            self._shapes["n"] = (2,) if self.kind == "reshape" else (1,)
        self.num_io_tensors = len(self._shapes)
        self.get_tensor_name = list(self._shapes).__getitem__
        self.get_tensor_shape = self._shapes.__getitem__

    def get_tensor_dtype(self, name):
        return types.SimpleNamespace(name="INT64" if name == "n" else "FLOAT")

    def get_tensor_location(self, name):
        return Location.HOST if (name, self.kind) == ("n", "reshape") else Location.DEVICE

    def is_shape_inference_io(self, name):
        return self.get_tensor_location(name) == Location.HOST

    def create_runtime_config(self):
        events = self.trt.events
        kernels = types.SimpleNamespace(
            serialize=lambda: b"kernels", deserialize=lambda saved: events.update([bytes(saved)])
        )
        return types.SimpleNamespace(
            set_execution_context_allocation_strategy=lambda strategy: None,
            create_runtime_cache=lambda: kernels,
            set_runtime_cache=lambda cache: True,
        )

    def create_execution_context(self, options):
        if self.trt.events["context"] >= self.trt.context_limit:
            return None
        self.trt.events["context"] += 1
        return self.trt.watch(_Context(self), "context")


class _Context:
    def __init__(self, engine):
        self._engine, self._trt, self._description = engine, engine.trt, engine.description
        self._addresses, self._shapes = {}, {}

    def set_optimization_profile_async(self, index, stream):
        if not self._trt.shares_profiles and self._engine.profiles_in_use.setdefault(index, self) is not self:
            raise RuntimeError("Error in set optimization profile async.")
        self._trt.events[f"profile {index}"] += 1
        return True

    def set_input_shape(self, name, shape):
        if not self._trt.shares_profiles and self not in self._engine.profiles_in_use.values():
            return False
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address > 0 and address % 256 == 0

    def set_output_allocator(self, name, allocator):
        self._allocator = allocator
        return True

    def infer_shapes(self):
        self._shapes["y"] = (-1, 4) if self._engine.kind == "head" else self._shapes["x"]
        if self._engine.kind == "reshape":
            self._shapes["y"] = tuple((ctypes.c_int64 * 2).from_address(self._addresses["n"]))
            if math.prod(self._shapes["y"]) != math.prod(self._shapes["x"]):
                raise RuntimeError("reshape would change volume")
        return []

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def update_device_memory_size_for_shapes(self):
        return 0 if self._description.get("unknown_scratch") else self._scratch_needed()

    def _scratch_needed(self):
        return 4 * math.prod(self._shapes["x"]) + self._description.get("scratch_a_row", 0) * self._shapes["x"][0]

    def set_device_memory(self, address, size):
        self._scratch, self._scratch_size = address, size

    def execute_async_v3(self, stream):
        self._trt.events["execute"] += 1
        self._trt.during_execute()
        error = self._description.get("error")
        if error or self._scratch_size < self._scratch_needed():
            self._engine.recorder.report_error(None, error or "too little scratch memory")
            return False
        count, target = math.prod(self._shapes["x"]), self._addresses.get("y")
        if self._description.get("waits") and cuda.driver.cuStreamSynchronize(stream)[0]:
            return False
        if self._engine.kind == "head":
            rows = np.zeros(1, np.int64)
            cuda.check(cuda.driver.cuMemcpyDtoHAsync(rows.ctypes.data, self._addresses["n"], 8, stream))
            cuda.check(cuda.driver.cuStreamSynchronize(stream))
            count = 4 * int(rows[0])
            target = self._allocator.reallocate_output_async("y", 0, 4 * count, 512, stream)
            self._allocator.notify_shape("y", (count // 4, 4))
        self._trt.scale(stream, self._addresses["x"], self._scratch, self._description.get("factor", 2), count)
        self._trt.scale(stream, self._scratch, target, 1, count)
        return True


def install(monkeypatch, gpu, scale):
    """Makes the runtime find `gpu`, and the stand-in as its TensorRT."""
    stand_in = StandIn(gpu, scale)
    monkeypatch.setattr(gpus, "visible_gpus", lambda: (gpu,))
    monkeypatch.setattr(gpus, "installed_flavour", lambda: stand_in.flavour)
    monkeypatch.setattr(gpus, "import_tensorrt", lambda flavour: stand_in)
    monkeypatch.setattr(trt_plan, "import_tensorrt", lambda flavour: stand_in)
    monkeypatch.setattr(build, "build_plan", lambda *arguments: stand_in.build_plan(*arguments))
    return stand_in
