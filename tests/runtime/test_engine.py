import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tests.runtime.models import WEIGHT, dense, dense_answer, floats, model_of, stored
from tftrt_py.errors import Fallback, InvalidOption
from tftrt_py.runtime import gpus, reasons, stats
from tftrt_py.runtime.engine import Engine, Host, choose_backend
from tftrt_py.runtime.pack import digest_of

pytestmark = pytest.mark.usefixtures("no_gpu")


def test_32_threads_with_mixed_shapes_then_close_and_reload():
    engine, xs = Engine(*dense()), [floats(call % 40 + 1, 32, seed=call) for call in range(200)]
    with ThreadPoolExecutor(32) as threads:
        ys = list(threads.map(lambda x: engine.run([x])[0], xs))
    engine.close()
    for x, y in zip([*xs, xs[0]], [*ys, *engine.run(xs[:1])], strict=True):
        np.testing.assert_allclose(y, dense_answer(x), atol=1e-4)
    assert engine.backend == "cpu"


@pytest.mark.parametrize(
    "shape, reason",
    [((32,), reasons.OTHER_SHAPE), ((2, 31), reasons.OTHER_SHAPE), ((0, 32), reasons.EMPTY_INPUT)],
)
def test_declines_shapes_that_it_was_not_made_for(shape, reason):
    with pytest.raises(Fallback) as fallback:
        Engine(*dense()).run([floats(*shape)])
    assert str(fallback.value) == reason


GUARDED = """guarded (float[N] x) => (float[N] y, float top, bool ok) {
    y = Sqrt(x)
    top = ReduceMax<keepdims = 0>(x)
    least = ReduceMin<keepdims = 0>(x)
    ok = GreaterOrEqual(least, zero)
}"""


@pytest.mark.parametrize("size", [4, 100_000])
def test_validity_flag_and_the_callers_buffers(size):
    engine = Engine(*stored(model_of(GUARDED, zero=np.float32(0)), flag=True))
    given = []

    def allocate(index, shape):
        assert index == 0
        given.append(np.empty(shape, np.float32))
        return given[-1]

    for value in (4, 9):
        y, top = engine.run([np.full(size, value, np.float32)], allocate)
        assert (y == value**0.5).all() and top.shape == () and top == value
    assert [y is buffer for buffer in given] == [True] * (size > 4)
    with pytest.raises(Fallback, match=reasons.OTHER_VALUES):
        engine.run([-y], allocate)


def test_backend_error_is_logged_once_and_nothing_is_printed(caplog, capfd):
    engine = Engine(*stored(model_of("g (float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }")))
    for _ in range(2):
        with pytest.raises(Fallback, match=reasons.BACKEND_FAILED):
            engine.run([floats(2), floats(3)])
    assert len(caplog.records) == 1 and "broadcast" in caplog.text
    assert capfd.readouterr() == ("", "")
    assert engine.run([floats(3), floats(3)])[0].shape == (3,)


@pytest.mark.parametrize("weight", [{}, {digest_of(WEIGHT): b"short"}], ids=["missing", "short"])
def test_damaged_weights(weight, caplog):
    record, blobs = dense()
    engine = Engine(record, {record.onnx_digest: blobs[record.onnx_digest], **weight})
    for _ in range(2):
        with pytest.raises(Fallback, match=reasons.DAMAGED):
            engine.run([floats(1, 32)])
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "forced, tensorflow_has_gpu, backend",
    [
        ("", False, "cpu"),
        ("", True, "native"),
        ("CPU", True, "cpu"),
        ("native", False, "native"),
        ("tensorrt", False, "native"),
    ],
)
def test_order_of_backends(monkeypatch, forced, tensorflow_has_gpu, backend):
    monkeypatch.setenv("TFTRT_BACKEND", forced)
    assert choose_backend(None, Host(tensorflow_has_gpu=tensorflow_has_gpu))[0] == backend


@pytest.mark.parametrize(
    "capability, backend", [("9.0", "cpu"), ("10.0", "cpu"), ("8.9", "tensorrt"), ("13.0", "tensorrt")]
)
def test_cards_that_rtx_supports(monkeypatch, capability, backend):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(gpus, "visible_gpus", lambda: (gpus.Gpu(0, "Card", capability, 1 << 30, 13000),))
    monkeypatch.setattr(gpus, "installed_flavour", lambda: "rtx")
    name, reason = choose_backend(None)
    assert (name, gpus.INSTALL_CLASSIC in reason) == (backend, backend == "cpu")


@pytest.mark.parametrize("variable, value", [("TFTRT_BACKEND", "gpu"), ("TFTRT_GPU", "-1")])
def test_bad_environment_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InvalidOption, match=variable):
        choose_backend(None)


def test_counts_are_exact_under_threads(caplog):
    def count(_):
        for _ in range(500):
            stats.record_call("counted", 0.5)
            stats.record_fallback("counted", "a reason")

    before = stats.stats()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count, range(8)))
    assert stats.engine_stats()["counted"] == {
        "calls": 4000,
        "seconds": 2000,
        "fallbacks": {"a reason": 4000},
    }
    assert stats.stats()["fallback_calls"] - before["fallback_calls"] == 4000
    assert len(caplog.records) == 1


def test_importing_loads_no_backend():
    code = "import sys, tftrt_py.runtime.engine, tftrt_py.runtime.build; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"tensorflow", "tensorrt_rtx", "onnx", "onnxruntime", "cuda.bindings"} & set(loaded.split())


@pytest.mark.parametrize("shape", [(3, 2), ()])
def test_bfloat16_at_the_boundary(shape):
    tensor = f"bfloat16{list(shape) or ''}"
    text = f"g ({tensor} x) => ({tensor} y) {{ a = Cast<to = 1>(x) b = Neg(a) y = Cast<to = 16>(b) }}"
    x = floats(*shape[::-1]).astype(ml_dtypes.bfloat16).T
    (y,) = Engine(*stored(model_of(text))).run([x])
    assert (y.dtype, y.shape) == (x.dtype, shape) and (y == -x).all()
