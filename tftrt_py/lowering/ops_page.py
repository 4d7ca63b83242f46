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
- "floats" are {floats}.
- "narrow integers" are {narrow}. They are computed in int32.
- "any" is those types, int32, int64 and bool, as far as the op takes them and its limits allow.
  float64 and strings never enter an engine. complex64 can pass only from RFFT or Complex to
  IRFFT, Real, Imag or ComplexAbs.
- Where TensorFlow would raise on a call's data, or an engine would give another answer, that call runs in
  TensorFlow. Examples are a bad index, a failed Assert, and NaN in Max, Min, ArgMax or TopKV2.

## Known differences from TensorFlow

- Softmax of a row that holds NaN or +inf is all NaN.
- With ONNX Runtime 1.23, the newest for Python 3.10, Erf of NaN is 1 on the CPU engine.
- Sigmoid's far negative tail is right to about 1e-7 absolute, so its relative error can be large.
- A REFLECT pad of zero on an empty axis does not raise.
- A graph that is bfloat16 to begin with computes in float32, and each op's result is rounded.
- int16 and uint16 tensors cannot be an engine's inputs or outputs.

These match TensorFlow on the CPU engine, but are unverified on a GPU:

- the order of ties in ArgMax, ArgMin, TopK and non-maximum suppression;
- nearest-neighbour resizing with dynamic sizes;
- outputs whose size depends on the data, as those of Where, DynamicPartition and suppression do, and
  those of an If whose branches give different shapes.

## Control flow

- **If and Case** convert when every node of every branch does, the condition is a scalar, and the results
  agree in rank. On TensorRT-RTX, an If inside an If, or a Case of three or more branches, needs results of
  static shape.
- **While** converts when every node of its body and condition does, its variables keep their shapes, and no
  shape in the body depends on the iteration. Keras's LSTM, GRU and SimpleRNN are such loops, also with masks
  or in both directions.
- **A TensorList** (`tf.TensorArray` in a `tf.function`) converts when all its readers and writers do and its
  elements have one shape. A loop that grows one needs a bound, such as `maximum_iterations`.
- **TensorFlow 1** Switch, Merge, Enter, Exit, NextIteration and TensorArray ops do not convert.
- **Random ops and writes to variables** do not convert, and neither does a loop or branch that holds one.

A loop or branch that does not convert whole stays in TensorFlow, and the ops inside it can form engines of
their own. That holds for TensorFlow 1 frames too.

## Ops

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
