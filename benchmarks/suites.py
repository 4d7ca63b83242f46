"""What each suite runs. Nothing here loads TensorFlow: all work is in child processes."""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.process import ROOT, Failed, Row, isolated, run_module

Jobs = Iterator[tuple[str, Callable[[], Row]]]

# A function of benchmarks.models, and its arguments after the path.
OWN_MODELS: dict[str, tuple[Any, ...]] = {
    "densenet121": ("application", "DenseNet121"),
    "inceptionv3": ("application", "InceptionV3"),
    "mobilenetv3small": ("application", "MobileNetV3Small"),
    "nasnetmobile": ("application", "NASNetMobile"),
    **{name: (name,) for name in ("conv1d_audio", "encoder_text", "lstm_text", "unet")},
}
SCALING_MODELS: dict[str, tuple[Any, ...]] = {
    "nodes_4.pb": ("residual_chain", 4),
    "nodes_6400.pb": ("residual_chain", 6_400),
    "nodes_64000.pb": ("residual_chain", 64_000),
    "weights_40": ("dense", 10, 1_000),
    "weights_400": ("dense", 10, 3_162),
    "segments_20": ("dense", 20, 64, True),
    "segments_200": ("dense", 200, 64, True),
}
SCALING_FLAGS = ("--exclude_ops=Softsign", "--minimum_segment_size=3")


def sample_of(model: Path) -> Path:
    return model.with_name(f"{name_of(model)}.npz")


def name_of(model: Path) -> str:
    return model.name.removesuffix(".pb")


def files_of(model: Path) -> list[Path]:
    return sorted(path for path in (model, *model.rglob("*")) if path.is_file())


def size_of(model: Path) -> int:
    return sum(path.stat().st_size for path in files_of(model))


