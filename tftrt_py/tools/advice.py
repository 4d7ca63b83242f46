"""What a user could change so that more of a model converts."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tftrt_py.conversion.report import percent, plural, printable
from tftrt_py.conversion.steps import Conversion
from tftrt_py.graph.types import HANDLE_DTYPES
from tftrt_py.options import DEFAULT_MINIMUM_SEGMENT_SIZE
from tftrt_py.rewrite.plan import TOO_LITTLE_WORK, Plan, Refusal

_LISTED_OPS = 5
_NO_STRINGS = "No engine takes strings. To convert the whole model, decode or tokenize outside it."
_NO_RULE = "no lowering rule"
# The first pattern that is in a refusal's reason gives its remedy.
_REMEDIES = {
    "exclude_nodes|exclude_ops": "Narrow --exclude_nodes and --exclude_ops.",
    "max_engines": "Raise --max_engines.",
    "samples would supply it": "Pass --samples or --shapes, which give the ranks that the model leaves open.",
    "float64": "Export the model in float32: TensorRT has no float64.",
    "TensorFlow 1 control flow": "Export with tf.function: an If or While can go into an engine whole.",
    "stateful or random": "If state or randomness is left over from training, export with training=False.",
    "must be (a )?constant": "Export with constants for the operands that the reasons name.",
}


@dataclass
class Advice:
    text: str
    nodes: int  # Of those that stay in TensorFlow, how many it concerns.
    work_share: float

    def __str__(self) -> str:
        return printable(f"{self.text} ({plural(self.nodes, 'node')}, {percent(self.work_share)} of the work)")


def converted_nodes(plan: Plan) -> int:
    return sum(len(segment.nodes) for segment in plan.segments)


def total_work(plan: Plan) -> int:
    return max(1, sum(s.work for s in plan.segments) + sum(refusal.work for refusal in plan.refusals))


def work_share(plan: Plan) -> float:
    return sum(segment.work for segment in plan.segments) / total_work(plan)


def advise(conversion: Conversion, plan: Plan) -> list[Advice]:
    """With the most work at stake first."""
    remedies: dict[str, list[Refusal]] = collections.defaultdict(list)
    without_rule = []
    for refusal in plan.refusals:
        dtypes = {value.dtype for value in (*refusal.node.inputs, *refusal.node.outputs)}
        remedy = next((text for key, text in _REMEDIES.items() if re.search(key, refusal.reason)), None)
        if "string" in dtypes:
            remedies[_NO_STRINGS].append(refusal)
        elif remedy:
            remedies[remedy].append(refusal)
        elif _NO_RULE in refusal.reason and dtypes.isdisjoint(HANDLE_DTYPES):
            without_rule.append(refusal)
    if without_rule:
        remedies[_rule_remedy(without_rule)] = without_rule
    advice = [
        Advice(text, len(refusals), sum(refusal.work for refusal in refusals) / total_work(plan))
        for text, refusals in remedies.items()
    ]
    return sorted([*advice, *_smaller_segments(conversion, plan)], key=lambda item: -item.work_share)


def _rule_remedy(refusals: Sequence[Refusal]) -> str:
    ops = list(dict.fromkeys(refusal.node.op for refusal in sorted(refusals, key=lambda r: -r.work)))
    more = f" and {len(ops) - _LISTED_OPS} more" if len(ops) > _LISTED_OPS else ""
    return f"Add lowering rules for {', '.join(ops[:_LISTED_OPS])}{more}, as docs/extending.md shows."


def _smaller_segments(conversion: Conversion, plan: Plan) -> list[Advice]:
    """Plans again with the flag that it suggests, so that the gain is the real one."""
    reasons = {refusal.reason for refusal in plan.refusals}
    minimum = conversion.options.minimum_segment_size or DEFAULT_MINIMUM_SEGMENT_SIZE
    if TOO_LITTLE_WORK in reasons:
        size, caveat = minimum, "At these input shapes they look too small to gain"
    elif any("minimum_segment_size" in reason for reason in reasons):
        size, caveat = 1, "A small engine can cost more than it saves"
    else:
        return []
    other = conversion.what_if(minimum_segment_size=size)
    gained = converted_nodes(other) - converted_nodes(plan)
    text = (
        f"--minimum_segment_size={size} converts small segments too, "
        f"for {plural(len(other.segments), 'engine')} in all. {caveat}, so measure with `tftrt bench`."
    )
    return [Advice(text, gained, max(0.0, work_share(other) - work_share(plan)))] if gained > 0 else []
