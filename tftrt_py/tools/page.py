"""The page that `tftrt plan --html` writes. Text from the model is escaped, and none is in the script."""

from __future__ import annotations

import base64
import collections
import hashlib
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources

from tftrt_py.conversion.report import Report, percent, printable
from tftrt_py.tools.advice import Advice
from tftrt_py.tools.partition import Block, Picture

_COLOURS = 7  # The reasons with less work at stake share one more.


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _share(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else percent(share)


def render_page(model: str, report: Report, advice: Sequence[Advice], pictures: Sequence[Picture]) -> str:
    style, script = (resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    blocks = [block for picture in pictures for row in picture.rows for box in row for block in box]
    by_reason = collections.defaultdict(list)
    for block in blocks:
        if block.kind == "node":
            by_reason[block.detail].append(block)
    ranked = sorted(by_reason.values(), key=lambda same: (-sum(b.work_share for b in same), -len(same)))
    ranks = {block: rank for rank, same in enumerate(ranked) for block in same}
    ids = {block: f"b{number}" for number, block in enumerate(blocks)}
    tips = "".join(f"<li>{_text(item)}</li>" for item in advice)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>tftrt plan: {_text(model)}</title>
<style>{style}</style>
<h1>{_text(model)}</h1>
<p>{_text(report.headline())}</p>
<div class="share"><div style="width: {report.work_share:.1%}"></div></div>
{f"<h2>What would help</h2><ul>{tips}</ul>" if advice else ""}
{_legend(ranked)}
<div class="bar">
<input id="find" type="search" placeholder="Find a node, an op or a reason" aria-label="Find">
<span id="found"></span><span>Data flows down. Point at a block for its reason and its neighbours.</span>
</div>
{"".join(_section(picture, ids, ranks) for picture in pictures)}
<div id="tip" role="tooltip" hidden></div>
<script>{script}</script>
</html>
"""


def _legend(ranked: Sequence[Sequence[Block]]) -> str:
    rows = []
    for rank, same in enumerate(ranked):
        ops = ", ".join(op for op, _ in collections.Counter(block.label for block in same).most_common())
        rows.append(
            f'<tr><td><button class="c{min(rank, _COLOURS)}">{_text(same[0].detail)}</button></td>'
            f"<td>{len(same)}</td><td>{_text(_share(sum(block.work_share for block in same)))}</td>"
            f"<td>{_text(ops)}</td></tr>"
        )
    heading = "<tr><th>Reason</th><th>Nodes</th><th>Work</th><th>Ops</th></tr>"
    table = f'<div class="legend"><table>{heading}{"".join(rows)}</table></div>'
    return f"<h2>What stays in TensorFlow</h2>{table}" if rows else ""


def _section(picture: Picture, ids: Mapping[Block, str], ranks: Mapping[Block, int]) -> str:
    def chip(block: Block) -> str:
        colour = f" c{min(ranks[block], _COLOURS)}" if block in ranks else ""
        work = _text(f"{_share(block.work_share)} of the work") if block.kind in ("engine", "node") else ""
        more = f"<small>{work}</small><small>{_text(block.detail)}</small>" if block.kind == "engine" else ""
        return (
            f'<span id="{ids[block]}" class="block {block.kind}{colour}" tabindex="0" '
            f'data-name="{_text(block.name)}" data-detail="{_text(block.detail)}" data-work="{work}" '
            f'data-reads="{" ".join(ids[other] for other in block.reads)}">{_text(block.label)}{more}</span>'
        )

    def box(blocks: Sequence[Block]) -> str:
        return f'<div class="box {blocks[0].kind}s">{"".join(map(chip, blocks))}</div>'

    rows = "\n".join(f'<div class="row">{"".join(map(box, row))}</div>' for row in picture.rows)
    lines = '<svg><path class="skipping"/><path/></svg>'  # The script draws them.
    return f"<h2>{_text(picture.title)}</h2>\n<section>{lines}\n{rows}\n</section>\n"
