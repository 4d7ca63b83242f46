"""Takes the engines out of a converted model, for use without TensorFlow."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from tftrt_py.api import Names, PathLike, silent
from tftrt_py.conversion.report import megabytes, plural, printable
from tftrt_py.conversion.steps import Progress
from tftrt_py.errors import InvalidOption
from tftrt_py.options import Options
from tftrt_py.runtime.bundle import write_bundle
from tftrt_py.tf.files import absolute
from tftrt_py.tf.output import staged
from tftrt_py.tools.stored import StoredModel
from tftrt_py.tools.text import Findings
from tftrt_py.tools.triton import write_repository


@dataclass
class Export(Findings):
    output: str
    format: str
    files: dict[str, int]  # Each file's size in bytes.
    notes: list[str]
    command: str  # That runs what was written.

    def __str__(self) -> str:
        size = f"{plural(len(self.files), 'file')}, {megabytes(sum(self.files.values()))}"
        lines = [f"Wrote {self.output} ({size}).", *self.notes, f"To run it: {self.command}"]
        return "\n".join(map(printable, lines))


def export(
    input: PathLike,
    output: PathLike,
    format: str = "bundle",
    *,
    weights: bool = True,
    triton_model: str | None = None,
    name: str | None = None,
    signature: str | None = None,
    tags: Names = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Export:
    """Writes a bundle or a Triton model repository. See docs/tools.md."""
    format = format.strip().lower()
    if format not in ("bundle", "triton"):
        raise InvalidOption(f"format must be bundle or triton, not {format!r}.")
    if format == "triton" and not weights:
        raise InvalidOption("Triton needs the weights. --noweights is for a bundle.")
    if format == "bundle" and (triton_model or name or signature):
        raise InvalidOption("triton_model, name and signature are for --format=triton.")
    model, target = StoredModel(input, Options.of(tags=tags).tags), absolute(output)
    model.require_engines()
    with staged(target, model.path, overwrite) as draft:
        if format == "triton":
            notes = write_repository(draft, model, triton_model or "auto", name, signature, progress)
            command = ["tritonserver", f"--model-repository={target}"]
        else:
            progress("Writing the bundle")
            write_bundle(draft, model.records.values(), model.blobs, weights=weights)
            notes = [_bundle_note(model, weights)]
            command = ["python", "-m", "tftrt_py.runtime", str(target)]
        files = {str(p.relative_to(draft)): p.stat().st_size for p in sorted(draft.rglob("*")) if p.is_file()}
    return Export(str(target), format, files, notes, shlex.join(command))


def _bundle_note(model: StoredModel, weights: bool) -> str:
    engines = plural(len(model.records), "engine")
    if not weights:
        return f"It has {engines} with weights drawn from a seed, and no plans. Their answers mean nothing."
    plans = plural(sum(len(record.plans) for record in model.records.values()), "TensorRT plan")
    return f"It has {engines} as ONNX, and {plans}. manifest.json describes them."
