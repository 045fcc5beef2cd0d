"""Habits of real files that the node tests don't show."""

import numpy as np
import onnx
import pytest

import sluice
from sluice.onnx import Backend
from tests.onnx.support import check, normal, parse


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_flattens_before_opset_13(op, opset):
    model = parse(f"(float[2,3,4] x) => (float[] y) {{ y = {op} <axis = 1> (x) }}", opset)
    check(model, x=normal(2, 3, 4))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (12, "Unsqueeze <axes = [0, -1]> (x)"),
        (12, "Squeeze (x)"),
        (9, "Slice <starts = [1, -3], ends = [1000, -1], axes = [1, 3]> (x)"),
        (10, "Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 7.0> (x)"),
        (10, "Clip <min = -0.5> (x)"),
        (12, "ReduceSum <axes = [1], keepdims = 0> (x)"),
        (9, "TopK <k = 2> (x)"),
        (7, 'Upsample <scales = [1.0, 1.0, 2.0, 2.0], mode = "linear"> (x)'),
    ],
)
def test_old_opsets_hold_in_attributes_what_is_now_an_input(opset, node):
    results = "y, places" if "TopK" in node else "y"
    check(
        parse(f"(float[1,2,3,4] x) => (float[] y) {{ {results} = {node} }}", opset),
        x=normal(1, 2, 3, 4),
    )


@pytest.mark.parametrize("inputs", ['x, "", scales', "x, empty, scales", "x, empty, empty, sizes"])
def test_resize_takes_an_empty_name_or_tensor_as_absent(inputs):
    model = parse(
        f'(float[1,1,3,4] x) => (float[] y) {{ y = Resize <mode = "linear"> ({inputs}) }}',
        13,
        empty=np.zeros(0, np.float32),
        scales=np.float32([1, 1, 2, 1.5]),
        sizes=[1, 1, 5, 3],
    )
    check(model, x=normal(1, 1, 3, 4))


def test_nodes_may_be_out_of_order_and_shapes_computed():
    model = parse(
        """(float[batch,2,3] x) => (float[] y) {
            y = Reshape (x, target)
            target = Concat <axis = 0> (first, rest)
            first = Gather (shape, zero)
            shape = Shape (x)
        }""",
        zero=[0],
        rest=[-1],
    )
    assert "concat" not in check(model, x=normal(5, 2, 3))


def test_an_initializer_listed_as_an_input_is_its_default():
    model = parse(
        "(float[2] x, float[2] w) => (float[2] y) { y = Mul (x, w) }", w=np.float32([2, 3])
    )
    assert Backend.prepare(model, "INTERPRETER").input_names == ["x"]
    check(model, x=normal(2))
    check(model, x=normal(2), w=np.float32([5, 7]))


def test_float16_in_int32_data_is_bit_patterns():
    model = parse("(float16[2] x) => (float16[2] y) { y = Add (x, w) }")
    weight = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT16, [2], [1.5, -2.0])
    assert list(weight.int32_data) == [0x3E00, 0xC000]
    model.graph.initializer.append(weight)
    check(model, x=np.float16([1, 1]))


def test_sparse_initializers_are_made_dense():
    model = parse("(float[2,2] x) => (float[2,2] y) { y = Add (x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([4, 5]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    check(model, x=normal(2, 2))


def test_negative_indices_count_from_the_end(device):
    node = onnx.helper.make_node("Gather", ["x", "i"], ["y"])
    (y,) = Backend.run_node(node, [np.arange(1, 6), np.int64([-1, -3, 0])], device)
    assert y.tolist() == [5, 3, 1]


def test_local_functions_nest_and_pass_attributes():
    functions = """
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Twice <slope> (a) => (c) {
            b = local.Leaky <alpha: float = @slope> (a)
            c = local.Leaky (b)
        }
        <domain: "local", opset_import: ["" : 21]>
        Leaky <alpha: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @alpha> (a) }
    """
    model = parse(
        "(float[2] x) => (float[2] y) { y = local.Twice <slope = 0.5> (x) }", 21, functions
    )
    (y,) = Backend.run_model(model, [np.float32([-8, 8])], "INTERPRETER")
    assert y.tolist() == [-1, 8]


def test_four_bit_weights_in_blocks_keep_their_dequantize():
    model = parse(
        """(float[2,4] x) => (float[2,3] y) {
            w = DequantizeLinear <axis = 0, block_size = 2> (q, scale)
            y = MatMul (x, w)
        }""",
        scale=normal(2, 3),
    )
    model.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [4, 3], list(range(-8, 4)))
    )
    assert "dequantize" in check(model, x=normal(2, 4))


def test_sequences_work_inside_a_model():
    model = parse(
        """(float[5,2] x) => (float[] y, float[] z) {
            parts = SplitToSequence (x, two)
            y = SequenceAt (parts, last)
            fewer = SequenceErase (parts)
            more = SequenceInsert (fewer, y, zero)
            z = ConcatFromSequence <axis = 0> (more)
        }""",
        two=2,
        last=-1,
        zero=0,
    )
    check(model, x=normal(5, 2))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,jk,k->...i", [(2, 3, 4), (4, 5), (5,)]),
        ("iij,kj", [(3, 3, 2), (4, 2)]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    node = onnx.helper.make_node("Einsum", list("abc"[: len(shapes)]), ["y"], equation=equation)
    (y,) = Backend.run_node(node, operands, "INTERPRETER")
    np.testing.assert_allclose(y, np.einsum(equation, *operands), atol=1e-5)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_stop_at_each_sequence_s_length(op, gates):
    model = parse(
        f"""(float[4,2,3] x, int32[2] lengths) => (float[] y, float[] h) {{
            y, h = {op} <hidden_size = 5, direction = "bidirectional"> (x, w, r, b, lengths)
        }}""",
        w=normal(2, gates * 5, 3),
        r=normal(2, gates * 5, 5),
        b=normal(2, gates * 10),
    )
    check(model, x=normal(4, 2, 3), lengths=np.int32([4, 2]))


def test_dynamically_quantized_products_take_a_zero_point_for_each_column():
    model = parse(
        """(float[2,3,4] x) => (int32[] y) {
            q, scale, zero = DynamicQuantizeLinear (x)
            y = MatMulInteger (q, w, zero, zeros)
        }""",
        w=np.arange(20, dtype=np.uint8).reshape(4, 5),
        zeros=np.uint8([1, 2, 3, 4, 5]),
    )
    check(model, tolerance=0, x=normal(2, 3, 4))


def test_an_index_out_of_range_is_an_error():
    node = onnx.helper.make_node("Gather", ["x", "i"], ["y"])
    with pytest.raises(sluice.InputError, match="out of range"):
        Backend.run_node(node, [normal(5, 2), np.int64([1, 5])])
