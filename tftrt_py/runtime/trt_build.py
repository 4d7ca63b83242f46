"""ONNX to a serialized TensorRT engine. Only the builder process runs this: TensorRT can crash."""

from __future__ import annotations

import re
from typing import Any, BinaryIO

from tftrt_py._proto.engine_pb2 import EngineRecord, Plan, Profile
from tftrt_py.errors import BuildError
from tftrt_py.runtime import gpus
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.graphs import backend_graph, split_weights
from tftrt_py.runtime.pack import Blobs
from tftrt_py.runtime.trt_log import CANNOT_START, builder_logger, take_errors

DEFAULT_WORKSPACE_BYTES = 4 << 30

# TensorRT-RTX's default target: Ampere and later.
_RTX_DEFAULT_CAPABILITIES = ("8.0", "8.6", "8.9", "12.0", "12.1")
_TIMINGS = "builder.timings"


class PlanBuilder:
    def __init__(self, flavour: str) -> None:
        self._flavour = flavour
        self._trt = gpus.import_tensorrt(flavour)
        self._logger = builder_logger(self._trt)
        self._gpu = gpus.chosen_gpu() if flavour == "classic" else None
        if self._gpu is not None:
            from tftrt_py.runtime import cuda

            # Classic TensorRT times its kernels on the current device, which this is from now on.
            self._device = cuda.open_device(self._gpu.index)
            self._device.__enter__()
            self._cache = DiskCache(gpus.target_for(self._gpu))
        try:
            self._builder = self._trt.Builder(self._logger)
        except TypeError:
            raise BuildError(take_errors(CANNOT_START)) from None

    def build(self, record: EngineRecord, blobs: Blobs, file: BinaryIO) -> Plan:
        """Writes the plan to `file`, and describes it but for its digest and size."""
        trt = self._trt
        take_errors()
        model = backend_graph(record, blobs, "tensorrt")
        node_names = [node.name for node in model.graph.all_nodes() if node.name]
        serialized, weights = split_weights(model)  # The weights must outlive the build.
        network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        parsed = (
            parser.load_model_proto(serialized)
            and all(parser.load_initializer(name, w.ctypes.data, w.nbytes) for name, w in weights.items())
            and parser.parse_model_proto()
        )
        if not parsed:
            raise _parse_error(parser)
        _check_interface(record, network)

        plan = Plan(flavour=self._flavour, tensorrt_version=trt.__version__)
        config = self._configure(record, plan)
        for profile in record.profiles:
            plan.profiles.append(self._add_profile(config, network, record, profile))
        timings = None if self._gpu is None else self._attach_timings(config)
        if not self._serialize(network, config, file):
            message = take_errors() or "TensorRT gave no plan and no reason"
            raise BuildError(message, _nodes_named_in(message, node_names))
        if timings is not None:
            self._cache.write(_TIMINGS, memoryview(timings.serialize()))
        return plan

    def _serialize(self, network: Any, config: Any, file: BinaryIO) -> bool:
        """Streams where TensorRT can, which spares one copy of the weights."""
        trt, failures = self._trt, []
        if not hasattr(self._builder, "build_serialized_network_to_stream"):
            built = self._builder.build_serialized_network(network, config)
            return built is not None and file.write(built) > 0

        class Writer(trt.IStreamWriter):  # type: ignore[name-defined]
            def write(self, data: bytes) -> int:
                try:
                    return file.write(data)
                except OSError as error:  # An exception must not cross into TensorRT.
                    failures.append(error)
                    return -1

        succeeded = self._builder.build_serialized_network_to_stream(network, config, Writer())
        if failures:
            raise failures[0]
        return bool(succeeded)

    def _configure(self, record: EngineRecord, plan: Plan) -> Any:
        trt, wanted = self._trt, record.build
        config = self._builder.create_builder_config()
        workspace = wanted.workspace_bytes or DEFAULT_WORKSPACE_BYTES
        if self._gpu is not None:  # TensorFlow may hold most of the card.
            workspace = min(workspace, self._device.free_bytes() // 2)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
        (config.set_flag if wanted.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        # Without it, scratch memory may stay at the size for the largest shapes. TensorRT-RTX has it on.
        if (resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)) is not None:
            config.set_preview_feature(resize, True)
        if self._gpu is not None:
            plan.gpu_name = self._gpu.name
            plan.compute_capabilities.append(self._gpu.compute_capability)
            return config
        plan.compute_capabilities.extend(wanted.compute_capabilities or _RTX_DEFAULT_CAPABILITIES)
        if wanted.compute_capabilities:
            config.num_compute_capabilities = len(wanted.compute_capabilities)
        for position, capability in enumerate(wanted.compute_capabilities):
            target = getattr(trt.ComputeCapability, "SM" + capability.replace(".", ""), None)
            if target is None or not config.set_compute_capability(target, position):
                raise BuildError(take_errors(f"TensorRT-RTX cannot target compute capability {capability}"))
        return config

    def _attach_timings(self, config: Any) -> Any:
        """The kernel timings of earlier builds on this GPU, which spare most of a build's time."""
        for saved in (bytes(self._cache.read(_TIMINGS) or b""), b""):
            timings = config.create_timing_cache(saved)
            if timings is not None and config.set_timing_cache(timings, False):
                return timings
        return None

    def _add_profile(self, config: Any, network: Any, record: EngineRecord, profile: Profile) -> Profile:
        """Returns the profile with value ranges only where they bind the plan."""
        if len(profile.inputs) != len(record.inputs):
            raise BuildError(f"a profile has {len(profile.inputs)} ranges for {len(record.inputs)} inputs")
        tensors = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
        made, used = self._builder.create_optimization_profile(), Profile()
        for spec, ranges in zip(record.inputs, profile.inputs, strict=True):
            shape, values, kept = ranges.shape, ranges.values, used.inputs.add(shape=ranges.shape)
            try:
                if tensors[spec.name].is_shape_tensor:
                    if not values.max:
                        raise _needs_values(spec.name, spec.source)
                    made.set_shape_input(spec.name, list(values.min), list(values.opt), list(values.max))
                    kept.values.CopyFrom(values)
                elif -1 in spec.shape:
                    made.set_shape(spec.name, list(shape.min), list(shape.opt), list(shape.max))
            except (RuntimeError, ValueError, TypeError) as error:
                raise BuildError(take_errors(f"input {spec.name!r}: {error}")) from None
        if config.add_optimization_profile(made) < 0:
            raise BuildError(take_errors("TensorRT rejected the shape ranges"))
        return used


def _needs_values(name: str, source: str) -> BuildError:
    return BuildError(f"the values of input {source or name!r} set a shape, and their range is unknown")


def _parse_error(parser: Any) -> BuildError:
    errors = [parser.get_error(i) for i in range(parser.num_errors)]
    nodes = tuple(dict.fromkeys(error.node_name() for error in errors if error.node_name()))
    logged = take_errors()  # It repeats the parser's own errors at length.
    return BuildError(take_errors(*(error.desc() for error in errors)) or logged, nodes)


def _check_interface(record: EngineRecord, network: Any) -> None:
    """TensorRT silently narrows float64, renames pass-through inputs and merges repeated outputs."""
    inputs = [network.get_input(i) for i in range(network.num_inputs)]
    outputs = [network.get_output(i) for i in range(network.num_outputs)]
    for specs, tensors, extra in (
        (record.inputs, inputs, 0),
        (record.outputs, outputs, record.has_validity_flag),
    ):
        found = {tensor.name: tensor for tensor in tensors}
        if len(found) != len(specs) + extra or any(spec.name not in found for spec in specs):
            raise BuildError(f"TensorRT made the tensors {list(found)} for {[spec.name for spec in specs]}")
        for spec in specs:
            actual = found[spec.name].dtype.name
            if actual != gpus.tensorrt_type_name(spec.dtype):
                raise BuildError(f"TensorRT makes {spec.name!r} {actual}, and the model needs {spec.dtype}")
    for tensor in inputs:
        if tensor.is_shape_tensor and not record.profiles:
            raise _needs_values(tensor.name, "")


def _nodes_named_in(message: str, names: list[str]) -> tuple[str, ...]:
    def named(suffix: str) -> tuple[str, ...]:
        mentioned = (name for name in names if name in message)
        return tuple(n for n in mentioned if re.search(rf"(?<![\w/]){re.escape(n)}{suffix}(?![\w/])", message))

    return named("") or named(r"_\d+")  # The parser numbers the layers of some nodes.
