"""Runs each engine of a bundle, compares it with the fp32 graph on ONNX Runtime, and times it."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tftrt_py.errors import InvalidOption, TftrtError
from tftrt_py.runtime import gpus, reasons
from tftrt_py.runtime.bundle import read_bundle
from tftrt_py.runtime.check import Result, check_engine
from tftrt_py.runtime.engine import choose_backend

_ROW = "{:<9} {:<9} {:<9} {:>9} {:>10} {:>10}  {}"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tftrt_py.runtime", description=__doc__)
    parser.add_argument("bundle", type=Path, help="a folder that `tftrt export` wrote")
    parser.add_argument("--json", type=Path, help="write the JSON here instead of after the table")
    parser.add_argument("--batch", type=int, help="the size of each dynamic first dimension")
    parser.add_argument("--seconds", type=float, default=0.2, help="time each engine this long (0.2)")
    parser.add_argument("--only", default="", help="run only engines whose name contains this")
    arguments = parser.parse_args(argv)
    if arguments.batch is not None and arguments.batch < 1:
        parser.error("--batch must be at least 1")
    return arguments


def _row(result: Result) -> str:
    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    text = f"{result.engine} {result.shapes} {result.detail}"
    return _ROW.format(
        result.status,
        result.backend or "-",
        result.precision,
        number(result.error, ".1e"),
        number(result.first_call_ms, ".1f"),
        number(result.median_ms, ".3f"),
        "".join(character if character.isprintable() else " " for character in text).rstrip(),
    )


def _run(arguments: argparse.Namespace) -> int:
    backend, reason = choose_backend(None)
    if backend == "native":
        raise InvalidOption(f"No backend can run the bundle: {reason}. Unset TFTRT_BACKEND.")
    results: list[Result] = []
    for record, blobs in read_bundle(arguments.bundle):
        if arguments.only not in record.name:
            continue
        if not results:
            no_plans = "" if backend == "tensorrt" else ", so no TensorRT plan is executed"
            print(f"Running on {reasons.BACKENDS[backend]}{no_plans}: {reason}\n")
            print(_ROW.format("status", "backend", "precision", "error", "first ms", "median ms", "engine"))
        results.append(check_engine(record, blobs, backend, seconds=arguments.seconds, batch=arguments.batch))
        print(_row(results[-1]), flush=True)
    if not results:
        raise InvalidOption(f"{arguments.bundle} has no engine whose name contains {arguments.only!r}.")
    counts = Counter(result.status for result in results)
    print("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()))
    gpu = gpus.chosen_gpu()
    report = {
        "backend": backend,
        "reason": reason,
        "gpu": gpu and dataclasses.asdict(gpu),
        "tensorrt_version": gpus.target_for(gpu).version if gpu and backend == "tensorrt" else None,
        "counts": counts,
        "engines": [dataclasses.asdict(result) for result in results],
    }
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    else:
        print(json.dumps(report))
    return 0 if counts["ok"] and counts.keys() <= {"ok", "skipped"} else 1


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_parse(argv))
    except (TftrtError, OSError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
