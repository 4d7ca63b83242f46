"""A bundle: engines in a folder of their own, to use without TensorFlow. See docs/runtime.md."""

from __future__ import annotations

import json
import lzma
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.runtime.buffers import Buffer, as_bytes, map_file
from tftrt_py.runtime.graphs import backend_graph, serialize_without_weights, weight_digests
from tftrt_py.runtime.pack import (
    ALIGNMENT,
    FORMAT_VERSION,
    Blobs,
    BlobSet,
    Pack,
    digest_of,
    read_blob,
    write_pack,
)
from tftrt_py.runtime.seeded import regenerate_weights, strip_weights

MANIFEST = "manifest.json"
_PACK = "engines.pack"
_SEEDED_PACK = "seeded.pack.xz"


def write_bundle(
    path: str | os.PathLike[str],
    records: Iterable[EngineRecord],
    blobs: Blobs,
    *,
    weights: bool = True,
    plans: bool = True,
) -> None:
    """Writes the whole folder or nothing. Plans hold weights, so `weights=False` leaves them out too."""
    path = Path(path).absolute()
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InvalidOption(f"{path} already exists. Choose another path for the bundle.")
    copies = [EngineRecord.FromString(record.SerializeToString()) for record in records]
    if not weights and any(record.precision.precision == "int8" for record in copies):
        raise InvalidOption("An int8 engine's ranges hold only for its own weights, so export it with them.")
    if not (weights and plans):
        for record in copies:
            record.ClearField("plans")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tftrt-") as scratch:
        folder = Path(scratch, "bundle")
        folder.mkdir()
        engines = (_write_full if weights else _write_seeded)(folder, copies, blobs)
        manifest = {"format_version": FORMAT_VERSION, "weights": weights, "engines": engines}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1 if weights else None) + "\n")
        folder.replace(path)


def read_bundle(path: str | os.PathLike[str]) -> Iterator[tuple[EngineRecord, Blobs]]:
    """Each engine with its blobs. Left-out weights are generated for one engine at a time."""
    folder = Path(path)
    if (folder / _PACK).is_file():
        pack = Pack.open(folder / _PACK)
        files = {file.stem: file for file in folder.glob("*/*.plan")}
        for record in pack.engines.values():
            yield record, _with_plans(pack, (files[p.digest] for p in record.plans if p.digest in files))
    elif (folder / _SEEDED_PACK).is_file():
        try:
            pack = Pack.from_bytes(lzma.decompress((folder / _SEEDED_PACK).read_bytes()))
        except lzma.LZMAError as error:
            raise InvalidModel(f"{folder / _SEEDED_PACK} is damaged ({error}). Export it again.") from None
        for record in pack.engines.values():
            yield regenerate_weights(record, pack)
    else:
        raise InvalidModel(f"{folder} is not a bundle. Make one with: tftrt export --input=MODEL --output=DIR")


def _with_plans(pack: Pack, files: Iterable[Path]) -> Blobs:
    """An altered plan file gets another digest, and so counts as missing."""
    return BlobSet(pack, {digest_of(data): data for data in map(map_file, files)})


def _write_full(folder: Path, records: Sequence[EngineRecord], blobs: Blobs) -> list[dict[str, Any]]:
    needed = (digest for record in records for digest in (record.onnx_digest, *weight_digests(record, blobs)))
    with open(folder / _PACK, "wb") as file:
        write_pack(file, records, ((digest, read_blob(blobs, digest)) for digest in needed))
    entries = []
    for position, record in enumerate(records):
        name = f"{position}-{re.sub(r'[^A-Za-z0-9_]+', '_', record.name)[:80]}"
        (folder / name).mkdir()
        write_onnx(folder / name, record, blobs)
        entry = {**_as_json(record), "onnx": f"{name}/model.onnx"}
        for plan, described in zip(record.plans, entry.get("plans", ()), strict=True):
            described["file"] = f"{name}/{plan.digest}.plan"
            data = read_blob(blobs, plan.digest)
            (folder / described["file"]).write_bytes(data)
        entries.append(entry)
    return entries


def _as_json(field: Any) -> Any:
    """Protobuf's own JSON would write each dimension as a string."""
    if isinstance(field, Message):
        return {descriptor.name: _as_json(value) for descriptor, value in field.ListFields()}
    if isinstance(field, Mapping):
        return {key: _as_json(value) for key, value in field.items()}
    if isinstance(field, bytes):
        return field.hex()
    return field if isinstance(field, str | int | float) else [_as_json(item) for item in field]


def write_onnx(folder: Path, record: EngineRecord, blobs: Blobs) -> None:
    """The graph that TensorRT is given, with ONNX's standard external data."""
    with open(folder / "model.onnx.data", "wb") as data:

        def append(name: str, array: np.ndarray) -> tuple[str, int]:
            data.write(bytes(-data.tell() % ALIGNMENT))
            offset = data.tell()
            data.write(as_bytes(array))
            return "model.onnx.data", offset

        serialized = serialize_without_weights(backend_graph(record, blobs, "tensorrt"), append)
    (folder / "model.onnx").write_bytes(serialized)


def _write_seeded(folder: Path, records: Sequence[EngineRecord], blobs: Blobs) -> list[dict[str, Any]]:
    kept: dict[str, Buffer] = {}
    for record in records:
        graph, exact = strip_weights(record, blobs)
        record.onnx_digest = digest_of(graph)
        kept |= {record.onnx_digest: graph, **exact}
    with lzma.open(folder / _SEEDED_PACK, "wb") as file:
        write_pack(file, records, kept.items())  # type: ignore[arg-type]
    return [{"name": record.name} for record in records]
