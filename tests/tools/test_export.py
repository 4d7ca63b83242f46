import json
from importlib.metadata import version

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from google.protobuf import text_format

import tftrt_py
from tests.tools.models import ROWS, WEIGHTS, converted, freeze, interrupted, layer, pair, rows, save
from tftrt_py.runtime import gpus
from tftrt_py.runtime.__main__ import main as run_bundle


def read_config(folder):
    """Parsed with Triton's own schema, which refuses an unknown field or type."""
    if int(version("protobuf").partition(".")[0]) < 7:
        pytest.skip("tritonclient's schema needs a newer protobuf than this TensorFlow takes")
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())


def to_triton(model, tmp_path, kind="onnx"):
    result = tftrt_py.export(model, tmp_path / "repository", "triton", triton_model=kind, name="served")
    return result, tmp_path / "repository/served"


def run_onnx(folder, **inputs):
    session = onnxruntime.InferenceSession(folder / "1/model.onnx/model.onnx")
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def described(tensors):
    return {tensor.name: list(tensor.dims) for tensor in tensors}


def embedding(ids, x):
    hidden = layer(tf.gather(WEIGHTS, ids) + x)
    return {"total": tf.reduce_sum(hidden, 1), 'the "hidden" state': hidden, "again": hidden}


@pytest.fixture(scope="module")
def embedding_model(tmp_path_factory):
    original = save(tmp_path_factory.mktemp("m") / "m", embedding, tf.TensorSpec([None], tf.int32, "ids"), ROWS)
    return converted(original, shapes={"ids": [[2], [4], [12]], "x": [[2, 24], [4, 24], [12, 24]]})


@pytest.mark.parametrize("weights", [True, False])
def test_a_bundle_runs_without_the_model(weights, tmp_path, capsys):
    result = tftrt_py.export(pair(interrupted)[1], tmp_path / "bundle", weights=weights)
    assert any(name.endswith("model.onnx") for name in result.files) == weights
    assert run_bundle([str(tmp_path / "bundle"), "--seconds=0"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["counts"] == {"ok": 2}
    with pytest.raises(tftrt_py.InvalidOption, match="already exists"):
        tftrt_py.export(pair()[1], tmp_path / "bundle")


def test_triton_gets_the_signatures_names_and_a_flag_for_each_example(embedding_model, tmp_path):
    result, folder = to_triton(embedding_model, tmp_path)
    ids = np.array([3, 0, 23], np.int32)
    got = run_onnx(folder, ids=ids, x=rows(3))
    assert got.pop("tftrt_valid").tolist() == [[True]] * 3
    for name, expected in embedding(ids, rows(3)).items():
        np.testing.assert_allclose(got[name], expected, atol=1e-5)
    assert not run_onnx(folder, ids=-ids, x=rows(3))["tftrt_valid"].any()
    assert "must check the extra output tftrt_valid" in str(result)

    config = read_config(folder)
    assert (config.name, config.platform, config.max_batch_size) == ("served", "onnxruntime_onnx", 12)
    assert config.HasField("dynamic_batching")
    assert described(config.input) == {"ids": [1], "x": [24]}
    assert described(config.output) == {
        "total": [1],
        'the "hidden" state': [24],
        "again": [24],
        "tftrt_valid": [1],
    }
    assert {t.name for t in (*config.input, *config.output) if t.HasField("reshape")} == {"ids", "total"}


@pytest.mark.skipif(not gpus.installed_flavour(), reason="needs a TensorRT that can build")
def test_a_plan_is_built_with_those_names(embedding_model, tmp_path):
    _, folder = to_triton(embedding_model, tmp_path, "plan")
    assert b"tftrt_valid" in (folder / "1/model.plan").read_bytes()
    assert read_config(folder).platform == "tensorrt_plan"


def test_examples_that_affect_each_other_are_not_batched(tmp_path):
    original = freeze(tmp_path / "model.pb", lambda x: layer(x - tf.reduce_mean(x, 0)))
    result, folder = to_triton(converted(original), tmp_path)
    assert "depends on the others in its batch" in str(result)
    config = read_config(folder)
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert (described(config.input), described(config.output)) == ({"x": [-1, 24]}, {"y": [-1, 24]})


def test_a_scalar_has_one_element(tmp_path):
    scale = tf.TensorSpec([], tf.float32, "scale")
    model = converted(save(tmp_path / "model", lambda x, s: tf.reduce_sum(layer(x)) * s, ROWS, scale))
    _, folder = to_triton(model, tmp_path)
    got = run_onnx(folder, x=rows(), scale=np.array([2], np.float32))["y"]
    np.testing.assert_allclose(got, [2 * np.sum(layer(rows()))], rtol=1e-5)
    assert described(read_config(folder).output) == {"y": [1]}
    if gpus.installed_flavour():
        assert "served/1/model.plan" in to_triton(model, tmp_path / "again", "plan")[0].files


def test_a_partly_converted_model_is_refused_by_name_and_nothing_is_left(tmp_path):
    with pytest.raises(tftrt_py.InvalidOption, match=r"\((AsString|StringToNumber)\) runs in TensorFlow"):
        to_triton(pair(interrupted)[1], tmp_path)
    with pytest.raises(tftrt_py.InvalidOption, match="must be letters"):
        tftrt_py.export(pair()[1], tmp_path / "repository", "triton", name="../elsewhere")
    assert not list(tmp_path.iterdir())
