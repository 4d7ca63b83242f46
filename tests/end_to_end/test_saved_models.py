import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tftrt_py
from tests.harness import assert_close
from tests.models import (
    TESTDATA,
    Dense,
    assert_same_answers,
    convert,
    convert_graph,
    counting,
    graph_def_of,
    opened,
    python,
    random,
    save,
    size_of,
    v1,
)

X = random(3, 32, seed=7)
CALL = [("serving_default", {"x": X})]
SPEC = tf.TensorSpec([None, 32], name="x")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    keras.utils.set_random_seed(0)
    x = images = keras.Input((None, None, 3), name="images")
    x = keras.layers.BatchNormalization(moving_mean_initializer="random_normal")(keras.layers.Conv2D(64, 3)(x))
    x = keras.layers.Conv2D(256, 3, groups=2, activation="gelu")(x)
    model = keras.Model(images, keras.layers.Dense(2048)(keras.layers.GlobalAveragePooling2D()(x)))
    source = tmp_path_factory.mktemp("keras") / "model"
    model.export(str(source), verbose=False)
    before = snapshot(source)
    target, report = convert(
        source, samples=[{"images": random(1, 32, 32, 3)}], backend="auto", minimum_segment_size=None
    )
    assert snapshot(source) == before
    return model, source, target, report


def test_a_keras_export_is_one_engine_that_its_signatures_and_functions_share(keras_model):
    model, source, target, report = keras_model
    assert (len(report.engines), report.refused) == (1, [])
    assert report.engines[0].profiles == [{"images": [[1, 16, 16, 3], [1, 32, 32, 3], [32, 64, 64, 3]]}]
    feeds = {"images": random(2, 9, 70, 3)}
    assert_same_answers(source, target, [("serve", feeds), ("serving_default", feeds)], engine_calls=2)
    loaded, original = tftrt_py.load(target), tf.saved_model.load(source)
    with counting(1):
        assert_close([loaded.serve(feeds["images"]).numpy()], [model(feeds["images"]).numpy()])
    for key, function in original.signatures.items():
        assert loaded.signatures[key].structured_input_signature == function.structured_input_signature
        assert loaded.signatures[key].structured_outputs == function.structured_outputs
    assert list(loaded.variables) == list(loaded.trainable_variables) == []


def test_a_weight_that_keras_stores_twice_is_one_weight(tmp_path):
    model = keras.Sequential([keras.Input((32,), name="x"), keras.layers.Dense(512, "tanh")])
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", lambda x: model(x), [SPEC])
    archive.write_out(str(tmp_path / "m"), verbose=False)
    target, report = convert(tmp_path / "m")
    assert len(report.engines) == 1
    assert size_of(target / "variables") < 2000
    assert_same_answers(tmp_path / "m", target, CALL)


def test_weights_and_plans_are_stored_once_and_outside_the_proto(keras_model):
    model, _, target, report = keras_model
    weights = 4 * model.count_params()
    assert (target / "saved_model.pb").stat().st_size < weights / 20
    assert size_of(target) < 1.05 * weights + report.engines[0].tensorrt_plan_bytes


def test_it_composes_and_is_saved_again(keras_model, tmp_path):
    model, _, target, _ = keras_model
    shutil.copytree(target, tmp_path / "copy")
    images = random(2, 8, 8, 3)
    want = [model(images / 2).numpy()]

    wrapper = tf.Module()
    wrapper.inner = tftrt_py.load(tmp_path / "copy")
    wrapper.serve = tf.function(lambda x: wrapper.inner.serve(x / 2), input_signature=[tf.TensorSpec([None, 8, 8, 3])])
    save(wrapper, tmp_path / "wrapped")
    layer = keras.layers.TFSMLayer(str(tmp_path / "copy"))
    outer = keras.Sequential([keras.Input((8, 8, 3), name="x"), keras.layers.Rescaling(0.5), layer])
    with counting(1):
        assert_close([outer(images).numpy()], want)
    outer.export(str(tmp_path / "layered"), verbose=False)
    shutil.rmtree(tmp_path / "copy")
    again, report = convert(tmp_path / "wrapped")
    # One for the wrapper, and one for `inner.serve`, which takes any image size.
    assert (len(report.engines), report.refused) == (2, [])

    np.savez(tmp_path / "io.npz", x=images, y=want[0])
    code = """
import sys, numpy as np, tftrt_py
from tests.models import opened, counting, assert_close
io = np.load(sys.argv[1])
for path in sys.argv[2:]:
    for loader in ("v2", "v1"):
        with opened(path, loader) as call:
            with counting(1):
                assert_close(call(x=io["x"]), [io["y"]])
"""
    python(code, tmp_path / "io.npz", tmp_path / "layered", tmp_path / "wrapped", again)
    native = os.environ | {"TFTRT_BACKEND": "native"}
    python(code.replace("counting(1)", "counting(0, 1)"), tmp_path / "io.npz", tmp_path / "wrapped", env=native)


