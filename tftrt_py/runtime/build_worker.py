"""The builder process: one JSON request a line on stdin, one JSON reply a line on stdout.

A request names a folder that holds the record in a pack, and receives the plan.
"""

from __future__ import annotations

import functools
import gc
import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from tftrt_py.errors import BuildError, TftrtError
from tftrt_py.runtime.buffers import map_file
from tftrt_py.runtime.pack import BlobSet, Pack, digest_of


def _read_requests(requests: queue.SimpleQueue[str]) -> None:
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)  # The parent is gone: stop, even in the middle of a build.


def _serve(builder: Any, request: dict[str, Any]) -> None:
    folder = Path(request["folder"])
    pack = Pack.open(folder / "request")
    (record,) = pack.engines.values()
    mapped = functools.cache(map_file)
    spans = {digest: mapped(path)[at : at + size] for digest, (path, at, size) in request["spans"].items()}
    with open(folder / "plan", "wb") as file:
        plan = builder.build(record, BlobSet(pack, spans), file)
    gc.collect()  # Graphs are cyclic, and hold their weights until collected.
    data = map_file(folder / "plan")
    plan.digest, plan.size = digest_of(data), len(data)
    (folder / "description").write_bytes(plan.SerializeToString())


def main(flavour: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()

    from tftrt_py.runtime.trt_build import PlanBuilder

    builder = PlanBuilder(flavour)
    gc.freeze()
    while True:
        request = json.loads(requests.get())
        reply: dict[str, Any] = {}
        try:
            _serve(builder, request)
        except BuildError as error:
            reply = {"error": str(error), "onnx_nodes": error.onnx_nodes}
        except (TftrtError, OSError) as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)
        gc.collect()


if __name__ == "__main__":
    main(sys.argv[1])
