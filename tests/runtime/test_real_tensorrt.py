"""The installed TensorRT on this machine's GPU, with no stand-in."""

import numpy as np
import pytest

from tests.runtime.models import dense, dense_answer, floats
from tftrt_py.errors import Fallback
from tftrt_py.runtime import build, gpus, reasons, stats
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.engine import Engine, Host, choose_backend
from tftrt_py.runtime.pack import BlobSet

pytestmark = pytest.mark.gpu


@pytest.fixture
def built(real_gpu):
    if not build.installed_flavour():
        pytest.skip("no TensorRT is installed")
    record, blobs = dense()
    plan, data = build.build_plan(record, blobs)
    record.plans.append(plan)
    return record, BlobSet(blobs, {plan.digest: data})


def test_plans_run_inside_and_outside_the_profile(real_gpu, built):
    if obstacle := gpus.why_tensorrt_cannot_run(real_gpu):
        pytest.skip(obstacle)
    engine = Engine(*built)
    for seed, rows in enumerate([2, 2, 2, 2, 8, 50]):
        x = floats(rows, 32, seed=seed)
        np.testing.assert_allclose(engine.run([x])[0], dense_answer(x), atol=1e-4)
        assert engine.backend == "tensorrt"


def test_unsupported_card_falls_back_without_a_build(real_gpu, built, caplog):
    if not gpus.why_tensorrt_cannot_run(real_gpu):
        pytest.skip("this TensorRT supports the card")
    x, builds = floats(2, 32), stats.stats()["builds"]
    engine = Engine(*built)
    np.testing.assert_allclose(engine.run([x])[0], dense_answer(x), atol=1e-4)
    assert engine.backend == "cpu"
    with pytest.raises(Fallback, match=reasons.NO_BACKEND):
        Engine(*built, Host(tensorflow_has_gpu=True)).run([x])
    assert gpus.INSTALL_CLASSIC in choose_backend(built[0])[1]
    assert gpus.INSTALL_CLASSIC in caplog.text
    assert stats.stats()["builds"] == builds


def test_tensorrts_own_refusal_is_recognised(real_gpu, built):
    if build.installed_flavour() != "rtx" or not gpus.why_tensorrt_cannot_run(real_gpu):
        pytest.skip("needs TensorRT-RTX on a card that it does not support")
    from tftrt_py.runtime.trt_plan import GpuRefused, LoadedPlan

    (record, blobs), target = built, gpus.target_for(real_gpu)
    with pytest.raises(GpuRefused, match="compute capability"):
        LoadedPlan(record, record.plans[0], blobs[record.plans[0].digest], target, DiskCache(target))
