"""A dry run with its explanation: what would help, how the segmenters compare, and a picture."""

from __future__ import annotations

import dataclasses
import os
import time
from dataclasses import dataclass
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef

from tftrt_py.api import PathLike, converting
from tftrt_py.conversion.report import Report, percent, plural
from tftrt_py.conversion.steps import Conversion, Progress
from tftrt_py.options import SEGMENTERS, Options
from tftrt_py.tools.advice import Advice, advise, converted_nodes, work_share
from tftrt_py.tools.page import render_page
from tftrt_py.tools.partition import Picture, draw_partition
from tftrt_py.tools.text import table


@dataclass
class SegmenterResult:
    segmenter: str
    engines: int
    engines_before_merging: int
    nodes_converted: int
    work_share: float
    seconds: float


@dataclass
class Explanation:
    model: str
    report: Report
    advice: list[Advice]
    comparison: list[SegmenterResult]
    pictures: list[Picture]
    failure: str | None

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict() | {
            "advice": list(map(dataclasses.asdict, self.advice)),
            "comparison": list(map(dataclasses.asdict, self.comparison)),
            "failure": self.failure,
        }

    def to_html(self) -> str:
        """One page that needs no other file."""
        return render_page(self.model, self.report, self.advice, self.pictures)

    def __str__(self) -> str:
        lines = [str(self.report)]
        if self.advice:
            lines += ["What would help:", *(f"  - {item}" for item in self.advice)]
        if self.comparison:
            heading = ("segmenter", "engines", "before merging", "nodes", "work", "seconds")
            rows = [
                (*dataclasses.astuple(result)[:4], percent(result.work_share), f"{result.seconds:.2f}")
                for result in self.comparison
            ]
            lines += ["The segmenters compared:", *table([heading, *rows])]
        return "\n".join(lines)


def explain(
    input: PathLike | GraphDef,
    samples: Any = None,
    *,
    compare: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Explanation:
    """What `tftrt plan` prints. It takes the options of `convert`. See docs/tools.md."""
    with converting(input, Options.of(**options), samples, progress) as conversion:
        plan, failure = conversion.plan(), None
        if conversion.options.require_full_conversion and plan.refusals:
            failure = f"require_full_conversion is set, and {plural(len(plan.refusals), 'node')} would not convert."
        return Explanation(
            "GraphDef" if isinstance(input, GraphDef) else os.fspath(input),
            conversion.report,
            advise(conversion, plan),
            [_try_segmenter(conversion, name) for name in SEGMENTERS if compare],
            draw_partition(conversion.views, plan),
            failure,
        )


def _try_segmenter(conversion: Conversion, name: str) -> SegmenterResult:
    unmerged = conversion.what_if(segmenter=name, merge_segments=False)
    started = time.perf_counter()
    plan = conversion.what_if(segmenter=name)
    seconds = time.perf_counter() - started
    return SegmenterResult(
        name, len(plan.segments), len(unmerged.segments), converted_nodes(plan), work_share(plan), seconds
    )
