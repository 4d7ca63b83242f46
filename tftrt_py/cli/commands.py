"""The subcommands: their flags, and the Python function behind each. Nothing here loads TensorFlow early."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tftrt_py
from tftrt_py.cli.flags import Command, Flag, option_flags
from tftrt_py.cli.process import progress, start_tensorflow
from tftrt_py.errors import InvalidOption
from tftrt_py.options import BACKENDS, PRECISIONS


def _calls(name: str, *, builds: bool = False, reports_progress: bool = True) -> Callable[..., Any]:
    """Runs the package's function of that name."""

    def run(**given: Any) -> Any:
        if builds and given.get("backend") != "cpu":
            from tftrt_py.runtime.build import warm_builder

            warm_builder()  # It starts while TensorFlow loads.
        start_tensorflow()
        return getattr(tftrt_py, name)(**given, **({"progress": progress} if reports_progress else {}))

    return run


def _convert(convert_tf1_model: bool = False, **given: Any) -> Any:
    """`convert_tf1_model` changes nothing: a SavedModel of either kind is converted as what it is."""
    if given.get("min_speedup") is None and "tensorflow" not in sys.modules:
        # oneDNN's own allocator is a little faster, but keeps the original's weights to the end.
        os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    return _calls("convert", builds=True)(**given)


@dataclass
class _Restored:
    output: str

    def to_dict(self) -> dict[str, str]:
        return {"output": self.output}

    def __str__(self) -> str:
        return f"Wrote {self.output}, which stock TensorFlow loads without tftrt."


def _restore(**given: Any) -> _Restored:
    _calls("restore", reports_progress=False)(**given)
    return _Restored(given["output"])


def _plan(html: str | None = None, **given: Any) -> Any:
    explanation = _calls("explain")(**given)
    if html:
        Path(html).write_text(explanation.to_html(), "utf-8")
    return explanation


def _doctor() -> Any:
    with contextlib.suppress(Exception):  # The doctor meets the same error, and reports it.
        start_tensorflow()
    return tftrt_py.doctor()


def _optimize(outputs: tuple[str, ...] = (), optimizers: tuple[str, ...] | None = None, **given: Any) -> Any:
    if "rewriter_config" in given:
        given["rewriter_config"] = _read_rewriter_config(Path(given["rewriter_config"]))
    return _calls("optimize_file", reports_progress=False)(fetches=outputs, optimizers=optimizers, **given)


