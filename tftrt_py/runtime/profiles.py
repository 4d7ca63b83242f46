"""Whether a profile covers a call, and a new profile for a call that none covers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord, InputRange, Profile, Range

_SHAPE_TENSOR_ELEMENTS = 64  # TensorRT's limit.


def covers(profile: Profile, inputs: Sequence[np.ndarray]) -> bool:
    """An empty profile belongs to a plan with fixed shapes, and covers them."""
    return all(
        _within(ranges.shape, array.shape) and (not ranges.values.max or _within(ranges.values, array.ravel().tolist()))
        for ranges, array in zip(profile.inputs, inputs, strict=False)
    )


def binds_values(profile: Profile) -> bool:
    return any(ranges.values.max for ranges in profile.inputs)


def profiles_to_build(record: EngineRecord, inputs: Sequence[np.ndarray]) -> list[Profile]:
    """The record's own profiles if one covers the call, or else one with room around the call."""
    if any(covers(profile, inputs) for profile in record.profiles):
        profiles = [Profile(inputs=profile.inputs) for profile in record.profiles]
    else:
        profiles = [_around(record, inputs)]
    for profile in profiles:
        for spec, ranges, array in zip(record.inputs, profile.inputs, inputs, strict=True):
            may_set_a_shape = array.dtype.kind == "i" and -1 not in spec.shape
            if may_set_a_shape and 0 < array.size <= _SHAPE_TENSOR_ELEMENTS and not ranges.values.max:
                values = array.ravel().tolist()
                ranges.values.CopyFrom(Range(min=values, opt=values, max=values))
    return profiles


def _around(record: EngineRecord, inputs: Sequence[np.ndarray]) -> Profile:
    known = record.profiles[0].inputs if record.profiles else [InputRange()] * len(inputs)
    profile = Profile()
    for spec, old, array in zip(record.inputs, known, inputs, strict=True):
        new = profile.inputs.add()
        lows, highs = old.shape.min or [1] * array.ndim, old.shape.max or [0] * array.ndim
        for size, declared, low, high in zip(array.shape, spec.shape, lows, highs, strict=True):
            # Axes that were in range shrink, or their product with the grown one could exhaust the GPU.
            grown = 2 * size if size > high else min(high, 4 * size)
            _extend(new.shape, *((min(low, size), size, grown) if declared < 0 else (size, size, size)))
        if old.values.max:
            for value, low, high in zip(array.ravel().tolist(), old.values.min, old.values.max, strict=True):
                _extend(new.values, min(low, value), value, max(2 * value, value) if value > high else high)
    return profile


def _extend(bounds: Range, low: int, best: int, high: int) -> None:
    bounds.min.append(low)
    bounds.opt.append(best)
    bounds.max.append(high)


def _within(bounds: Range, actual: Sequence[int]) -> bool:
    return all(low <= value <= high for low, value, high in zip(bounds.min, actual, bounds.max, strict=False))
