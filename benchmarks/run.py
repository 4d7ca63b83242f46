"""Runs tftrt beside its peers, and rewrites the tables and the chart of docs/performance.md."""

import argparse
import json
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

import psutil

from benchmarks.page import write_page
from benchmarks.process import ROOT, Row, run_module
from benchmarks.suites import Suites, attempt

# Conversion comes first, because the others use what it writes.
SUITES = ("conversion", "inference", "scaling", "serving", "real")
OPTIONAL_RUNTIMES = ("xla", "tf2onnx", "openvino", "int8")
PACKAGES = ("tensorflow", "onnxruntime", "tf2onnx", "openvino", "tensorrt_rtx_cu12")


def names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def path(text: str) -> Path:
    return Path(text).resolve()


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--models", type=path, help="a folder of NAME/ SavedModels or NAME.pb, each with a sample NAME.npz")
    add("--corpus", type=path, help="a folder of conformance cases, for the suite `real`")
    add("--suites", type=names, default=SUITES, help=f"of {','.join(SUITES)}; empty to only write the page")
    add("--only", type=names, default=[], help="the names of the models or rows to run")
    add("--skip", type=names, default=[], help=f"of {','.join(OPTIONAL_RUNTIMES)}")
    add("--seconds", type=float, default=4, help="how long to time a model on its sample (4)")
    add("--work", type=path, default=ROOT / "build/benchmarks", help="for models and results.json")
    add("--page", type=path, default=ROOT / "docs/performance.md", help="the page to rewrite")
    flags = parser.parse_args()
    for given, known in ((flags.suites, SUITES), (flags.skip, OPTIONAL_RUNTIMES)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(known)}")
    for wanted in (flags.models, flags.corpus, flags.page):
        if wanted and not wanted.exists():
            parser.error(f"{wanted} does not exist")
    return flags


def machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {package.name.lower().replace("-", "_"): package.version for package in distributions()}
    return (
        f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, no GPU. Python {platform.python_version()}, "
        + ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    )


def failures(row: Row, where: str) -> Iterator[str]:
    if "failed" in row:
        yield f"{where}: {row['failed']}: {' '.join(row['detail'].split())[-300:]}"
    for key, inner in row.items():
        if isinstance(inner, dict):
            yield from failures(inner, f"{where} {key}")


def main() -> None:
    flags = parse_flags()
    flags.work.mkdir(parents=True, exist_ok=True)
    suites = Suites(flags.models, flags.corpus, flags.work, flags.only, flags.skip, flags.seconds)
    jobs = [(suite, name, job) for suite in SUITES if suite in flags.suites for name, job in getattr(suites, suite)()]
    if flags.suites and not jobs:
        sys.exit("Nothing to run. Check --models, --corpus and --only.")
    store = flags.work / "results.json"
    results = json.loads(store.read_text()) if store.exists() else {}
    run_module("compileall", ROOT / "tftrt_py")  # As pip has done for the peers.
    started = time.perf_counter()
    for number, (suite, name, job) in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}, {time.perf_counter() - started:.0f} s] {suite} {name}", flush=True)
        row = results.setdefault(suite, {})[name] = attempt(job) | {"machine": machine()}
        store.write_text(json.dumps(results, indent=1))
        for line in failures(row, f"    {name}"):
            print(line, flush=True)
    write_page(flags.page, results)
    print(f"Done in {time.perf_counter() - started:.0f} s. Wrote {flags.page} and {store}.")


if __name__ == "__main__":
    main()
