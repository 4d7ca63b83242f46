"""Sample inputs: reading them, fitting them to signatures, and keeping any number of them."""

from __future__ import annotations

import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tftrt_py.errors import InvalidOption
from tftrt_py.graph.types import format_shape, numpy_dtype, shape_fits
from tftrt_py.options import Dims, suggest
from tftrt_py.tf.model import Feed, Input, Signature

_IN_MEMORY_BYTES = 64 << 20


class Spool(Sequence[list[np.ndarray]]):
    """A list of lists of arrays that moves to a temporary file, so that memory stays flat in its length."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 - lives as long as this does
        # Strings stay as they are. Anything else is (offset, dtype, shape).
        self._items: list[list[Any]] = []

    def append(self, arrays: Iterable[np.ndarray]) -> None:
        item: list[Any] = []
        for array in arrays:
            if array.dtype == object:
                item.append(array)
            else:
                item.append((self._file.seek(0, os.SEEK_END), array.dtype, array.shape))
                self._file.write(array.tobytes())
        self._items.append(item)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return [self._read(*entry) if isinstance(entry, tuple) else entry for entry in self._items[index]]

    def _read(self, offset: int, dtype: np.dtype, shape: Dims) -> np.ndarray:
        self._file.seek(offset)
        return np.frombuffer(self._file.read(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

    def __del__(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Sample:
    """One call of one signature."""

    number: int  # Counted from 1, as the user gave them.
    signature: Signature
    shapes: Mapping[str, Dims]
    _spool: Spool
    _index: int

    @property
    def feed(self) -> Feed:
        return dict(zip(self.shapes, self._spool[self._index], strict=True))


def load_sample(path: Path) -> dict[str, np.ndarray] | np.ndarray:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            # What np.savez calls an array that was given no name.
            return loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded)
    except OSError as error:
        raise InvalidOption(f"Cannot read the sample {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InvalidOption(
            f"The sample {path} is not a .npz or .npy file of plain arrays. Write it with np.savez(path, NAME=array), "
            "with strings as dtype 'S', since pickled objects are not read."
        ) from None


def _each(samples: Any) -> Iterator[Any]:
    samples = samples() if callable(samples) else samples
    if not isinstance(samples, Iterable | os.PathLike | None):
        raise InvalidOption(f"samples must be an iterable of {{input name: array}}, not {type(samples).__name__}.")
    single = isinstance(samples, str | os.PathLike | Mapping) or hasattr(samples, "shape")
    items: Any = [samples] if single else () if samples is None else samples
    for sample in items:
        yield load_sample(Path(sample)) if isinstance(sample, str | os.PathLike) else sample


def input_key(signature: Signature, name: str) -> str | None:
    """The signature's name for an input, which may also be given as its tensor, with or without ":0"."""
    for key in (name, name.removesuffix(":0")):
        if key in signature.inputs:
            return key
    return next((key for key, spec in signature.inputs.items() if spec.tensor in (name, f"{name}:0")), None)


def _required(signature: Signature) -> list[str]:
    return [key for key, spec in signature.inputs.items() if not spec.optional]


def _named(sample: Any, signature: Signature) -> dict[str, Any] | None:
    """The sample's values under the signature's names, if it has all that the signature needs."""
    required = _required(signature)
    if not isinstance(sample, Mapping):
        values = list(sample) if isinstance(sample, tuple | list) else [sample]
        return dict(zip(required, values, strict=True)) if len(values) == len(required) else None
    named = {key: value for name, value in sample.items() if (key := input_key(signature, str(name)))}
    return named if set(required) <= set(named) and (named or not sample) else None


def _fitted(value: Any, key: str, spec: Input, number: int) -> np.ndarray:
    try:
        array, dtype = np.asarray(value), numpy_dtype(spec.dtype)
    except ValueError:
        raise InvalidOption(f"Sample {number} gives {key!r} with rows of unequal length.") from None
    if spec.dtype == "string":
        fits = array.dtype.kind in "SUO"
    elif dtype.kind in "iub":
        # A whole number may come in any type that holds it exactly.
        fits = array.dtype.kind in "iub" and bool(np.array_equal(array.astype(dtype), array))
    else:
        fits = array.dtype.kind in ("iufVc" if dtype.kind == "c" else "iuf") or array.dtype.name == "bfloat16"
    if not fits:
        raise InvalidOption(f"Sample {number} gives {key!r} as {array.dtype}, but the model takes {spec.dtype}.")
    if not shape_fits(array.shape, spec.shape):
        hint = " Add the batch dimension." if shape_fits((1, *array.shape), spec.shape) else ""
        raise InvalidOption(
            f"Sample {number} gives {key!r} the shape {format_shape(array.shape)}, but the model takes "
            f"{format_shape(spec.shape)}.{hint}"
        )
    return array.astype(dtype, copy=False)


def bind_samples(samples: Any, signatures: Sequence[Signature]) -> list[Sample]:
    """A sample serves each signature whose inputs it names and fits. It may also be a file, an array or a tuple."""
    spool = Spool()
    bound: list[Sample] = []
    for number, sample in enumerate(_each(samples), start=1):
        for name in sample if isinstance(sample, Mapping) else ():
            if not any(input_key(signature, str(name)) for signature in signatures):
                known = [key for signature in signatures for key in signature.inputs]
                raise InvalidOption(
                    f"Sample {number} names {name!r}, which is not an input.{suggest(str(name), known)} "
                    f"{_inputs_of(signatures)}"
                )
        misfit, count = InvalidOption(f"Sample {number} lacks an input. {_inputs_of(signatures)}"), len(bound)
        for signature in reversed(signatures):
            if (named := _named(sample, signature)) is None:
                continue
            try:
                feed = {key: _fitted(value, key, signature.inputs[key], number) for key, value in named.items()}
            except InvalidOption as error:
                misfit = error
                continue
            spool.append(feed.values())
            shapes = {key: array.shape for key, array in feed.items()}
            bound.insert(count, Sample(number, signature, shapes, spool, len(spool) - 1))
        if len(bound) == count:
            raise misfit
    return bound


def _inputs_of(signatures: Sequence[Signature]) -> str:
    described = (
        ", ".join(f"{key} ({s.inputs[key].dtype} {format_shape(s.inputs[key].shape)})" for key in _required(s))
        for s in signatures
    )
    return f"The model takes: {'; or '.join(dict.fromkeys(text or 'no inputs' for text in described))}."
