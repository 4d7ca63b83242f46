"""Which plan runs: foreign and damaged plans, run-time builds, verdicts and the cache. On the stand-in."""

import dataclasses

import numpy as np
import pytest

from tests.runtime.models import floats
from tftrt_py.errors import BuildError, Fallback
from tftrt_py.runtime import gpus, reasons, settings, stats
from tftrt_py.runtime.engine import Engine, Host, choose_backend
from tftrt_py.runtime.pack import BlobSet

WITH_GPU = Host(tensorflow_has_gpu=True)


def backend_for(engine, rows=2, seed=0):
    """What served a correct answer, or the reason for a fallback."""
    x = floats(rows, 4, seed=seed)
    try:
        np.testing.assert_allclose(engine.run([x])[0], 2 * x, rtol=1e-3)
    except Fallback as fallback:
        return str(fallback)
    return engine.backend


def test_stored_plan_serves_its_whole_profile_without_a_build(trt):
    engine = Engine(*trt.engine())
    assert not trt.events
    assert [backend_for(engine, rows) for rows in (1, 8, 3)] == ["tensorrt"] * 3
    assert (trt.events["load"], trt.events["build"]) == (1, 0)


def test_second_profile_of_a_plan(trt):
    record, blobs = trt.engine()
    record.plans[0].profiles.add(inputs=[{"shape": {"min": [20, 4], "opt": [20, 4], "max": [30, 4]}}])
    engine = Engine(record, blobs)
    assert [backend_for(engine, rows) for rows in (25, 2)] == ["tensorrt"] * 2
    assert (trt.events["profile 1"], trt.events["load"], trt.events["build"]) == (1, 1, 0)


def test_builds_are_bounded_counted_and_reused_from_the_cache(trt):
    stored, before = trt.engine(), stats.stats()["builds"]
    engine = Engine(*stored)
    served = [backend_for(engine, rows) for rows in (9, 18, 100, 1000, 150, 2)]
    assert served == ["tensorrt"] * 3 + [reasons.NO_PLAN] + ["tensorrt"] * 2
    assert backend_for(Engine(*stored), 120) == "tensorrt"
    assert trt.events["build"] == stats.stats()["builds"] - before == 2


def test_shape_values_outside_the_profile_get_a_plan(trt):
    engine, x = Engine(*trt.engine("reshape", dynamic=(1, 2, 64))), floats(10, 4)
    for shape in ((4, 10), (1, 40), (4, 10), (1, 40)):
        assert engine.run([x, np.array(shape)])[0].shape == shape
    assert trt.events["build"] == 1


def test_builds_can_be_turned_off(trt, monkeypatch):
    monkeypatch.setenv("TFTRT_BUILD_AT_RUNTIME", "0")
    engine = Engine(*trt.engine())
    assert [backend_for(engine, rows) for rows in (9, 8)] == [reasons.NO_PLAN, "tensorrt"]
    assert trt.events["build"] == 0


def test_failed_build_is_not_repeated(trt, caplog):
    def fail(record, blobs):
        trt.events["build"] += 1
        raise BuildError("no tactic")

    trt.build_plan = fail
    engine = Engine(*trt.engine())
    assert [backend_for(engine, rows) for rows in (9, 50, 2)] == [reasons.NO_PLAN] * 2 + ["tensorrt"]
    assert trt.events["build"] == caplog.text.count("no tactic") == 1


FOREIGN = {"tensorrt_version": "1.0", "gpu_name": "Other GPU", "flavour": "rtx", "digest": "0" * 32}


@pytest.mark.parametrize("field", FOREIGN)
def test_foreign_or_missing_plan_is_rebuilt_unread(trt, caplog, field):
    record, blobs = trt.engine()
    setattr(record.plans[0], field, FOREIGN[field])
    engine = Engine(record, blobs)
    assert [backend_for(engine, rows) for rows in (2, 8)] == ["tensorrt"] * 2
    assert len(caplog.records) == 1 and "stored plan is not used" in caplog.text
    assert backend_for(Engine(record, blobs)) == "tensorrt"
    assert (trt.events["build"], trt.events["load"]) == (1, 2)


