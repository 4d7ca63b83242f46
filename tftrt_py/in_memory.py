"""Converts a Keras model or a tf.function that is already in the process."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.util import nest

from tftrt_py import api
from tftrt_py.errors import InvalidOption
from tftrt_py.loading import load


class Accelerated:
    """Call it as you called the original. `report` says what was converted, and `model` is the loaded SavedModel."""

    def __init__(self, model: Any, specs: Any, names: list[str], report: Any, folder: object) -> None:
        self.model, self.report = model, report
        self._specs, self._names, self._folder = specs, names[: len(specs)], folder

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if "training" not in self._names and named.pop("training", False):
            raise InvalidOption("An accelerated model runs only with training=False.")
        wanted = self._names[len(arguments) :]
        if sorted(named) != sorted(wanted):
            raise TypeError(f"The accelerated model takes the arguments {self._names}.")
        values = _flattened(self._specs, (*arguments, *(named[name] for name in wanted)))
        return self.model.serve(*map(_to_tensor, values, tf.nest.flatten(self._specs)))


def _to_tensor(value: Any, spec: tf.TensorSpec) -> tf.Tensor:
    # Keras takes float64 for a float32 input.
    if tf.is_tensor(value) and value.dtype.is_floating and spec.dtype.is_floating:
        return tf.cast(value, spec.dtype)
    return tf.convert_to_tensor(value, spec.dtype)


def _is_keras(model: Any) -> bool:
    return hasattr(model, "layers")


def _flattened(specs: Any, arguments: tuple[Any, ...]) -> list[Any]:
    try:
        return nest.flatten_up_to(specs, arguments, check_types=False)
    except (TypeError, ValueError):
        raise InvalidOption(f"The arguments do not have the structure that the model takes: {specs}.") from None


def _signature_of(model: Any, samples: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """The model's own, or else the samples', with the batch and whatever varies among them left open."""
    if getattr(model, "input_signature", None) is not None:
        return tuple(model.input_signature)
    if _is_keras(model) and getattr(model, "inputs", None):
        inputs = getattr(model, "input", model.inputs[0])
        if samples and isinstance(samples[0][0], Mapping) and not isinstance(inputs, Mapping):
            inputs = {tensor.name: tensor for tensor in model.inputs}
        return (tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), inputs),)
    if not samples:
        raise InvalidOption("The model does not state its inputs. Pass samples or input_signature.")

    def spec(*values: Any) -> tf.TensorSpec:
        arrays = [np.asarray(value) for value in values]
        sizes = zip(*(array.shape for array in arrays), strict=False)
        shape = [seen[0] if axis and len(set(seen)) == 1 else None for axis, seen in enumerate(sizes)]
        is_double = arrays[0].dtype == np.float64 and not tf.is_tensor(values[0])
        return tf.TensorSpec(shape, np.float32 if is_double else tf.convert_to_tensor(values[0]).dtype)

    return tf.nest.map_structure(spec, *samples)


def accelerate(
    model: Callable[..., Any],
    samples: Any = None,
    *,
    input_signature: Any = None,
    output: api.PathLike | None = None,
    **options: Any,
) -> Accelerated:
    """A converted copy of a Keras model or a tf.function, with its weights as they are now.

    Each sample is one argument, or for a function a tuple of them. With `output`, the SavedModel is kept there.
    """
    is_single = isinstance(samples, Mapping) or hasattr(samples, "shape")
    samples = [samples] if is_single else list(samples or ())
    # A Keras model takes all of its inputs as one argument.
    samples = [s if isinstance(s, tuple) and not _is_keras(model) else (s,) for s in samples]
    specs = _signature_of(model, samples) if input_signature is None else tuple(input_signature)
    flat = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(tf.nest.flatten(specs))]
    keywords = {"training": False} if _is_keras(model) else {}

    module = tf.Module()
    module.serve = tf.function(
        lambda *x: model(*tf.nest.pack_sequence_as(specs, list(x)), **keywords), input_signature=flat
    )
    # Tracking the model itself would store a Keras model's weights twice.
    module.weights = list(module.serve.get_concrete_function().variables)
    if isinstance(model, tf.__internal__.tracking.Trackable):
        parts = tf.train.TrackableView(model).descendants()
        module.tables = [part for part in parts if isinstance(part, tf.saved_model.experimental.TrackableResource)]
    signature = tf.function(lambda *x: dict(_numbered(tf.nest.flatten(module.serve(*x)))), input_signature=flat)

    folder = tempfile.TemporaryDirectory(prefix="tftrt-")
    target = Path(folder.name, "model") if output is None else output
    feeds = ({spec.name: v for spec, v in zip(flat, _flattened(specs, s), strict=True)} for s in samples)
    with tempfile.TemporaryDirectory(prefix="tftrt-") as source:
        tf.saved_model.save(module, source, signatures=signature.get_concrete_function())
        report = api.convert(source, target, samples=feeds, **options)
    names = ["inputs"] if _is_keras(model) else list(inspect.signature(model).parameters)
    return Accelerated(load(target), specs, names, report, folder)


def _numbered(outputs: list[Any]) -> list[tuple[str, Any]]:
    return [(f"output_{index}", output) for index, output in enumerate(outputs) if output is not None]
