"""Prints a table of the engines that each segmenter makes of a corpus's real models.

python -m benchmarks.strategies CORPUS
"""

import json
import sys
from pathlib import Path

import tftrt_py
from benchmarks.inference import case_arguments
from tftrt_py.options import SEGMENTERS


def main(corpus: Path) -> None:
    print(f"| Model | Nodes | {' | '.join(SEGMENTERS)} |\n|---|--:|{'--:|' * len(SEGMENTERS)}")
    for path in sorted(corpus.rglob("case.json")):
        case = json.loads(path.read_text())
        if case["group"] == "real":
            feed, ends = case_arguments(path.parent, case)
            plan = tftrt_py.explain(path.parent / case["model"], [feed], compare=True, minimum_segment_size=3, **ends)
            cells = [f"{r.engines_before_merging} → {r.engines} ({r.nodes_converted})" for r in plan.comparison]
            print(f"| {path.parent.name} | {plan.report.nodes_total} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
