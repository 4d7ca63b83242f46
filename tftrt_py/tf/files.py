"""Finds and parses a model's protos, and says what is wrong when that fails."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tftrt_py.errors import InvalidModel, InvalidOption

M = TypeVar("M", bound=Message)

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
TEXT_SUFFIXES = (".pbtxt", ".txt", ".prototxt", ".textproto")
MAX_PROTO_BYTES = 2**31 - 1

_KERAS = "a Keras model. Load it with Keras, call model.export(FOLDER), and convert that folder"
# (offset, first bytes, what such a file is)
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", f"a zip archive, probably {_KERAS}"),
    (0, b"\x89HDF", f"an HDF5 file, probably {_KERAS}"),
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model. Run: git lfs pull"),
    (0, b"\x1f\x8b", "a gzip archive. Unpack it first"),
    (4, b"TFL3", "a TensorFlow Lite model. Convert the SavedModel that it was made from"),
)


def absolute(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise InvalidOption(f"{path} is not a local path. Convert a local copy, and upload the result.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def locate(path: Path) -> Path:
    """A SavedModel's folder, or a GraphDef's file. Of a Serving folder, the newest version."""
    if not path.exists():
        raise InvalidModel(f"{path} does not exist. Give a SavedModel folder, a .pb or a .pbtxt.")
    if not path.is_dir():
        return path.parent if path.name in SAVED_MODEL_FILES else path
    versions = sorted((p for p in path.iterdir() if p.name.isdecimal()), key=lambda p: -int(p.name))
    for folder in (path, *versions):
        if any((folder / name).is_file() for name in SAVED_MODEL_FILES):
            return folder
    if (path / "saved_model.cpb").exists():
        raise InvalidModel(f"{path} is a chunked SavedModel. Save it with its weights as variables instead.")
    if (path / "checkpoint").exists() or any(path.glob("*.index")):
        raise InvalidModel(f"{path} holds a checkpoint, which has no signatures. Export a SavedModel from it.")
    inside = sorted(p.parent if p.name in SAVED_MODEL_FILES else p for g in ("*.pb", "*/*.pb") for p in path.glob(g))
    hint = f" Did you mean {inside[0]}?" if inside else ""
    raise InvalidModel(f"{path} is not a SavedModel: it has no saved_model.pb.{hint}")


def is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES


def refuse_other_formats(path: Path) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InvalidModel(f"Cannot read {path}: {error.strerror}.") from None
    if not head:
        raise InvalidModel(f"{path} is empty. Copy or export the model again.")
    for offset, magic, what in _OTHER_FORMATS:
        if head.startswith(magic, offset):
            raise InvalidModel(f"{path} is {what}.")


def _parse(path: Path, kind: type[M]) -> M:
    if not is_text(path):
        return kind.FromString(path.read_bytes())
    return text_format.Parse(path.read_text("utf-8-sig"), kind())


def _try_parse(path: Path, kind: type[M]) -> M | str:
    """The message, or why not."""
    try:
        return _parse(path, kind)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        return str(error)[:200] if is_text(path) else "it is cut short, damaged, or another kind of file"
    except RecursionError:
        return "its messages nest too deeply"


def _read(path: Path, kind: type[M]) -> M | str:
    refuse_other_formats(path)
    if not is_text(path) and path.stat().st_size > MAX_PROTO_BYTES:
        raise InvalidModel(f"{path} is past protobuf's limit of 2 GB. Export the model as a SavedModel.")
    return _try_parse(path, kind)


def read_graph_def(path: Path) -> GraphDef:
    result = _read(path, GraphDef)
    if isinstance(result, GraphDef) and result.node and all(node.name and node.op for node in result.node):
        return result
    meta_graph = _try_parse(path, MetaGraphDef)
    if isinstance(meta_graph, MetaGraphDef) and meta_graph.graph_def.node:
        raise InvalidModel(
            f"{path} is a MetaGraph, whose weights are elsewhere. Export a SavedModel or a frozen GraphDef."
        )
    saved_model = _try_parse(path, SavedModel)
    if isinstance(saved_model, SavedModel) and any(meta.graph_def.node for meta in saved_model.meta_graphs):
        raise InvalidModel(f"{path} is a SavedModel's proto. Name it saved_model.pb and give its folder.")
    why = result if isinstance(result, str) else "it has no nodes, or a node with no name or op"
    hint = "" if is_text(path) else " A GraphDef in text form must be named .pbtxt."
    raise InvalidModel(f"{path} is not a GraphDef: {why}.{hint}")


def write_graph_def(path: Path, graph_def: GraphDef) -> None:
    if is_text(path):
        path.write_text(text_format.MessageToString(graph_def), "utf-8")
    else:
        path.write_bytes(graph_def.SerializeToString(deterministic=True))


def read_saved_model(folder: Path) -> SavedModel:
    path = next(folder / name for name in SAVED_MODEL_FILES if (folder / name).is_file())
    result = _read(path, SavedModel)
    if isinstance(result, SavedModel) and any(meta.graph_def.node for meta in result.meta_graphs):
        return result
    graph_def = _try_parse(path, GraphDef)
    if isinstance(graph_def, GraphDef) and graph_def.node and graph_def.node[0].op:
        raise InvalidModel(f"{path} is a GraphDef, not a SavedModel's proto. Give it another name, such as model.pb.")
    why = result if isinstance(result, str) else "it holds no graph"
    raise InvalidModel(f"{path} cannot be read: {why}. Copy or export the model again.")
