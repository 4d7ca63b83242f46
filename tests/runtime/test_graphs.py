import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.runtime.models import WEIGHT, dense, floats, model_of
from tftrt_py.runtime.cpu import CpuEngine
from tftrt_py.runtime.fold import fold_weights
from tftrt_py.runtime.graphs import load_graph, store_graph
from tftrt_py.runtime.output_shapes import shapes_depend_on_data
from tftrt_py.runtime.pack import BlobSet, DamagedPack, digest_of


def test_weights_are_stored_and_loaded_without_a_copy():
    model = load_graph(*dense())
    array = model.graph.initializers["w"].const_value.numpy()
    graph, weights = store_graph(model)
    assert list(weights) == [digest_of(WEIGHT)] and len(graph) < WEIGHT.nbytes
    assert np.shares_memory(np.asarray(weights[digest_of(WEIGHT)]), array)
    assert model.graph.initializers["w"].const_value.numpy() is array


@pytest.mark.parametrize("where", ["initializer", "attribute"])
def test_graph_cannot_refer_to_a_path(tmp_path, where):
    (tmp_path / "w").write_bytes(WEIGHT.tobytes())
    record, blobs = dense()
    proto = onnx.load_from_string(bytes(blobs[record.onnx_digest]))
    tensor = proto.graph.initializer[0]
    if where == "attribute":
        proto.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=tensor))
        tensor = proto.graph.node[-1].attribute[0].t
    tensor.external_data[0].value = str(tmp_path / "w")
    with pytest.raises(DamagedPack, match="outside its packs"):
        load_graph(record, BlobSet({record.onnx_digest: proto.SerializeToString()}, blobs))


FOLDS = [
    "t = Transpose<perm = [2, 0, 1]>(w) v = Mul(t, t)",
    "s = Constant<value = int64[2] {0, -1}>() v = Reshape(w, s)",
    "a, b = Split<axis = 2, num_outputs = 2>(w) v = Concat<axis = 2>(b, a)",
    "s = Constant<value = int64[2] {1, 3}>() a, v = Split<axis = 1>(w, s)",
    "v = Slice(w, minus_one, far, one, minus_one)",
    "v = Slice(w, far, far, one, minus_one)",
    "v = Slice(w, far, minus_one)",
    "h = Cast<to = 10>(w) v = Cast<to = 1>(h)",
    "i = Cast<to = 7>(w) j = Div(i, two) v = Cast<to = 1>(j)",
    "u = Unsqueeze(w, minus_one) n = Neg(u) v = Squeeze(n, minus_one)",
    "g = Gather<axis = 1>(w, minus_one) r = Reciprocal(g) q = Sqrt(r) v = Sub(w, q)",
]


@pytest.mark.parametrize("nodes", FOLDS)
def test_folding_agrees_with_onnx_runtime(nodes):
    numbers = {"one": [1], "two": [2], "minus_one": [-1], "far": [-100]}
    text = f"g (float x) => (float[A, B, C] y) {{ {nodes} y = Add(x, v) }}"
    model, x = model_of(text, w=9 * floats(3, 4, 5), **numbers), [np.array(1, np.float32)]
    expected = CpuEngine(model, optimize=False).run(x)[0]
    fold_weights(model)
    assert [node.op_type for node in model.graph] == ["Add"]
    assert "w" not in model.graph.initializers
    np.testing.assert_allclose(CpuEngine(model).run(x)[0], expected, rtol=1e-5)


def test_folding_does_not_grow_the_weights():
    text = """g (float[300, 300] x) => (float[300, 300] y) {
        outer = Mul(column, row)
        a = Transpose(w)
        b = Transpose(w)
        y = Sum(x, outer, a, b)
    }"""
    model = model_of(text, column=floats(300, 1), row=floats(1, 300), w=floats(300, 300))
    fold_weights(model)
    assert [node.op_type for node in model.graph] == ["Mul", "Sum"]
    assert sum(value.const_value.size for value in model.graph.initializers.values()) == 300 * 302


def test_weights_used_in_subgraphs_fold_into_the_main_graph():
    text = """g (bool c, float[32, 16] x) => (float[32, 16] y) {
        y = If(c) <
            then_branch = a () => (float[32, 16] p) { t = Transpose(w) p = Add(x, t) },
            else_branch = b () => (float[32, 16] q) { n = Neg(w) t = Transpose(n) q = Add(x, t) }>
    }"""
    model, x = model_of(text, w=WEIGHT), floats(32, 16)
    fold_weights(model)
    assert [node.op_type for node in ir.traversal.RecursiveGraphIterator(model.graph)] == ["If", "Add", "Add"]
    for condition, sign in ((True, 1), (False, -1)):
        np.testing.assert_array_equal(CpuEngine(model).run([np.array(condition), x])[0], x + sign * WEIGHT.T)


@pytest.mark.parametrize(
    "nodes, depends",
    [
        ("s = Shape(n) y = Reshape(x, s)", False),
        ("s = Abs(n) y = Reshape(x, s)", True),
        ("y = NonZero(x)", True),
    ],
)
def test_shapes_that_depend_on_data_are_recognised(nodes, depends):
    model = model_of(f"g (float[N] x, int64[M] n) => (float[A] y) {{ {nodes} }}")
    assert shapes_depend_on_data(model.graph) == depends
