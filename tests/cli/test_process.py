import os
import signal
import subprocess
import sys

import pytest

from tests.tools.models import freeze, layer
from tftrt_py.cli.commands import COMMANDS
from tftrt_py.cli.main import main
from tftrt_py.tf.graphdef_model import GraphDefModel


def python(*words):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)


def test_help_and_bad_flags_need_no_tensorflow():
    script = f"""
import sys
from tftrt_py.cli.main import main
assert main([]) == main(["--version"]) == 0
assert all(main([name, "--help"]) == 0 for name in {list(COMMANDS)})
assert main(["convert", "a", "b", "--precision=fp8"]) == 2
assert not {{"tensorflow", "numpy"}} & set(sys.modules)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert max(text.count("\n") for text in result.stdout.split("usage:")) < 32


def test_stderr_has_our_progress_and_none_of_tensorflows_noise(tmp_path):
    model = freeze(tmp_path / "model.pb", layer)
    result = python("-m", "tftrt_py", "convert", model, tmp_path / "new.pb", "--minimum_segment_size=1")
    assert result.returncode == 0
    assert result.stdout.startswith("1 engine")
    assert [line for line in result.stderr.splitlines() if not line.endswith("...")] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_write_leaves_nothing(number, tmp_path, monkeypatch, capsys):
    def write(self, path, rewritten):
        path.write_bytes(b"half a model")
        signal.raise_signal(number)

    monkeypatch.setattr(GraphDefModel, "write", write)
    model, handler = freeze(tmp_path / "model.pb", layer), signal.signal(number, signal.default_int_handler)
    try:
        assert main(["convert", str(model), str(tmp_path / "new.pb"), "--backend=cpu"]) == 128 + number
    finally:
        assert signal.signal(number, handler) is signal.default_int_handler
    assert capsys.readouterr().err.endswith("tftrt: interrupted\n")
    assert list(tmp_path.iterdir()) == [model]
