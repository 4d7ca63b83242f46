"""The ranges of shapes that a model's inputs are to be built for."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from tftrt_py.conversion.samples import Sample, input_key
from tftrt_py.errors import InvalidOption
from tftrt_py.graph.types import Shape, format_shape, shape_fits
from tftrt_py.options import Dims, Options, ShapeRange, suggest
from tftrt_py.tf.model import Input, Signature

DEFAULT_BATCH = (1, 8, 32)
DEFAULT_IMAGE_SIDE = (32, 224, 512)
DEFAULT_LENGTH = (1, 128, 512)

# TensorRT refuses a range that the model cannot serve, so narrower ones are tried in turn.
GENEROUS, UP_TO_SAMPLES, BATCH_ONLY, SAMPLES_ONLY = BREADTHS = range(4)

# By call, and then by input name.
Ranges = Mapping[str, Mapping[str, ShapeRange]]


def shape_range(declared: Shape, dtype: str, seen: Sequence[Dims], breadth: int) -> ShapeRange | None:
    """A range around the shapes that were seen, or a default one. None if not even the rank is known."""
    typical = collections.Counter(seen).most_common(1)[0][0] if seen else declared
    if typical is None:
        return None
    rank = len(typical)
    seen = [shape for shape in seen if len(shape) == rank]
    axes = []
    for axis in range(rank):
        fixed = declared[axis] if declared is not None else None
        if fixed is not None:
            axes.append((fixed, fixed, fixed))
        else:
            axes.append(_axis_range(axis, rank, dtype, [shape[axis] for shape in seen], typical[axis], breadth))
    low, best, high = (tuple(sizes[index] for sizes in axes) for index in range(3))
    return low, best, high


def _axis_range(
    axis: int, rank: int, dtype: str, sizes: list[int], best: int | None, breadth: int
) -> tuple[int, int, int]:
    is_image = rank >= 4 and axis > 0
    if best is None:
        low, best, high = DEFAULT_BATCH if axis == 0 else DEFAULT_IMAGE_SIDE if is_image else DEFAULT_LENGTH
        if breadth == SAMPLES_ONLY:
            return (1, 1, 1) if axis == 0 else (best, best, best)
        if axis == 0 or breadth == GENEROUS:
            return low, best, high
        return (low if breadth == UP_TO_SAMPLES else best), best, best
    low, high = min(sizes), max(sizes)
    # The last axis holds features or channels, which the weights fix, except in a tensor of tokens.
    is_features = axis == rank - 1 and axis > 0 and (rank > 2 or "float" in dtype)
    if axis == 0 and breadth < SAMPLES_ONLY:
        return min(low, 1), best, max(DEFAULT_BATCH[2], 2 * high)
    if is_features or breadth >= BATCH_ONLY:
        return low, best, high
    if is_image:
        return min(low, max(low // 4, 16)), best, 2 * high if breadth == GENEROUS else high
    return min(low, 1), best, max(DEFAULT_LENGTH[2], 2 * high) if breadth == GENEROUS else high


class InputRanges:
    def __init__(self, signatures: Sequence[Signature], samples: Iterable[Sample], options: Options) -> None:
        self._signatures, self._max_batch_size = signatures, options.max_batch_size
        self._seen: dict[str, list[Mapping[str, Dims]]] = collections.defaultdict(list)
        for sample in samples:
            self._seen[sample.signature.name].append(sample.shapes)
        self._given: dict[tuple[str, str], ShapeRange] = {}
        for name, bounds in options.shapes.items():
            self._give(name, bounds)

    def _give(self, name: str, bounds: ShapeRange) -> None:
        named = [(signature, key) for signature in self._signatures if (key := input_key(signature, name))]
        if not named:
            known = [key for signature in self._signatures for key in signature.inputs]
            raise InvalidOption(f"shapes names {name!r}, which is not an input.{suggest(name, known)}")
        fitting = [(s, key) for s, key in named if all(shape_fits(shape, s.inputs[key].shape) for shape in bounds)]
        if not fitting:
            signature, key = named[0]
            raise InvalidOption(
                f"The shapes of {name!r} run from {format_shape(bounds[0])} to {format_shape(bounds[2])}, but the "
                f"model takes {format_shape(signature.inputs[key].shape)}."
            )
        self._given.update(((signature.name, key), bounds) for signature, key in fitting)

    def at(self, breadth: int) -> Ranges:
        ranges: dict[str, dict[str, ShapeRange]] = {}
        for signature in self._signatures:
            ranges[signature.name] = {}
            for key, spec in signature.inputs.items():
                seen = [shapes[key] for shapes in self._seen[signature.name] if key in shapes]
                bounds = self._given.get((signature.name, key)) or self._around(spec, seen, breadth)
                if bounds is not None:
                    ranges[signature.name][key] = bounds
        return ranges

    def _around(self, spec: Input, seen: Sequence[Dims], breadth: int) -> ShapeRange | None:
        bounds, largest = shape_range(spec.shape, spec.dtype, seen, breadth), self._max_batch_size
        has_batch = bounds is not None and bounds[0] and (spec.shape is None or spec.shape[0] is None)
        if bounds is None or largest is None or not has_batch or breadth == SAMPLES_ONLY:
            return bounds
        low, best, high = bounds
        return low, (min(best[0], largest), *best[1:]), (largest, *high[1:])

    def typical(self) -> dict[str, dict[str, Dims]]:
        return corner(self.at(GENEROUS), 1)

    def exact(self) -> list[Ranges]:
        """One point for each distinct set of shapes among the samples."""
        base = self.at(SAMPLES_ONLY)
        points: dict[str, Ranges] = {}
        for name, seen in self._seen.items():
            for shapes in seen:
                exact = {key: (shape, shape, shape) for key, shape in shapes.items()}
                points[repr((name, shapes))] = {**base, name: {**base[name], **exact}}
        return list(points.values())


def corner(ranges: Ranges, index: int) -> dict[str, dict[str, Dims]]:
    """The min (0), opt (1) or max (2) shapes."""
    return {call: {key: bounds[index] for key, bounds in inputs.items()} for call, inputs in ranges.items()}