def test_saving_only_its_functions_is_refused_as_it_is_for_variables(tmp_path):
    loaded = tftrt_py.load(convert(save(Dense(), tmp_path / "m"))[0])
    wrapper = tf.Module()
    wrapper.serve = tf.function(lambda x: loaded.serve(x), input_signature=[SPEC])
    with pytest.raises(AssertionError, match="untracked"):
        save(wrapper, tmp_path / "again")


def test_jit_compile_fails_by_naming_the_op(tmp_path):
    loaded = tftrt_py.load(convert(save(Dense(), tmp_path / "m"))[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="TRTEngineOpV2"):
        tf.function(lambda x: loaded.serve(x), jit_compile=True)(X)


def test_a_model_saved_with_jit_compile_converts(tmp_path):
    module = Dense()
    module.serve = tf.function(module.forward, input_signature=[SPEC], jit_compile=True)
    source = save(module, tmp_path / "m")
    target, _ = convert(source)
    assert_same_answers(source, target, CALL)
    loaded = tftrt_py.load(target)
    with counting(1):
        assert_close([loaded.serve(X)["y"].numpy()], [module.serve(X)["y"].numpy()])


def test_an_op_that_only_xla_can_run_stays_compiled(tmp_path):
    layers = [keras.Input((3, 3, 3, 4), name="x"), keras.layers.Conv3D(4, 2, groups=2), keras.layers.Dense(2)]
    keras.Sequential(layers).export(str(tmp_path / "m"), verbose=False)
    target, _ = convert(tmp_path / "m", exclude_ops="Conv3D")
    assert_same_answers(tmp_path / "m", target, [("serve", {"x": random(2, 3, 3, 3, 4)})])


def test_compiled_random_numbers_stay_the_same(tmp_path):
    module = Dense()
    noise = tf.function(lambda x: x + tf.random.stateless_normal([32], [1, 2]), jit_compile=True)
    module.serve = tf.function(lambda x: module.forward(noise(x)), input_signature=[SPEC])
    source = save(module, tmp_path / "m")
    assert_same_answers(source, convert(source)[0], CALL)


def test_a_function_of_another_rank_gets_its_own_engine(tmp_path):
    module = Dense()
    module.sequences = tf.function(module.forward, input_signature=[tf.TensorSpec([None, None, 32])])
    loaded = tftrt_py.load(convert(save(module, tmp_path / "m"), samples=[X], backend="auto")[0])
    with counting(1):
        assert_close([loaded.sequences(X[None])["y"].numpy()], [module.sequences(X[None])["y"].numpy()])


def test_a_converted_signature_can_be_frozen_as_tf_trt_s_guide_does(tmp_path):
    module = Dense()
    loaded = tftrt_py.load(convert(save(module, tmp_path / "m"))[0])
    frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
    with counting(1):
        assert_close([frozen(tf.constant(X))[0].numpy()], [module.serve(X)["y"].numpy()])


def test_a_variable_whose_handle_leaves_a_branch_is_not_frozen(tmp_path):
    module = Dense()

    @tf.function(input_signature=[SPEC])
    def serve(x):
        handle = tf.cond(x[0, 0] > -9, lambda: module.bias.handle, lambda: module.bias.handle)
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=x[0])
        return {"y": tf.tanh(x @ module.kernel + tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32))}

    source = save(module, tmp_path / "m", serve)
    assert_same_answers(source, convert(source)[0], CALL * 2)


