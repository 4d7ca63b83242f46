"""Builds TensorRT plans in one long-lived child process, because the builder can crash."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tftrt_py._proto.engine_pb2 import EngineRecord, Plan
from tftrt_py.errors import BuildError, InvalidOption
from tftrt_py.runtime import gpus
from tftrt_py.runtime.buffers import file_span, map_file
from tftrt_py.runtime.gpus import installed_flavour
from tftrt_py.runtime.pack import Blobs, read_blob, write_pack

__all__ = ["build_plan", "installed_flavour", "parse_compute_capabilities", "stop_builder", "warm_builder"]

_MAPPED_PLAN_BYTES = 8 << 20  # A mapping holds a file descriptor, so small plans are read instead.
_BIG_PLAN_BYTES = 64 << 20
_CAPABILITY = re.compile(r"(?:sm_?)?([1-9]\d?)\.?(\d)", re.IGNORECASE)


class _Child:
    def __init__(self, flavour: str) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in stop()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tftrt_py.runtime.build_worker", flavour],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            bufsize=0,
            # It imports what this process would, and nothing from the current folder.
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        status = self.process.wait()
        if status < 0:
            raise BuildError(f"TensorRT's builder crashed ({signal.strsignal(-status)})")
        self._output.seek(0)
        last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise BuildError(f"TensorRT's builder stopped with status {status}: {last_line}")

    def close_files(self) -> None:
        for file in (self.process.stdin, self.process.stdout, self._output):
            assert file is not None
            file.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.close_files()


_lock = threading.RLock()
_child: _Child | None = None


def warm_builder() -> None:
    """Starts the builder without waiting for it, if TensorRT is installed."""
    if installed_flavour():
        with _lock:
            _running_child()


def stop_builder() -> None:
    """Ends the builder and frees its memory. The next build starts another."""
    with _lock:
        _stop_child()


def build_plan(record: EngineRecord, blobs: Blobs) -> tuple[Plan, memoryview]:
    """A plan for the record's profiles, build settings and precision."""
    with _lock, tempfile.TemporaryDirectory(prefix="tftrt-build-") as name:
        child, folder = _running_child(), Path(name)
        request = _write_request(folder, record, blobs)
        try:
            reply = child.ask(request)
        except BaseException:  # After an interrupt too, or its reply would answer the next request.
            _stop_child()
            raise
        if "error" in reply:
            raise BuildError(reply["error"], tuple(reply.get("onnx_nodes", ())))
        plan = Plan.FromString((folder / "description").read_bytes())
        if plan.size >= _BIG_PLAN_BYTES:
            _stop_child()  # TensorRT and the allocator keep much of what a build used.
        if plan.size >= _MAPPED_PLAN_BYTES:
            return plan, map_file(folder / "plan")
        return plan, memoryview((folder / "plan").read_bytes())


def parse_compute_capabilities(values: Iterable[str | float]) -> tuple[str, ...]:
    """Spells each as "8.9", and checks that the TensorRT installed here can target it."""
    parsed = set()
    for value in values:
        match = _CAPABILITY.fullmatch(str(value).strip())
        if not match:
            raise InvalidOption(f"{value!r} is not a compute capability. Write it as 8.9, 89 or sm_89.")
        parsed.add(".".join(match.groups()))
    capabilities = tuple(sorted(parsed, key=float))
    flavour = installed_flavour() if capabilities else None
    if flavour == "rtx":
        targets = gpus.rtx_targets()
        advice = "For another card, convert on that card with classic TensorRT"
    elif flavour == "classic" and (gpu := gpus.chosen_gpu()):
        targets = (gpu.compute_capability,)
        advice = "It builds only for the GPU that it runs on, so convert on the target card"
    else:
        return capabilities
    if refused := [capability for capability in capabilities if capability not in targets]:
        raise InvalidOption(
            f"{gpus.PRODUCTS[flavour]} cannot build for compute capability "
            f"{', '.join(refused)}, only for {', '.join(targets)}. {advice}."
        )
    return capabilities


def _write_request(folder: Path, record: EngineRecord, blobs: Blobs) -> dict[str, Any]:
    from tftrt_py.runtime.graphs import weight_digests

    spans, in_memory = {}, []
    for digest in (record.onnx_digest, *weight_digests(record, blobs)):
        data = read_blob(blobs, digest)
        if span := file_span(data):
            spans[digest] = (*span, len(data))
        else:
            in_memory.append((digest, data))
    try:
        with open(folder / "request", "wb") as file:
            write_pack(file, [record], in_memory)
    except OSError as error:
        raise BuildError(f"cannot hand the weights to the builder ({error}); set TMPDIR") from None
    return {"folder": str(folder), "spans": spans}


def _running_child() -> _Child:
    global _child
    if _child is None or _child.process.poll() is not None:
        _stop_child()
        flavour = installed_flavour()
        if flavour is None:
            raise BuildError("no TensorRT that can build here is installed; run: pip install tensorrt-rtx-cu12")
        _child = _Child(flavour)
    return _child


@atexit.register
def _stop_child() -> None:
    global _child
    child, _child = _child, None
    if child is not None:
        child.stop()


def _disown_child() -> None:
    """A forked process must neither talk to its parent's builder nor keep it alive."""
    global _child, _lock
    if _child is not None:
        _child.close_files()
    _child, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_child)
