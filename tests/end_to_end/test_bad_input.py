import errno
import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import tftrt_py
from tests.models import Dense, convert, graph_def_of, python, random, save, v1
from tftrt_py import InvalidModel, InvalidOption, TftrtError
from tftrt_py.tf.files import read_graph_def


def network():
    return graph_def_of(lambda: tf.tanh(v1.placeholder(tf.float32, [None, 32], "x") * 2, "y"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(Dense(), tmp_path_factory.mktemp("bad") / "m")


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "m")


@pytest.fixture
def frozen(tmp_path):
    (tmp_path / "g.pb").write_bytes(network().SerializeToString())
    return tmp_path / "g.pb"


def edited(edit):
    graph_def = network()
    edit(graph_def)
    return graph_def.SerializeToString()


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("m.pb", b"", "is empty"),
        ("m.pb", network().SerializeToString()[:-9], "cut short"),
        ("m.keras", b"PK\x03\x04....", "model.export"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "model.export"),
        ("m.pb", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (
            "m.meta",
            v1.MetaGraphDef(meta_info_def={"tags": ["a"]}, graph_def=network()).SerializeToString(),
            "is a MetaGraph",
        ),
        ("m.pbtxt", b'node { name: "x" nonsense: 1 }', "1:18"),
        ("m.pbtxt", b"node { " + b"attr { value { func { " * 5000, "nest too deeply"),
        ("m.pb", edited(lambda g: g.node[2].input.__setitem__(0, "y")), "mul.*y|y.*mul"),
        ("m.pb", edited(lambda g: g.node[2].input.__setitem__(0, "gone")), "reads 'gone'"),
        ("m.pb", edited(lambda g: g.node[2].input.pop()), "has 1 inputs and needs 2"),
        ("m.pb", edited(lambda g: g.node[2].ClearField("attr")), "lacks its attribute 'T'"),
        ("m.pb", edited(lambda g: g.node.append(g.node[0])), "Two nodes are named 'x'"),
        ("m.pb", edited(lambda g: setattr(g.node[3], "op", "MyOp")), "'MyOp'.*--op_library"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_names_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidModel, match=message):
        convert(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


SHARD = "variables/variables.data-00000-of-00001"


@pytest.mark.parametrize(
    "name, keep, message",
    [
        ("saved_model.pb", None, "no saved_model.pb"),
        ("saved_model.pb", 500, "cut short"),
        (SHARD, None, "lacks its shard"),
        (SHARD, 2000, "checkpoint .* is damaged"),
        ("variables/variables.index", None, "checkpoint is missing"),
        ("variables/variables.index", 60, "checkpoint .* is damaged"),
    ],
)
def test_an_incomplete_saved_model_names_its_cause(copy, name, keep, message):
    if keep is None:
        (copy / name).unlink()
    else:
        (copy / name).write_bytes((copy / name).read_bytes()[:keep])
    with pytest.raises(InvalidModel, match=message):
        convert(copy)
    assert list(copy.parent.iterdir()) == [copy]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"samples": [{"xx": random(1, 32)}]}, "names 'xx'.*Did you mean 'x'"),
        ({"samples": [{}]}, r"lacks an input.*x \(float32 \[\?, 32\]\)"),
        ({"samples": [random(1, 32), random(32)]}, "Sample 2.*Add the batch dimension"),
        ({"samples": [np.array([["a"] * 32])]}, "but the model takes float32"),
        ({"samples": 3}, "must be an iterable"),
        ({"samples": [{"x": [[1.0], [1.0, 2.0]]}]}, "unequal length"),
        ({"outputs": "StatefulPartitionedCall:5"}, "names no tensor"),
        ({"samples": ["missing.npz"]}, "Cannot read the sample"),
        ({"shapes": {"x": ([1, 31], [1, 32], [1, 32])}}, "but the model takes"),
        ({"shapes": {"x": ([2, 32], [1, 32], [4, 32])}}, "min <= opt <= max"),
        ({"shapes": {"z": ([1], [1], [1])}}, "not an input"),
        ({"signatures": "serving_defualt"}, "Did you mean 'serving_default'"),
        ({"keep_variables": "kernal"}, "Did you mean 'kernel'"),
        ({"precision": "fp8"}, "one of fp32, fp16, bf16, int8"),
        ({"minimum_segment_size": 0}, "at least 1"),
        ({"max_engine": 1}, "Did you mean 'max_engines'"),
        ({"op_library": "/nowhere/ops.so"}, "Cannot load the op library"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_or_sample_names_its_cause(copy, options, message):
    with pytest.raises(InvalidOption, match=message):
        convert(copy, **options)


def test_a_checkpoint_from_another_model_is_named(copy, tmp_path):
    shutil.copytree(save(Dense(8), tmp_path / "other") / "variables", copy / "variables", dirs_exist_ok=True)
    with pytest.raises(InvalidModel, match=r"the shape \[8.*another model"):
        convert(copy)


def test_a_path_that_tensorflow_takes_for_a_pattern_is_named(copy):
    with pytest.raises(InvalidOption, match="Choose another"):
        tftrt_py.convert(copy, copy.with_name("out[1]"))
    with pytest.raises(InvalidModel, match="Rename"):
        tftrt_py.convert(copy.rename(copy.with_name("m[1]")), copy.with_name("out"))


def test_a_sample_that_the_model_rejects_is_named(tmp_path):
    graph_def = graph_def_of(lambda: tf.gather(random(4, 2), v1.placeholder(tf.int32, [None], "i") + 1, name="y"))
    with pytest.raises(InvalidOption, match=r"rejects sample 2: indices\[0\] = 10 is not in"):
        tftrt_py.convert_graph_def(graph_def, [np.array([0]), np.array([9])], minimum_segment_size=1)


def test_a_pickled_sample_is_not_read(frozen, tmp_path):
    np.savez(tmp_path / "s.npz", x=np.array([{}], object))
    with pytest.raises(InvalidOption, match="pickled objects are not read"):
        convert(frozen, samples=tmp_path / "s.npz")


def test_ordinary_variations_of_a_saved_model_path(saved, tmp_path):
    save(Dense(8), tmp_path / "served/9")
    shutil.copytree(saved, tmp_path / "served/10")
    odd = shutil.copytree(saved, tmp_path / "copy (1) é")
    for number, path in enumerate([saved / "saved_model.pb", tmp_path / "served", f"{saved}/", odd]):
        report = tftrt_py.convert(
            path, tmp_path / f"out/{number}", samples=[random(1, 32)], minimum_segment_size=1, backend="CPU"
        )
        assert (report.nodes_converted, report.notes) == (4, [])


def test_ordinary_variations_of_text_and_samples(tmp_path):
    text = text_format.MessageToString(network()).replace("\n", "\r\n")
    (tmp_path / "g.pbtxt").write_bytes(text.encode("utf-8-sig"))
    assert read_graph_def(tmp_path / "g.pbtxt") == network()
    np.save(tmp_path / "bare.npy", random(1, 32).astype(np.float64))
    np.savez(tmp_path / "unnamed.npz", random(1, 32))
    np.savez(tmp_path / "tensor.npz", **{"x:0": np.ones((2, 32), np.uint8)})
    samples = [*tmp_path.glob("*.np?"), {"x": tf.ones([1, 32])}, {"x": [[0.5] * 32]}]
    _, report = convert(tmp_path / "g.pbtxt", samples=iter(samples), inputs=" x:0 ,", outputs="y", precision="FP32")
    assert report.output_errors["y"] < 1e-6


def test_nothing_is_replaced_unless_asked(copy, frozen, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").write_text("mine")
    (tmp_path / "link").symlink_to(copy)
    with pytest.raises(InvalidOption, match="already exists"):
        tftrt_py.convert(copy, tmp_path / "out")
    for target in (copy, copy / "inside", tmp_path, tmp_path / "link"):
        with pytest.raises(InvalidOption, match="overlaps the input"):
            tftrt_py.convert(copy, target, overwrite=True)
    assert (tmp_path / "out/mine").exists()
    tftrt_py.convert(copy, tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out/mine").exists()
    assert (tmp_path / "out/saved_model.pb").exists()


def test_a_full_disk_leaves_the_old_output(copy, monkeypatch):
    target, _ = convert(copy)
    before = sorted(copy.parent.rglob("*"))

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tftrt_py.tf.saved_model.write_fingerprint", fail)
    with pytest.raises(TftrtError, match="No space left"):
        convert(copy, overwrite=True, exclude_ops="Tanh")
    assert sorted(target.parent.rglob("*")) == before


def test_a_kill_in_mid_write_leaves_no_output(copy):
    code = """
import os, sys, tftrt_py, tftrt_py.tf.saved_model as writer
writer.write_fingerprint = lambda _: os._exit(0)
tftrt_py.convert(sys.argv[1], sys.argv[2], minimum_segment_size=1, backend="cpu")
sys.exit(1)
"""
    python(code, copy, copy.parent / "out")
    assert not (copy.parent / "out").exists()