def test_a_converted_graph_def_inside_a_saved_model_converts_again(tmp_path):
    graph_def = graph_def_of(lambda: tf.tanh(v1.placeholder(tf.float32, [None, 32], "x") @ random(32, 32), "y"))

    def wrapped(name, inner):
        module = tf.Module()
        module.serve = tf.function(
            lambda x: {"y": tf.import_graph_def(inner, {"x:0": x}, ["y:0"])[0]}, input_signature=[SPEC]
        )
        return save(module, tmp_path / name)

    paths = [wrapped("plain", graph_def), wrapped("converted", convert_graph(graph_def)[0])]
    assert_same_answers(paths[0], convert(paths[1])[0], CALL, engine_calls=1)


def test_a_model_with_custom_gradients_loads(tmp_path):
    module = Dense()
    module.serve = tf.function(lambda x: {"y": tf.nn.silu(module.forward(x)["y"])}, input_signature=[SPEC])
    source = save(module, tmp_path / "m")
    assert_same_answers(source, convert(source)[0], CALL)


class Stateful(Dense):
    def __init__(self):
        super().__init__()
        self.state, self.version = tf.Variable(tf.zeros([32]), name="state"), tf.Variable(7)
        self.parts = [self.kernel, self.state]
        self.step = tf.function(self._step, input_signature=[SPEC])
        self.set_bias = tf.function(self.bias.assign, input_signature=[tf.TensorSpec([32])])

    def _step(self, x):
        y = self.forward(x + self.state)["y"]
        self.state.assign(tf.reduce_mean(y, 0))
        return {"y": y * 3 + self.state}


def test_variables_that_the_model_writes_stay_variables(tmp_path):
    module = Stateful()
    source = save(module, tmp_path / "m", {"serving_default": module.serve, "step": module.step})
    target, _ = convert(source, samples=[{"x": X}, {"x": X}])
    assert_same_answers(source, target, [("step", {"x": X}), *CALL, ("step", {"x": X}), ("step", {"x": X})])
    loaded = tftrt_py.load(target)
    assert not hasattr(loaded, "kernel")
    assert (loaded.version.numpy(), loaded.parts[0], loaded.parts[1] is loaded.state) == (7, None, True)
    for model in (module, loaded):
        model.set_bias(tf.ones([32]))
    with counting(1):
        assert_close([loaded.serve(X)["y"].numpy()], [module.serve(X)["y"].numpy()])


@pytest.mark.parametrize("name", ["kernel", "kernel:0", "kern*"])
def test_keep_variables_stay_assignable(tmp_path, name):
    module = Dense()
    loaded = tftrt_py.load(convert(save(module, tmp_path / "m"), keep_variables=name)[0])
    assert not hasattr(loaded, "bias")
    for model in (module, loaded):
        model.kernel.assign(random(32, 32, seed=5))
    with counting(1):
        assert_close([loaded.serve(X)["y"].numpy()], [module.serve(X)["y"].numpy()])


def test_a_stateful_keras_rnn_gives_the_same_sequence(tmp_path):
    model = keras.Sequential(
        [keras.Input((4, 8), 2, name="x"), keras.layers.LSTM(16, stateful=True), keras.layers.Dense(3)]
    )
    model.export(str(tmp_path / "m"), verbose=False, input_signature=[tf.TensorSpec([2, 4, 8], name="x")])
    target, _ = convert(tmp_path / "m", samples=[random(2, 4, 8)])
    assert_same_answers(tmp_path / "m", target, [("serve", {"x": random(2, 4, 8, seed=seed)}) for seed in range(3)])


def test_tables_assets_and_examples_survive_a_move(tmp_path):
    (tmp_path / "vocabulary.txt").write_text("a\nb\nc\n")
    module = Dense()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(tmp_path / "vocabulary.txt", tf.string, -2, tf.int64, -1), 0
    )
    module.embeddings = tf.Variable(random(300, 32))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(examples):
        words = tf.io.parse_example(examples, {"words": tf.io.VarLenFeature(tf.string)})["words"]
        pooled = tf.nn.embedding_lookup_sparse(module.embeddings, module.table.lookup(words), None)
        return module.forward(pooled) | {"upper": tf.strings.upper(words.values)}

    source = save(module, tmp_path / "m", serve)
    (source / "assets.extra").mkdir()
    (source / "assets.extra/warmup").write_text("kept")
    example = tf.train.Example(features={"feature": {"words": tf.train.Feature(bytes_list={"value": [b"c", b"a"]})}})
    feeds = {"examples": np.array([example.SerializeToString()] * 2, object)}
    target, _ = convert(source, samples=[feeds])
    with opened(source, "v2") as call:
        want = call(**feeds)
    shutil.rmtree(source)
    (tmp_path / "vocabulary.txt").unlink()
    moved = target.rename(tmp_path / "moved 1 é")
    assert (moved / "assets.extra/warmup").read_text() == "kept"
    for loader in ("v1", "v2"):
        with opened(moved, loader) as call, counting():
            assert_close(call(**feeds), want)


