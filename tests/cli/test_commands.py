import json

import numpy as np
import pytest
import tensorflow as tf

from tests.tools.models import freeze, interrupted, layer, pair, rows
from tftrt_py.cli.main import main

SMALL = ["--minimum_segment_size=1", "--backend=cpu"]


@pytest.fixture
def tftrt(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return run


def test_convert_verify_and_restore(tftrt, tmp_path):
    original = pair(interrupted)[0]
    np.savez("a.npz", x=rows())
    np.save("b.npy", rows(3).astype(np.float64))
    status, out, err = tftrt("convert", original, "new", "--samples=a.npz, b.npy", "--report=r.json", *SMALL)
    assert status == 0
    assert out.startswith("2 engines, with 6 of 8 nodes")
    assert "Writing the model" in err
    assert json.loads((tmp_path / "r.json").read_text())["nodes_converted"] == 6

    assert "Verified" in tftrt("verify", "--input", original, "--output=new", "--samples=a.npz")[1]
    assert "already exists" in tftrt("convert", original, "new")[2]
    assert tftrt("restore", "new", "plain")[0] == 0
    assert b"TRTEngineOp" not in (tmp_path / "plain/saved_model.pb").read_bytes()
    np.testing.assert_allclose(tf.saved_model.load("plain").serve(rows())["y"], interrupted(rows()), atol=1e-6)


def test_saved_model_clis_form(tftrt):
    words = "--output_dir new --tag_set serve tensorrt --precision_mode FP16 --minimum_segment_size 1"
    assert tftrt("convert", "--dir", pair()[0], *words.split())[0] == 0
    assert "3 nodes, fp16" in tftrt("inspect", "new")[1]


@pytest.mark.parametrize(
    "line, key",
    [
        ("plan {0} --compare", "comparison"),
        ("inspect {1}", "engines"),
        ("verify {0} {1}", "outputs"),
        ("bench {0} {1} --seconds=0", "measurements"),
        ("export {1} bundle --noweights", "files"),
        ("restore {1} plain", "output"),
        ("doctor", "checks"),
    ],
)
def test_json_is_all_that_goes_to_stdout(line, key, tftrt, tmp_path):
    status, out, _ = tftrt(*(word.format(*pair()) for word in line.split()), "--json", "--report", "r.json")
    assert status == 0
    assert json.loads(out)[key]
    assert (tmp_path / "r.json").read_text() == out


def test_a_plan_that_falls_short_fails_and_still_writes_its_page(tftrt, tmp_path):
    status, out, err = tftrt("plan", pair(interrupted)[0], "--require_full_conversion", "--html=p.html", *SMALL)
    assert status == 1
    assert "AsString" in out
    assert "AsString" in (tmp_path / "p.html").read_text()
    assert err.endswith("2 nodes would not convert.\n")
    assert tftrt("plan", pair()[0], "--require_full_conversion", *SMALL)[0] == 0


def test_optimize_takes_a_list_or_a_rewriter_config(tftrt, tmp_path):
    freeze(tmp_path / "model.pb", layer)
    (tmp_path / "config.pbtxt").write_text('custom_optimizers { name: "TensorRTOptimizer" }')
    for how in ("--optimizers=constfold,tensorrt", "--rewriter_config=config.pbtxt"):
        assert tftrt("optimize", "model.pb", "new.pb", "--outputs=y", how, "--overwrite", *SMALL)[0] == 0
        assert "1 engine" in tftrt("inspect", "new.pb")[1]


@pytest.mark.parametrize(
    "line, message",
    [
        ("covert", "Did you mean 'convert'"),
        ("convert missing new", "does not exist"),
        ("convert {0} new --precision=fp8", "precision must be one of"),
        ("convert {0} new --shapes=x:8x24:1x24:4x24", "min <= opt <= max"),
        ("convert {0} new --report=nowhere/r.json", "there is no folder nowhere"),
        ("convert {0} new --report=.", "is a folder"),
        ("convert {0} new --report={0}/saved_model.pb", "overlaps"),
        ("convert {0} new --report=new", "overlaps"),
        ("plan {0} --html=nowhere/p.html", "there is no folder"),
        ("restore {0} new", "has no engines"),
        ("export {0} new", "has no engines"),
        ("export {1} new --format=zip", "bundle or triton"),
        ("bench {0} {1} --seconds=nan", "seconds must be"),
        ("optimize {0} new --rewriter_config=missing", "missing"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(line, message, tftrt, tmp_path):
    status, out, err = tftrt(*(word.format(*pair()) for word in line.split()))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
