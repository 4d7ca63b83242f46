"""Seeded inputs for a model that came with no samples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.conversion.ranges import SAMPLES_ONLY, InputRanges
from tftrt_py.conversion.samples import Sample, bind_samples
from tftrt_py.errors import InvalidOption
from tftrt_py.graph.types import numpy_dtype, shape_fits
from tftrt_py.options import Dims, Options
from tftrt_py.tf.model import Input, Signature

_WORDS = ("the", "of", "and", "if", "return", "=", "1", "model", "x", "for")


def random_array(rng: np.random.Generator, dtype: str, shape: Dims) -> np.ndarray:
    """Integers other than bytes are 0 or 1, which any id, mask or index may be."""
    if dtype == "string":
        texts = [" ".join(rng.choice(_WORDS, 16)).encode() for _ in range(int(np.prod(shape)))]
        return np.array(texts, object).reshape(shape)
    if numpy_dtype(dtype).kind in "iub":
        return np.asarray(rng.integers(0, 256 if dtype == "uint8" else 2, shape), numpy_dtype(dtype))
    return np.asarray(rng.random(shape), numpy_dtype(dtype))


def random_samples(
    signatures: Sequence[Signature],
    records: Iterable[EngineRecord],
    options: Options,
    batch_size: int | None,
) -> list[Sample]:
    """One for each signature. Sizes that the model leaves open are those that its engines were built for."""
    if batch_size is not None and batch_size < 1:
        raise InvalidOption(f"batch_size must be at least 1, not {batch_size}.")
    built_for = {
        spec.source: tuple(bounds.shape.opt)
        for record in records
        for profile in record.profiles[:1]
        for spec, bounds in zip(record.inputs, profile.inputs, strict=True)
    }
    ranges = InputRanges(signatures, (), options).at(SAMPLES_ONLY)
    given = {name.removesuffix(":0") for name in options.shapes}

    def shape_of(signature: Signature, key: str, spec: Input) -> Dims:
        bounds = ranges[signature.name].get(key)
        if bounds and given & {key, spec.tensor.removesuffix(":0")}:
            return bounds[1]
        if key in built_for and shape_fits(built_for[key], spec.shape):
            shape = built_for[key]
        elif bounds:
            shape = bounds[1]
        else:
            raise InvalidOption(
                f"The rank of {key!r} is unknown, so no input can be made up. Pass --samples or --shapes."
            )
        is_batched = spec.shape[0] is None if spec.shape else len(shape) > 1
        return (batch_size or 1, *shape[1:]) if is_batched else shape

    rng, samples = np.random.default_rng(0), []
    for signature in signatures:
        feed = {
            key: random_array(rng, spec.dtype, shape_of(signature, key, spec))
            for key, spec in signature.inputs.items()
            if not spec.optional
        }
        samples += bind_samples([feed], [signature])
    return samples
