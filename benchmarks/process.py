"""Runs work in a process of its own, and measures that process.

As a script, it is the other end of `isolated`.
"""

import contextlib
import importlib
import json
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

Row = dict[str, Any]

ROOT = Path(__file__).parent.parent
LIMIT_SECONDS = 300
POLL_SECONDS = 0.05
QUIET_POLL_SECONDS = 0.5  # A poll takes a millisecond or two from whatever is being timed.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # Every peer runs on the CPU, so tftrt has to as well.
    "TFTRT_BACKEND": "auto",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or each process may spend seconds compiling its imports.
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class Failed(Exception):
    """A measurement that gave no figure."""


def run_module(module: str, *arguments: object, poll: float = POLL_SECONDS) -> Row:
    """The wall time, the peak resident memory and the size of the process tree of `python -m module`."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=os.environ | ENVIRONMENT)
        peak, seen = 0, set[int]()
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            tree, resident = [process, *process.children(recursive=True)], 0
            seen.update(member.pid for member in tree)
            late = time.perf_counter() - started > LIMIT_SECONDS
            for member in tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    resident += member.memory_info().rss
                    if late:
                        member.kill()
            peak = max(peak, resident)
            time.sleep(poll)
        seconds = time.perf_counter() - started
        _, status, usage = ended
        if code := os.waitstatus_to_exitcode(status):
            log.seek(0)
            raise Failed(f"{module} ended with {code} after {seconds:.0f} s: {log.read()[-1500:]}")
    # The kernel's figure catches a spike between polls, but only of the largest process.
    return {"seconds": seconds, "bytes": max(peak, usage.ru_maxrss * 1024), "processes": len(seen)}


def isolated(module: str, function: str, *arguments: object) -> Row:
    """Calls a function of benchmarks.MODULE. It is given by name, so that the caller loads no TensorFlow."""
    with tempfile.TemporaryDirectory() as scratch:
        request, reply = Path(scratch, "request"), Path(scratch, "reply")
        request.write_bytes(pickle.dumps(arguments))
        run_module("benchmarks.process", module, function, request, reply, poll=QUIET_POLL_SECONDS)
        return json.loads(reply.read_text())


def serve(module: str, function: str, request: str, reply: str) -> None:
    work = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    Path(reply).write_text(json.dumps(work(*pickle.loads(Path(request).read_bytes()))))


if __name__ == "__main__":
    serve(*sys.argv[1:])