def _read_rewriter_config(path: Path) -> Any:
    start_tensorflow()
    from google.protobuf import text_format
    from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

    try:
        return text_format.Parse(path.read_text("utf-8-sig"), RewriterConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InvalidOption(f"{path} is not a RewriterConfig in text form: {error}") from None


_MODEL = Flag("input", "str", "PATH", "a SavedModel folder, a .pb or a .pbtxt")
_CONVERTED = Flag("input", "str", "PATH", "a converted model")
_OUTPUT = Flag("output", "str", "PATH", "where to write a model of the same kind")
_OVERWRITE = Flag("overwrite", "bool", help="replace the output if it exists")
_SAMPLES = Flag("samples", "tuple", "A.npz,B.npz", "typical inputs, each from np.savez(path, NAME=array)")
_REPORT = [
    Flag("report", "str", "FILE", "also write the report as JSON"),
    Flag("json", "bool", help="print the report as JSON"),
]
_TAGS = {"tags": ("TAG,...", "the MetaGraph of a SavedModel (serve)")}
_OP_LIBRARY = {"op_library": ("FILE.so", "a library of custom ops that the model needs")}
_PRECISION = {"precision": (PRECISIONS[0], " | ".join(PRECISIONS))}
_BACKEND = {"backend": (BACKENDS[0], "auto: build TensorRT plans if possible | tensorrt: or fail | cpu: no plans")}
_OUTPUTS = {"outputs": ("NAME,...", "the outputs of a GraphDef (found from the graph)")}
_SEGMENTS = {
    "shapes": ("NAME:MIN:OPT:MAX", "the range of an input, as in x:1x64:8x64:32x64 (around the samples)"),
    **_OUTPUTS,
    "exclude_nodes": ("GLOB,...", "nodes to leave in TensorFlow"),
    "exclude_ops": ("OP,...", "op types to leave in TensorFlow"),
    "minimum_segment_size": ("N", "the fewest nodes in an engine (3, and enough work to pay for a call)"),
    "require_full_conversion": ("", "fail unless every node converts"),
}
_PAIR = [
    Flag("original", "str", "PATH", "the model as it was"),
    Flag("converted", "str", "PATH", "what `tftrt convert` made of it"),
    Flag("samples", "tuple", "A.npz,B.npz", "the inputs to run (seeded random ones)"),
    Flag("batch_size", "int", "N", "the batch size of random inputs (1)"),
    *option_flags(
        {
            "shapes": ("NAME:SHAPE", "the shape of a random input, as in x:1x64"),
            "signatures": ("NAME,...", "the signatures to run"),
            **_TAGS,
            "inputs": ("NAME,...", "the inputs of a GraphDef (its placeholders)"),
            **_OUTPUTS,
            **_OP_LIBRARY,
        },
        others=False,
    ),
]
# So that a line written for `convert` serves for `verify` and `bench` too.
_PAIR_ALIASES = {"input": "original", "output": "converted"}

_COMMANDS = [
    Command(
        "demo",
        "Export a ResNet-50, convert it, and compare it with stock TensorFlow. Downloads nothing.",
        _calls("demo", builds=True),
        [
            Flag("output", "str", "DIR", "keep both models and the sample in this new folder"),
            _OVERWRITE,
            *option_flags(_PRECISION | _BACKEND, others=False),
            *_REPORT,
        ],
    ),
    Command(
        "convert",
        "Write a copy of a model whose heavy parts run in TensorRT engines.",
        _convert,
        [
            _MODEL,
            _OUTPUT,
            _SAMPLES,
            *option_flags(_PRECISION | _BACKEND | _SEGMENTS, others=True),
            _OVERWRITE,
            *_REPORT,
            Flag("convert_tf1_model", "bool"),
        ],
        paths=("input", "output"),
        aliases={
            "dir": "input",
            "output_dir": "output",
            "tag_set": "tags",
            "precision_mode": "precision",
            "max_workspace_size_bytes": "workspace_bytes",
        },
        footer="saved_model_cli's form works too:\n"
        "  tftrt convert --dir D --output_dir O --tag_set serve tensorrt --precision_mode FP16",
    ),
    Command(
        "plan",
        "Show what would convert, why the rest would not, and what would help. Builds nothing.",
        _plan,
        [
            _MODEL,
            _SAMPLES,
            Flag("html", "str", "FILE", "write a page with a picture of the partition"),
            Flag("compare", "bool", help="compare the three segmenters"),
            *option_flags(_SEGMENTS, others=True),
            *_REPORT,
        ],
        paths=("input",),
    ),
    Command(
        "optimize",
        "Run a list of graph passes, of which TensorRT may be one, as Grappler would.",
        _optimize,
        [
            Flag("input", "str", "PATH", "a GraphDef: a .pb or a .pbtxt"),
            _OUTPUT,
            _SAMPLES,
            Flag("optimizers", "tuple", "PASS,...", "the passes, in order (inline,prune,fold,tensorrt)"),
            Flag("rewriter_config", "str", "FILE.pbtxt", "take the passes from a RewriterConfig"),
            *option_flags({"outputs": ("NAME,...", "the fetches"), **_PRECISION, **_BACKEND}, others=True),
            _OVERWRITE,
            *_REPORT,
        ],
        paths=("input", "output"),
    ),
    Command(
        "inspect",
        "List the engines of a converted model, and say whether they can run here.",
        _calls("inspect", reports_progress=False),
        [_CONVERTED, *option_flags(_TAGS, others=False), *_REPORT],
        paths=("input",),
    ),
    Command(
        "verify",
        "Compare each output with the original's. Fails on a difference, and on a fallback.",
        _calls("verify"),
        [*_PAIR, Flag("tolerance", "float", "X", "the relative L2 error to allow (by precision)"), *_REPORT],
        paths=("original", "converted"),
        aliases=_PAIR_ALIASES,
    ),
    Command(
        "bench",
        "Time the converted model beside the original. Fails on a fallback.",
        _calls("bench"),
        [*_PAIR, Flag("seconds", "float", "X", "how long to time each set of input shapes (5)"), *_REPORT],
        paths=("original", "converted"),
        aliases=_PAIR_ALIASES,
    ),
    Command(
        "restore",
        "Turn a model converted by tftrt, or by the old TF-TRT, back into a plain one.",
        _restore,
        [_CONVERTED, _OUTPUT, *option_flags(_TAGS | _OP_LIBRARY, others=False), _OVERWRITE, *_REPORT],
        paths=("input", "output"),
    ),
    Command(
        "export",
        "Write the engines out of a converted model, for trtexec, C++ or Triton.",
        _calls("export"),
        [
            _CONVERTED,
            Flag("output", "str", "DIR", "the folder to write"),
            Flag("format", "str", "bundle", "bundle: plans, ONNX and a manifest | triton: a model repository"),
            Flag("weights", "bool", help="--noweights: a small bundle that draws its weights from a seed"),
            Flag(
                "triton_model",
                "str",
                "auto",
                "onnx | plan | auto: a plan where classic TensorRT can build one",
            ),
            Flag("name", "str", "NAME", "the model's name in Triton (the input's)"),
            Flag("signature", "str", "NAME", "the signature that Triton serves (serving_default)"),
            *option_flags(_TAGS, others=False),
            _OVERWRITE,
            *_REPORT,
        ],
        paths=("input", "output"),
    ),
    Command(
        "doctor",
        "Show the versions, the GPU, what builds and runs here, and how to get what is missing.",
        _doctor,
        _REPORT,
    ),
]
COMMANDS = {command.name: command for command in _COMMANDS}
