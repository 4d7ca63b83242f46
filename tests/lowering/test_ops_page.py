from pathlib import Path

from tftrt_py.lowering.ops_page import WEIGHT_OPS, render
from tftrt_py.lowering.registry import RULES

TF_TRT_OPS = """
Abs Acos Acosh Add AddN AddV2 ArgMax ArgMin Asin Asinh Atan Atanh AvgPool AvgPool3D BatchMatMul
BatchMatMulV2 BiasAdd Cast Ceil ClipByValue CombinedNonMaxSuppression ConcatV2 Const Conv2D
Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 Cos Cosh DataFormatVecPermute DepthToSpace
DepthwiseConv2dNative Div Einsum Elu Equal Erf Exp ExpandDims FakeQuantWithMinMaxArgs
FakeQuantWithMinMaxVars Fill Floor FloorDiv FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 GatherV2
Greater GreaterEqual Identity IdentityN LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot
LogicalOr MatMul Max MaxPool MaxPool3D Maximum Mean Min Minimum Mul Neg OnesLike Pack Pad Pow Prod
QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 Range ReadVariableOp RealDiv Reciprocal Relu Relu6
Reshape ResizeBilinear ResizeNearestNeighbor Round Rsqrt Select SelectV2 Selu Shape Sigmoid Sign Sin
Sinh Slice Snapshot Softmax Softplus Softsign SpaceToDepth Split Sqrt Square SquaredDifference Squeeze
StopGradient StridedSlice Sub Sum Tan Tanh Tile TopKV2 Transpose Unpack VariableV2 ZerosLike
_CopyFromHostToGpu
"""


def test_every_op_of_tf_trt_is_covered():
    wanted = set(TF_TRT_OPS.split())
    assert len(wanted) == 120
    assert wanted - set(RULES) - set(WEIGHT_OPS) == set()


def test_the_page_has_a_row_for_each_rule():
    page = render()
    assert all(f"| `{op}` |" in page for op in RULES if op not in WEIGHT_OPS)
    assert "| `Cumsum` | floats, int32, int64, narrow integers | The axis must be constant. |" in page


def test_the_page_in_the_docs_is_current():
    stored = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")
    assert stored == render(), "run python -m tftrt_py.lowering.ops_page"