@functools.cache
def source_digest() -> str:
    sources = sorted((ROOT / "tftrt_py").rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def attempt(work: Callable[[], Row]) -> Row:
    try:
        return work()
    except Failed as error:
        return {"failed": "fails", "detail": str(error)}


@dataclass(frozen=True)
class Suites:
    """Each suite is a method that yields named jobs."""

    folder: Path | None
    corpus: Path | None
    work: Path
    only: list[str]
    skip: list[str]
    seconds: float

    def inference(self) -> Jobs:
        for model in self._given() + self._chosen([self.work / "models" / name for name in OWN_MODELS]):
            yield name_of(model), functools.partial(self._infer, model)

    def conversion(self) -> Jobs:
        for model in self._given():
            yield name_of(model), functools.partial(self._convert_both, model)

    def scaling(self) -> Jobs:
        for model in self._chosen([self.work / "models" / name for name in SCALING_MODELS]):
            yield name_of(model), functools.partial(self._scale, model)

    def serving(self) -> Jobs:
        if not self.only or "overheads" in self.only:
            yield "overheads", lambda: isolated("serving", "overheads", self._room("serving"), self.seconds)
        by_size = sorted(self._given(), key=size_of)
        for model in by_size if self.only else dict.fromkeys(by_size[:: max(1, (len(by_size) - 1) // 2)]):
            yield name_of(model), functools.partial(self._serve, model)

    def real(self) -> Jobs:
        for folder in self._chosen([p.parent for p in self.corpus.rglob("case.json")] if self.corpus else []):
            if (case := json.loads((folder / "case.json").read_text()))["group"] == "real":
                arguments = ("inference", "measure_case", folder, case, self.seconds / 4)
                yield folder.name, functools.partial(isolated, *arguments)

    def _chosen(self, models: list[Path]) -> list[Path]:
        return sorted(model for model in models if not self.only or name_of(model) in self.only)

    def _given(self) -> list[Path]:
        found = [*self.folder.glob("*.pb"), *filter(Path.is_dir, self.folder.iterdir())] if self.folder else []
        return self._chosen([model for model in found if sample_of(model).exists()])

    def _room(self, name: str) -> Path:
        (room := self.work / name).mkdir(parents=True, exist_ok=True)
        return room

    def _export(self, model: Path, function: str, *arguments: object) -> None:
        if not sample_of(model).exists():  # The sample is written last.
            isolated("models", function, self._room("models") / model.name, *arguments)

    def _cached(self, model: Path, target: Path, maker: str, make: Callable[[], Row], fresh: bool = False) -> Row:
        """Keeps `target` and its timing, or its failure, while the model and its maker are the same."""
        stamp = repr([maker, *((str(p), p.stat().st_mtime) for p in (*files_of(model), sample_of(model)))])
        note = target.with_name(f"{target.name}.json")
        if fresh or not note.exists() or json.loads(note.read_text())["stamp"] != stamp:
            print(f"    making {target.parent.name}/{target.name}", flush=True)
            note.write_text(json.dumps({"stamp": stamp, "row": attempt(make) | {"path": str(target)}}))
        return json.loads(note.read_text())["row"]

    def _tf2onnx(self, model: Path) -> Row:
        target = self._room("tf2onnx") / f"{name_of(model)}.onnx"

        def make() -> Row:
            flags = [f"--saved-model={model}"]
            if model.is_file():
                ends = isolated("runtimes", "graph_ends", model)
                flags = [
                    f"--graphdef={model}",
                    *(f"--{end}={','.join(names)}" for end, names in ends.items()),
                ]
            return run_module("tf2onnx.convert", *flags, f"--output={target}", "--opset=18")

        return self._cached(model, target, version("tf2onnx"), make)

    def _tftrt(self, model: Path, precision: str, *flags: str, fresh: bool = False) -> Row:
        target = self._room(precision) / model.name
        report_file = target.with_name(f"{target.name}.report.json")

        def make() -> Row:
            files = [f"--samples={sample_of(model)}", f"--report={report_file}", "--overwrite"]
            row = run_module("tftrt_py", "convert", model, target, f"--precision={precision}", *files, *flags)
            report = json.loads(report_file.read_text())
            if precision != "fp32" and not report.get("precision"):
                raise Failed(f"tftrt did not apply {precision}")
            return row | {
                "engines": len(report["engines"]),
                "plans": sum(engine["tensorrt_plan_bytes"] > 0 for engine in report["engines"]),
                "precisions": sorted({engine["precision"] for engine in report["engines"]}),
                "steps": report["seconds"],
            }

        return self._cached(model, target, source_digest(), make, fresh)

    def _infer(self, model: Path) -> Row:
        if own := model.parent == self.work / "models":
            self._export(model, *OWN_MODELS[model.name])
        makers: dict[str, Callable[[], Row]] = {
            "tensorflow": lambda: {"path": model},
            "xla": lambda: {"path": model},
            "tf2onnx": lambda: self._tf2onnx(model),
            "openvino": lambda: {"path": model},
            "fp32": lambda: self._tftrt(model, "fp32"),
            "int8": lambda: self._tftrt(model, "int8", "--backend=cpu"),
        }
        made = {name: make() for name, make in makers.items() if name not in self.skip}
        failed = {name: row for name, row in made.items() if "failed" in row}
        paths = {name: Path(row["path"]) for name, row in made.items() if name not in failed}
        row = isolated("inference", "measure", paths, sample_of(model), self.seconds)
        for cells in row["shapes"].values():
            cells.update(failed)
        return row | {"own": own, "int8_precisions": made.get("int8", {}).get("precisions")}

    def _convert_both(self, model: Path) -> Row:
        row: Row = {"size": size_of(model), "fp32": self._tftrt(model, "fp32", fresh=True)}
        if "tf2onnx" not in self.skip:
            row["tf2onnx"] = self._tf2onnx(model)
        if model == max(self._given(), key=size_of):
            converted, restored = row["fp32"]["path"], self._room("restored") / model.name
            commands = {
                "plan": [model, f"--samples={sample_of(model)}"],
                "inspect": [converted],
                "restore": [converted, restored],
            }
            row["tools"] = {
                name: attempt(functools.partial(run_module, "tftrt_py", name, *arguments))
                for name, arguments in commands.items()
            }
            shutil.rmtree(restored.parent)
        return row

    def _scale(self, model: Path) -> Row:
        self._export(model, *SCALING_MODELS[model.name])
        return self._tftrt(model, "fp32", *SCALING_FLAGS, fresh=True)

    def _serve(self, model: Path) -> Row:
        if "failed" in (converted := self._tftrt(model, "fp32")):
            return converted
        paths, sample = {"tensorflow": model, "fp32": Path(converted["path"])}, sample_of(model)
        row = {"load": {name: isolated("serving", "first_call", name, paths[name], sample) for name in paths}}
        row["cold"] = isolated("serving", "cold_costs", paths, sample, self._room("serving"), self.seconds)
        if model == min(self._given(), key=size_of):
            row["callers"] = isolated("serving", "concurrency", paths, sample, self.seconds)
        return row
