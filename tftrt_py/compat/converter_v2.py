"""TrtGraphConverterV2, over `convert`."""

from __future__ import annotations

import os
import shutil
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_py import api
from tftrt_py.compat.parameters import (
    DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    TrtConversionParams,
    TrtPrecisionMode,
    no_effect,
    show_detailed_report,
    to_options,
)
from tftrt_py.conversion.report import Report, printable
from tftrt_py.conversion.samples import Spool
from tftrt_py.errors import InvalidOption
from tftrt_py.loading import load
from tftrt_py.options import Options
from tftrt_py.tf.files import SAVED_MODEL_FILES, absolute
from tftrt_py.tf.output import staged

InputFn = Callable[[], Iterable[Any]]

_SAVED_MODEL_ENTRIES = {
    *SAVED_MODEL_FILES,
    "fingerprint.pb",
    "keras_metadata.pb",
    "variables",
    "assets",
    "assets.extra",
    "debug",
}


class Recording:
    """What an input function yielded, kept so that it can be read more than once."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._spool = Spool()
        self._names: list[list[str] | None] = []
        for item in items:
            is_named = isinstance(item, Mapping)
            values = item.values() if is_named else item if isinstance(item, tuple | list) else [item]
            self._names.append([getattr(key, "name", key) for key in item] if is_named else None)
            self._spool.append(map(np.asarray, values))

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        for names, arrays in zip(self._names, self._spool, strict=True):
            yield tuple(arrays) if names is None else dict(zip(names, arrays, strict=True))


def may_replace(path: Path) -> bool:
    """TF-TRT saved into an empty folder or over an earlier model. Nothing else of the user's is replaced."""
    if not os.path.lexists(path):
        return False
    entries = {entry.name for entry in path.iterdir()} if path.is_dir() else {path.name}
    if not path.is_dir() or (entries and not (entries <= _SAVED_MODEL_ENTRIES and entries & set(SAVED_MODEL_FILES))):
        raise InvalidOption(f"{path} exists and holds more than a SavedModel. Choose another folder.")
    return True


class ConvertedFunction:
    """The converted signature. It takes its inputs by name, or in the order of their names."""

    def __init__(self, model: Any, key: str, folder: object) -> None:
        self._function = model.signatures[key]
        self._specs = dict(sorted(self._function.structured_input_signature[1].items()))
        self._kept_alive = model, folder

    def __call__(self, *values: Any, **named: Any) -> Any:
        if len(values) > len(self._specs):
            raise TypeError(f"The function takes {list(self._specs)}, but got {len(values)} arguments.")
        given = dict(zip(self._specs, values, strict=False)) | named
        hints = {name: spec.dtype for name, spec in self._specs.items()}
        return self._function(**{k: tf.convert_to_tensor(v, dtype_hint=hints.get(k)) for k, v in given.items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


class TrtGraphConverterV2:
    """Converts a SavedModel. docs/migration.md says what each parameter does now."""

    def __init__(
        self,
        input_saved_model_dir: str | os.PathLike[str] | None = None,
        input_saved_model_tags: Iterable[str] | None = None,
        input_saved_model_signature_key: str | None = None,
        use_dynamic_shape: bool | None = None,
        dynamic_shape_profile_strategy: str | None = None,
        max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
        precision_mode: str = TrtPrecisionMode.FP32,
        minimum_segment_size: int = 3,
        maximum_cached_engines: int = 1,
        use_calibration: bool = True,
        allow_build_at_runtime: bool = True,
        conversion_params: TrtConversionParams | None = None,
    ) -> None:
        if input_saved_model_dir is None:
            raise InvalidOption("input_saved_model_dir must name a SavedModel.")
        params = conversion_params or TrtConversionParams(
            max_workspace_size_bytes,
            precision_mode,
            minimum_segment_size,
            maximum_cached_engines,
            use_calibration,
            allow_build_at_runtime,
        )
        more = {"use_dynamic_shape": use_dynamic_shape, "profile_strategy": dynamic_shape_profile_strategy}
        self._source = absolute(input_saved_model_dir)
        self._key = input_saved_model_signature_key or "serving_default"
        self._options: dict[str, Any] = to_options(params._asdict() | more) | {
            "tags": input_saved_model_tags,
            "signatures": [self._key],
        }
        self._is_int8 = Options.of(**self._options).precision == "int8"
        self._calibrates = self._is_int8 and params.use_calibration
        self._calibration, self._build_inputs = Recording(), Recording()
        self._folder = tempfile.TemporaryDirectory(prefix="tftrt-")
        self._converted: Path | None = None
        self.report = Report()

    def _run(self, **overrides: Any) -> Path:
        path = Path(tempfile.mkdtemp(dir=self._folder.name), "model")
        # Build inputs are often zeros, which say nothing about the ranges of a lower precision.
        checks_build_inputs = Options.of(**self._options).precision == "fp32"
        self.report = api.convert(
            self._source,
            path,
            samples=self._calibration or (self._build_inputs if checks_build_inputs else None),
            shape_samples=self._build_inputs,
            **self._options | overrides,
        )
        return path

    def _require_converted(self, method: str) -> Path:
        if self._converted is None:
            raise RuntimeError(f"Call convert() before {method}().")
        return self._converted

    def convert(self, calibration_input_fn: InputFn | None = None) -> ConvertedFunction:
        if self._calibrates and calibration_input_fn is None:
            raise InvalidOption(
                "INT8 needs calibration_input_fn. For a model trained with fake-quant ops, pass use_calibration=False."
            )
        if calibration_input_fn is not None:
            self._calibration = Recording(calibration_input_fn())
        # The strategies describe the inputs of build(), of which there are none yet.
        self._converted = self._run(profile_strategy=None)
        show_detailed_report(self.report)
        return ConvertedFunction(load(self._converted, self._options["tags"]), self._key, self._folder)

    def build(self, input_fn: InputFn) -> None:
        """Builds the plans again, for the shapes that `input_fn` yields."""
        self._require_converted("build")
        self._build_inputs = Recording(input_fn())
        if not self._build_inputs:
            raise InvalidOption("input_fn yielded no inputs.")
        self._converted = self._run()

    def save(
        self,
        output_saved_model_dir: str | os.PathLike[str],
        save_gpu_specific_engines: bool = True,
        options: Any = None,
    ) -> None:
        converted, target = self._require_converted("save"), absolute(output_saved_model_dir)
        if options is not None:
            no_effect("options", "the model is written from its protos, not by tf.saved_model.save")
        with staged(target, self._source, may_replace(target)) as draft:
            shutil.copytree(converted if save_gpu_specific_engines else self._run(backend="cpu"), draft)

    def summary(
        self, line_length: int = 160, detailed: bool = True, print_fn: Callable[[str], Any] | None = None
    ) -> None:
        self._require_converted("summary")
        lines = str(self.report).splitlines()
        for engine in self.report.engines if detailed else ():
            lines += [
                f"Nodes of {engine.name}:",
                *textwrap.wrap(
                    printable(", ".join(engine.nodes)),
                    line_length,
                    initial_indent="  ",
                    subsequent_indent="  ",
                ),
            ]
        for line in lines:
            for part in textwrap.wrap(line, line_length, subsequent_indent="      ", drop_whitespace=False):
                (print_fn or print)(part)
