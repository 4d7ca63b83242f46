"""Writes the supported-ops page from the rules: `python -m tftrt_py.lowering.ops_page [PATH]`."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path

import tftrt_py.lowering.rules  # noqa: F401
from tftrt_py.lowering.registry import FLOATS, NARROW, RULES, TENSORS, Rule

# These need no rule, since what they read is stored in the engine or handed to it.
WEIGHT_OPS = ("Const", "ReadVariableOp", "ResourceGather", "VariableV2")

_GROUPS = {"floats": FLOATS, "narrow integers": NARROW}
_INTRODUCTION = """\
# Supported ops

These {count} ops can run inside an engine. Any other op stays in TensorFlow, and so does a node that is
outside its op's limits. `tftrt plan` lists such nodes of your model, each with its reason.

- {weights} become an engine's weights or inputs, and are not in the table.
- "floats" are {floats}. bfloat16 ops are computed in float32, and each result is rounded.
- "narrow integers" are {narrow}. They are computed in int32.
  The 16-bit ones cannot be an engine's input or output.
- "any" is those types, int32, int64 and bool, as far as the op takes them and its limits allow.
  float64, complex numbers and strings never enter an engine.
- Where TensorFlow would raise on a call's data, or an engine would give another answer, that call runs in
  TensorFlow. Examples are a bad index, a failed Assert, and NaN in Max, Min, ArgMax or TopKV2.

To write this page again, run `python -m tftrt_py.lowering.ops_page`.

| Op | Types | Limits |
|---|---|---|
"""


def _types(rule: Rule) -> str:
    if rule.dtypes is None or set(rule.dtypes) == set(TENSORS):
        return "any"
    names = list(rule.dtypes)
    for group, members in _GROUPS.items():
        if set(members) <= set(names):
            names = [group if name in members else name for name in names]
    return ", ".join(dict.fromkeys(names))


def _limits(rule: Rule) -> str:
    return (inspect.getdoc(rule.function) or "").partition("\n")[0].replace("|", "\\|")


def render() -> str:
    rules = {op: RULES[op] for op in sorted(RULES, key=str.lower) if op not in WEIGHT_OPS}
    introduction = _INTRODUCTION.format(
        count=len(rules), weights=", ".join(WEIGHT_OPS), floats=", ".join(FLOATS), narrow=", ".join(NARROW)
    )
    return introduction + "".join(f"| `{op}` | {_types(r)} | {_limits(r)} |\n" for op, r in rules.items())


if __name__ == "__main__":
    Path(sys.argv[1] if len(sys.argv) > 1 else "docs/ops.md").write_text(render(), encoding="utf-8")
