import io
import struct

import ml_dtypes
import numpy as np
import pytest

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime.buffers import address_of, as_bytes, file_span, map_file
from tftrt_py.runtime.pack import BlobSet, DamagedPack, NewerFormat, Pack, digest_of, engine_key, write_pack

RECORD = EngineRecord(format_version=1, name="a")
BUFFERS = [b"odd", b"", np.arange(6).reshape(2, 3).T, np.ones(5, ml_dtypes.bfloat16), b"the plan"]
BLOBS = {digest_of(buffer): buffer for buffer in BUFFERS}
FIRST, *_, LAST = BLOBS


def packed(record=RECORD):
    file = io.BytesIO()
    write_pack(file, [record], [*BLOBS.items(), *BLOBS.items()])
    return file.getvalue()


def test_round_trip_is_aligned_from_a_file_and_from_bytes(tmp_path):
    with open(tmp_path / "p", "wb") as file:
        digest = write_pack(file, [RECORD], BLOBS.items())
    for pack in (Pack.open(tmp_path / "p"), Pack.from_bytes(memoryview(b"x" + packed())[1:])):
        assert (pack.digest, pack.engines) == (digest, {engine_key(RECORD): RECORD})
        assert {name: bytes(blob) for name, blob in pack.items()} == {
            name: bytes(as_bytes(buffer)) for name, buffer in BLOBS.items()
        }
        assert all(address_of(blob) % 64 == 0 and blob.readonly for blob in pack.values() if len(blob))


@pytest.mark.parametrize("ending, cause", [(b"", "cut short"), (b"?", "altered")])
def test_damage_costs_only_that_blob(ending, cause):
    blobs = BlobSet({}, Pack.from_bytes(packed()[:-1] + ending))
    assert LAST in blobs and len(blobs) == len(BLOBS)
    assert blobs[FIRST] == b"odd"
    with pytest.raises(DamagedPack, match=cause):
        blobs[LAST]


@pytest.mark.parametrize(
    "data",
    [b"", b"version https://git-lfs" * 9, packed()[:70], packed().replace(b"\x01a", b"\x01b")],
    ids=len,
)
def test_damaged_head_is_refused(tmp_path, data):
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(DamagedPack, match="p is damaged"):
        Pack.open(tmp_path / "p")


@pytest.mark.parametrize(
    "data",
    [packed(EngineRecord(format_version=7)), packed()[:8] + struct.pack("<I", 7) + packed()[12:]],
    ids=["record", "pack"],
)
def test_newer_format_names_both_versions(data):
    with pytest.raises(NewerFormat, match=r"version 7.*version 1"):
        Pack.from_bytes(data)


def test_views_are_traced_to_their_file_only_while_it_is_there(tmp_path):
    path = tmp_path / "f"
    path.write_bytes(bytes(100))
    mapped = as_bytes(np.frombuffer(map_file(path)[8:], np.float32)[2:])
    assert file_span(mapped) == (str(path), 16)
    assert file_span(memoryview(b"abc")) is None
    path.unlink()
    path.write_bytes(bytes(100))
    assert file_span(mapped) is None
