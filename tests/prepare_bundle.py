"""Writes one small bundle with the graph of every rule's test, and of any converted models, for a check on a GPU.

python -m tests.prepare_bundle BUNDLE [CONVERTED_MODEL ...]
"""

import sys
from pathlib import Path

import pytest

from tftrt_py.runtime.bundle import write_bundle
from tftrt_py.runtime.pack import BlobSet
from tftrt_py.tools.stored import StoredModel


class Collector:
    """A pytest plugin that keeps each graph that the harness would have built."""

    def __init__(self):
        self.records, self.blobs = [], []

    def add(self, name, record, blobs):
        record.name = name
        record.build.build_at_runtime, record.build.max_runtime_builds = True, 1
        self.records.append(record)
        self.blobs.append(blobs)

    @pytest.fixture(autouse=True)
    def _collect(self, request, monkeypatch):
        from tests import harness

        real_build = harness.build

        def build(record, blobs):
            real_build(record, blobs)  # It may narrow the record's ranges.
            # With an infinite weight, whether a result is NaN depends on what a backend folds.
            if "[infinite" not in request.node.name:
                self.add(f"{request.node.name}/{len(self.records)}", record, blobs)

        monkeypatch.setattr(harness, "build", build)


def main(bundle, *models):
    collector = Collector()
    if status := pytest.main(["--quiet", str(Path(__file__).parent / "lowering")], [collector]):
        sys.exit(status)
    for path in models:
        model = StoredModel(path)
        for record in model.records.values():
            collector.add(f"{model.path.name}/{record.name}", record, model.blobs)
    write_bundle(bundle, collector.records, BlobSet(*collector.blobs), weights=False)
    size = sum(file.stat().st_size for file in Path(bundle).iterdir())
    print(f"Wrote {len(collector.records)} engines in {size / 2**20:.2f} MiB. Run: python -m tftrt_py.runtime {bundle}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