def test_damaged_plan_with_builds_off_goes_to_the_next_backend(trt):
    record, blobs = trt.engine()
    record.build.build_at_runtime = False
    without_plan = BlobSet({record.onnx_digest: blobs[record.onnx_digest]})
    assert backend_for(Engine(record, without_plan)) == "cpu"
    assert backend_for(Engine(record, without_plan, WITH_GPU)) == reasons.NO_PLAN
    assert not trt.events
    record.plans[0].tensorrt_version = "1.0"
    assert choose_backend(record)[0] == "cpu"


def test_plan_that_tensorrt_cannot_load_is_replaced(trt):
    assert backend_for(Engine(*trt.engine(unloadable=True))) == "tensorrt"
    assert trt.events["build"] == 1


def test_tensorrt_that_does_not_start_is_left_for_the_next_backend(trt, caplog):
    trt.starts = False
    assert backend_for(Engine(*trt.engine())) == "cpu"
    assert "driver is new enough" in caplog.text


def test_card_older_than_every_tensorrt_gets_no_install_advice(trt):
    obstacle = gpus.why_tensorrt_cannot_run(dataclasses.replace(trt.gpu, compute_capability="7.0"))
    assert "needs 7.5 or later" in obstacle and "pip" not in obstacle


def test_damaged_cache_is_ignored(trt):
    stored = trt.engine()
    backend_for(Engine(*stored), 9)
    for path in settings.cache_dir().iterdir():
        altered = path.with_suffix(".new")
        altered.write_bytes(path.read_bytes()[:-1] + b"?")
        altered.replace(path)
    assert backend_for(Engine(*stored), 9) == "tensorrt"
    assert trt.events["build"] == 2


def test_plan_that_returns_zeros_is_never_used_again(trt, caplog):
    stored = trt.engine(factor=0)
    engine = Engine(*stored, WITH_GPU)
    assert [backend_for(engine), backend_for(engine)] == [reasons.WRONG_PLAN] * 2
    assert len(caplog.records) == 1 and "relative error of 1 " in caplog.text
    assert backend_for(Engine(*stored)) == "cpu"
    assert trt.events["execute"] == 1


def test_warm_up_on_zeros_earns_no_trust(trt):
    engine = Engine(*trt.engine(factor=0), WITH_GPU)
    assert not engine.run([np.zeros((2, 4), np.float32)])[0].any()
    assert backend_for(engine) == reasons.WRONG_PLAN


def test_passed_verdict_spares_the_reference(trt):
    record, blobs = trt.engine()
    backend_for(Engine(record, blobs))
    only_the_plan = {record.plans[0].digest: blobs[record.plans[0].digest]}
    assert backend_for(Engine(record, only_the_plan)) == "tensorrt"


def test_tolerance_follows_the_precision(trt):
    x = floats(2, 4)
    with pytest.raises(Fallback, match=reasons.WRONG_PLAN):
        Engine(*trt.engine(factor=2.02), WITH_GPU).run([x])
    assert Engine(*trt.engine(factor=2.021, precision="fp16"), WITH_GPU).run([x])[0].shape == x.shape


def test_fp16_overflow_costs_only_that_call(trt):
    engine = Engine(*trt.engine(precision="fp16"))
    backend_for(engine)
    with pytest.raises(Fallback, match=reasons.NOT_FINITE), np.errstate(over="ignore"):
        engine.run([np.full((2, 4), 3e38, np.float32)])
    assert backend_for(engine) == "tensorrt"


def test_non_finite_plan_fails_after_three_calls(trt):
    engine = Engine(*trt.engine(factor=float("nan")))
    assert [backend_for(engine) for _ in range(3)] == [reasons.WRONG_PLAN] * 2 + ["cpu"]


def test_rtx_keeps_its_kernels_and_captures_for_itself(trt):
    trt.flavour = "rtx"
    stored = trt.engine()
    engine = Engine(*stored)
    assert {backend_for(engine) for _ in range(5)} == {"tensorrt"}
    assert backend_for(Engine(*stored)) == "tensorrt"
    assert (trt.events["execute"], trt.events[b"kernels"]) == (6, 1)


def test_rtx_refusal_of_the_card_costs_no_build(trt, caplog):
    trt.flavour, trt.refusal_bits = "rtx", 2
    assert backend_for(Engine(*trt.engine())) == "cpu"
    assert not trt.events
    assert "pip install" in caplog.text
