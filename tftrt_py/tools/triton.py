"""A fully converted model as a model repository of Triton Inference Server."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf import text_encoding

from tftrt_py._proto.engine_pb2 import EngineRecord, Profile, Range, TensorSpec
from tftrt_py.conversion.steps import Progress
from tftrt_py.errors import InvalidOption
from tftrt_py.runtime import gpus
from tftrt_py.runtime.build import build_plan
from tftrt_py.runtime.bundle import write_onnx
from tftrt_py.runtime.check import generate_inputs
from tftrt_py.runtime.pack import Blobs
from tftrt_py.runtime.reference import compare, reference_engine, tolerance_of
from tftrt_py.tools.served_graph import VALID, find_wiring, served_engine
from tftrt_py.tools.stored import StoredModel

_NAME_CHARACTERS = "A-Za-z0-9_.-"
_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


def write_repository(
    folder: Path, model: StoredModel, kind: str, name: str | None, signature: str | None, progress: Progress
) -> list[str]:
    """Returns what the user should know about it."""
    kind = kind.strip().lower()
    if kind not in ("auto", "plan", "onnx"):
        raise InvalidOption(f"triton_model must be auto, plan or onnx, not {kind!r}.")
    if kind == "auto":
        kind = "plan" if gpus.installed_flavour() == "classic" else "onnx"
    name = name or re.sub(f"[^{_NAME_CHARACTERS}]", "_", model.path.stem).lstrip(".") or "model"
    if not re.fullmatch(rf"(?!\.)[{_NAME_CHARACTERS}]+", name):
        raise InvalidOption(f"The name {name!r} must be letters, digits, '_', '-' and '.', with no '.' first.")
    wiring = find_wiring(model, signature)
    progress("Checking whether requests can be batched")
    obstacle = _why_not_batched(wiring.record, model.blobs)
    record, blobs = served_engine(wiring, model.blobs, batched=not obstacle)
    record.profiles.extend(_widest_profile(wiring.record, batched=not obstacle))
    max_batch_size = 0 if obstacle else _largest_batch(record.profiles[0])

    version = folder / name / "1"
    version.mkdir(parents=True)
    notes = [f"The model {name!r} serves {wiring.signature!r}."]
    if kind == "plan":
        progress("Building the TensorRT plan")
        notes.append(_write_plan(version / "model.plan", record, blobs))
        backend = ['platform: "tensorrt_plan"']
    else:
        progress("Writing the ONNX model")
        (version / "model.onnx").mkdir()  # Triton's layout for a model with external weights.
        write_onnx(version / "model.onnx", record, blobs)
        notes.append("It is stored as ONNX. Triton's ONNX Runtime backend gives it to TensorRT.")
        backend = ['platform: "onnxruntime_onnx"', _accelerator(wiring.record.precision.precision)]
    lines = [f"name: {_quoted(name)}", *backend, *_interface(record, max_batch_size, is_plan=kind == "plan")]
    (folder / name / "config.pbtxt").write_text("\n".join(lines) + "\n", "utf-8")
    notes.append(
        f"Dynamic batching is off: {obstacle}." if obstacle else f"Dynamic batching is on, up to {max_batch_size}."
    )
    if wiring.record.has_validity_flag:
        notes.append(
            f"Clients must check the extra output {VALID}. False means that the other outputs are wrong: "
            "the batch has values, such as an index out of range, that only TensorFlow's own ops handle."
        )
    return notes


def _write_plan(path: Path, record: EngineRecord, blobs: Blobs) -> str:
    """Builds anew, because a plan's tensor names are fixed. The record takes the profile that was built."""
    plan, data = build_plan(record, blobs)
    path.write_bytes(data)
    del record.profiles[:]
    record.profiles.extend(plan.profiles)
    if plan.flavour == "rtx":
        return (
            f"Its plan is by TensorRT-RTX {plan.tensorrt_version}. Triton's stock backend uses classic "
            "TensorRT, which cannot load it: for that, pass --triton_model=onnx."
        )
    return f"Its plan needs a Triton with TensorRT {plan.tensorrt_version}, on a {plan.gpu_name}."


def _why_not_batched(record: EngineRecord, blobs: Blobs) -> str | None:
    """Triton joins requests along the first axis, which is right only if no example affects another."""
    if not record.profiles or any(spec.shape[:1] != [-1] for spec in (*record.inputs, *record.outputs)):
        return "not every input and output has a first dimension of any size"
    engine, inputs = reference_engine(record, blobs), generate_inputs(record, batch=3)
    try:
        runs = [engine.run([x[rows] for x in inputs]) for rows in (slice(3), slice(1), slice(1, 3))]
        valid = [outputs.pop() for outputs in runs if record.has_validity_flag]
    except Exception:  # ONNX Runtime's errors share no other base.
        valid = [np.array(False)]
    if not all(valid):
        return "the model rejects random inputs, so its examples could not be shown to be independent"
    together, first, rest = runs
    for whole, head, tail in zip(together, first, rest, strict=True):
        if (head.shape, tail.shape) != ((1, *whole.shape[1:]), (2, *whole.shape[1:])):
            return "an output does not have one row of a fixed size for each example"
    apart = [np.concatenate(parts) for parts in zip(first, rest, strict=True)]
    # The reference runs in the source's own precision.
    exact = EngineRecord(inputs=record.inputs, outputs=record.outputs)
    if not compare(apart, together).within(tolerance_of(exact)):
        return "an example's result depends on the others in its batch"
    return None


def _largest_batch(profile: Profile) -> int:
    return min((bounds.shape.max[0] for bounds in profile.inputs if bounds.shape.max), default=0)


def _widest_profile(record: EngineRecord, batched: bool) -> Iterator[Profile]:
    """Triton uses one profile, and sends it batches of every size up to the largest."""
    if record.profiles:
        profile = Profile(inputs=max(record.profiles, key=_largest_batch).inputs)
        for spec, bounds in zip(record.inputs, profile.inputs, strict=True):
            if batched:
                bounds.shape.min[0] = 1
            elif not spec.shape:
                bounds.shape.CopyFrom(Range(min=[1], opt=[1], max=[1]))
        yield profile


def _quoted(text: str) -> str:
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'


def _accelerator(precision: str) -> str:
    mode = precision.upper() if precision in ("fp16", "int8") else "FP32"
    return f"""optimization {{
  execution_accelerators {{
    gpu_execution_accelerator {{
      name: "tensorrt"
      parameters {{ key: "precision_mode" value: "{mode}" }}
    }}
  }}
}}"""


def _interface(record: EngineRecord, max_batch_size: int, is_plan: bool) -> Iterator[str]:
    def tensor(spec: TensorSpec) -> str:
        dims = list(spec.shape[1:] if max_batch_size else spec.shape)
        shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
        return f"name: {_quoted(spec.name)} data_type: TYPE_{_TYPES.get(spec.dtype, spec.dtype.upper())} {shape}"

    yield f"max_batch_size: {max_batch_size}"
    for index, spec in enumerate(record.inputs):
        sets_shape = is_plan and any(profile.inputs[index].values.max for profile in record.profiles)
        yield f"input {{ {tensor(spec)}{' is_shape_tensor: true' if sets_shape else ''} }}"
    for spec in record.outputs:
        yield f"output {{ {tensor(spec)} }}"
    if max_batch_size:
        yield "dynamic_batching {}"
