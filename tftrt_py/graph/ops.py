"""What TensorFlow's op registry says about an op, and the families that the passes treat alike."""

from __future__ import annotations

from collections.abc import Mapping

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import op_def_registry

from tftrt_py.graph.types import dtype_name

ARGUMENT = "_Arg"
INPUTS = frozenset({ARGUMENT, "Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})
MERGES = frozenset({"Merge", "RefMerge"})
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
DATAFLOW_CONTROL = SWITCHES | MERGES | ENTERS | EXITS | NEXT_ITERATIONS | {"LoopCond", "ControlTrigger"}
PASS_THROUGH = frozenset({"Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "NoOp"})
VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})
VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)
# Marked stateful only so that they are not optimized away. Their one effect is to raise.
CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})

ENGINE = "TRTEngineOpV2"
LEGACY_ENGINE = "TRTEngineOp"  # TF-TRT's own.
WEIGHTS = "TRTWeightsV2"
LOAD_PACK = "TRTLoadPackV2"

MAX_OUTPUTS = 1_000_000

_MISSING = AttrValue(i=1)  # One output, of no known type.
_known: dict[str, OpDef] = {}


def op_def(op: str) -> OpDef | None:
    # A miss is not remembered, since an op library may be loaded later.
    if op not in _known and (found := op_def_registry.get(op)) is not None:
        _known[op] = found
    return _known.get(op)


def attr_or_default(definition: OpDef | None, attrs: Mapping[str, AttrValue], name: str) -> AttrValue | None:
    if name in attrs:
        return attrs[name]
    for attr in definition.attr if definition else ():
        if attr.name == name and attr.HasField("default_value"):
            return attr.default_value
    return None


def output_args(definition: OpDef, attrs: Mapping[str, AttrValue]) -> list[tuple[str, str, bool]]:
    """For each output of a node: its argument's name, its type, and whether it is a reference."""

    def attr(name: str) -> AttrValue:
        return attr_or_default(definition, attrs, name) or _MISSING

    outputs = []
    for arg in definition.output_arg:
        if arg.type_list_attr:
            types = list(attr(arg.type_list_attr).list.type)
        else:
            types = [arg.type or attr(arg.type_attr).type]
            if arg.number_attr:
                types *= min(attr(arg.number_attr).i, MAX_OUTPUTS)
        outputs += [(arg.name, dtype_name(enum), arg.is_ref) for enum in types]
    return outputs