def test_sparse_and_ragged_arguments(tmp_path):
    module = Dense()
    specs = [tf.SparseTensorSpec([None, 32]), tf.RaggedTensorSpec([None, None], tf.float32)]
    module.mixed = tf.function(
        lambda s, r: module.forward(tf.sparse.to_dense(s) + tf.reduce_sum(r, 1)[:, None]),
        input_signature=specs,
    )
    loaded = tftrt_py.load(convert(save(module, tmp_path / "m", {"mixed": module.mixed}))[0])
    arguments = tf.sparse.from_dense(X), tf.ragged.constant([[1.0], [2.0, 3.0], []])
    with counting():
        assert_close([loaded.mixed(*arguments)["y"].numpy()], [module.mixed(*arguments)["y"].numpy()])


def test_only_the_chosen_signatures_convert_and_all_are_kept(tmp_path):
    module = Dense()
    other = tf.function(lambda x: {"z": tf.matmul(x, module.kernel) - 1}, input_signature=[SPEC])
    source = save(module, tmp_path / "m", {"serving_default": module.serve, "other": other})
    target, _ = convert(source, signatures=["serving_default"])
    assert_same_answers(source, target, [*CALL, ("other", {"x": X})], engine_calls=1)


def test_a_model_with_no_engine_is_copied_as_it_is(tmp_path):
    source = save(Dense(), tmp_path / "m")
    target, report = convert(source, minimum_segment_size=50)
    assert "No engine" in str(report)
    assert list(snapshot(target).values()) == list(snapshot(source).values())


def test_restored_models_load_without_this_package(tmp_path):
    module = Stateful()
    ours, _ = convert(convert(save(module, tmp_path / "m"))[0])
    assert len(list((ours / "assets").iterdir())) == 2
    assert_same_answers(tmp_path / "m", ours, CALL, engine_calls=1)
    tftrt_py.restore(ours, tmp_path / "plain")
    assert (tmp_path / "plain/saved_model.pb").read_bytes().count(module.kernel.numpy().tobytes()) == 1
    np.savez(tmp_path / "io.npz", x=X, y=module.serve(X)["y"])
    cases = [tmp_path / "plain", tmp_path / "io.npz"]
    for source in (TESTDATA / "legacy").glob("saved_model_*"):
        tftrt_py.restore(source, tmp_path / source.name)
        cases += [tmp_path / source.name, TESTDATA / "legacy/io.npz"]
    code = """
import sys, numpy as np, tensorflow as tf
for path, io in zip(sys.argv[1::2], map(np.load, sys.argv[2::2])):
    [y] = tf.saved_model.load(path).signatures["serving_default"](x=tf.constant(io["x"])).values()
    np.testing.assert_allclose(y, io["y"], 1e-5, 1e-6)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.compat.v1.saved_model.load(session, ["serve"], path)
assert "tftrt_py" not in sys.modules
"""
    python(code, *cases)
    assert not list(tmp_path.glob("plain/assets/*")) + list(tmp_path.glob("saved_model_*/assets/*"))


@pytest.mark.parametrize("kind", ["dynamic", "implicit", "empty_assets"])
def test_a_model_from_the_old_tf_trt_converts_afresh(tmp_path, kind):
    arrays = np.load(TESTDATA / "legacy/io.npz")
    source = TESTDATA / f"legacy/saved_model_{kind}"
    report = tftrt_py.convert(source, tmp_path / "new", samples=[arrays["x"]], minimum_segment_size=1, backend="cpu")
    assert (len(report.engines), report.refused) == (1, [])
    for loader in ("v1", "v2"):
        with opened(tmp_path / "new", loader) as call, counting(1):
            assert_close(call(x=arrays["x"]), [arrays["y"]])
