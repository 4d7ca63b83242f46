import os
import threading

import pytest

from tftrt_py.runtime import cache, settings
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.gpus import Gpu, Target

GPU = Gpu(0, "Card", "8.9", 1 << 30, 13000)
TARGET = Target(GPU, "rtx", "1.7")


def test_entries_are_private_and_belong_to_one_target():
    DiskCache(TARGET).write("a.verdict", b"passed")
    assert DiskCache(TARGET).read("a.verdict") == b"passed"
    assert DiskCache(Target(GPU, "rtx", "1.8")).read("a.verdict") is None
    assert settings.cache_dir().stat().st_mode & 0o077 == 0


def test_entry_cannot_lead_outside_the_cache():
    with pytest.raises(ValueError, match="cannot name"):
        DiskCache(TARGET).write("x/../../a.verdict", b"passed")


@pytest.mark.parametrize("problem", ["shared", "a file"])
def test_unusable_folder_keeps_nothing_and_says_so(problem, caplog):
    if problem == "shared":
        DiskCache(TARGET).write("a.plan", b"code")
        settings.cache_dir().chmod(0o777)
    else:
        settings.cache_dir().touch()
    disk = DiskCache(TARGET)
    with disk.building("a"):
        disk.write("a.plan", b"code")
    assert disk.read("a.plan") is None
    assert len(caplog.records) == 1


def test_least_recently_used_entries_go_and_other_files_stay(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    disk = DiskCache(TARGET)
    (settings.cache_dir() / "notes.txt").write_bytes(bytes(5000))
    for name in "ab":
        disk.write(name, bytes(1000))
    for path in settings.cache_dir().iterdir():
        os.utime(path, (1, 1))
    disk.read("a")
    disk.write("c", bytes(1000))
    assert [disk.read(name) is not None for name in "abc"] == [True, False, True]
    assert (settings.cache_dir() / "notes.txt").exists()


def test_one_builder_at_a_time():
    entered = threading.Event()

    def build():
        with DiskCache(TARGET).building("a"):
            entered.set()

    with DiskCache(TARGET).building("a"):
        threading.Thread(target=build).start()
        assert not entered.wait(0.2)
    assert entered.wait(30)
