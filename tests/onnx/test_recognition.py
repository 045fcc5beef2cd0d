"""Spelled-out layers become whole ops, and near misses stay as they are."""

import numpy as np
import pytest

from tests.onnx.support import check, normal, parse

NUMBERS = {"one": 1, "two": 2, "three": 3, "half": 0.5, "eps": 1e-5, "root2": 2**0.5}
NUMBERS |= {"bend": 0.044715, "slope": 0.7978845608, "lowest": -3e38}

CENTRE = "m = ReduceMean <axes = [-1]> (x) d = Sub (x, m)"
ROOT = "p = Pow ({}, two) v = ReduceMean <axes = [{}]> (p) e = Add (v, eps) r = Sqrt (e)"
SCORES = "k = Transpose <perm = [0, 1, 3, 2]> (x) s = MatMul (x, k)"


def ops_of(nodes, **initializers):
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    graph = f"(float[2,3,4,4] x) => (float[] y) {{ {nodes} }}"
    model = parse(graph, 13, w=normal(4), b=normal(1, 4), **numbers, **initializers)
    lines = check(model, x=normal(2, 3, 4, 4)).splitlines()
    ops = [line.split(" = ")[1].split("(")[0] for line in lines if " = " in line]
    return [op for op in ops if op not in ("input", "constant", "full")]


@pytest.mark.parametrize(
    ("op", "nodes"),
    [
        (
            "layer_norm",
            f"{CENTRE} {ROOT.format('d', -1)} n = Div (d, r) g = Mul (n, w) y = Add (b, g)",
        ),
        ("rms_norm", f"{ROOT.format('x', -1)} i = Reciprocal (r) n = Mul (x, i) y = Mul (w, n)"),
        (
            "gelu",
            "a = Div (x, root2) e = Erf (a) g = Add (e, one) h = Mul (x, g) y = Mul (h, half)",
        ),
        (
            "gelu_tanh",
            "c = Pow (x, three) d = Mul (bend, c) s = Add (x, d) a = Mul (slope, s) t = Tanh (a)"
            " g = Add (one, t) h = Mul (half, x) y = Mul (h, g)",
        ),
        ("silu", "s = Sigmoid (x) y = Mul (s, x)"),
        ("attention", f"{SCORES} d = Div (s, two) p = Softmax (d) y = MatMul (p, x)"),
    ],
)
def test_a_spelled_out_layer_is_one_op(op, nodes):
    assert ops_of(nodes) == [op]


def test_attention_keeps_its_masks():
    masked = "c = Where (causal, s, lowest) a = Add (c, b) p = Softmax (a) y = MatMul (p, x)"
    assert ops_of(f"{SCORES} {masked}", causal=np.tri(4, dtype=bool)) == ["attention"]


@pytest.mark.parametrize(
    "nodes",
    [
        f"{ROOT.format('x', 2)} y = Div (x, r)",
        "a = Div (x, two) e = Erf (a) g = Add (e, one) h = Mul (x, g) y = Mul (h, half)",
        f"{SCORES} p = Softmax <axis = 2> (s) y = MatMul (p, x)",
        f"{SCORES} a = Add (s, b) d = Div (a, two) p = Softmax (d) y = MatMul (p, x)",
    ],
)
def test_a_near_miss_is_left_alone(nodes):
    assert not {"rms_norm", "gelu", "attention"} & set(ops_of(nodes))


@pytest.mark.parametrize("bias", ["", ", shift"])
def test_batch_norm_folds_into_the_convolution(bias):
    nodes = f"c = Conv (x, kernel{bias}) y = BatchNormalization (c, gain, shift, gain, variance)"
    vectors = {"gain": normal(5), "shift": normal(5)[::-1], "variance": normal(5) ** 2}
    assert ops_of(nodes, kernel=normal(5, 3, 2, 2), **vectors) == ["conv"]


@pytest.mark.parametrize("mask", [(5, 6), (2, 1, 3, 1, 6), (1, 2, 3, 5, 6)])
def test_groups_of_queries_may_broadcast_over_their_keys(mask):
    model = parse(
        """(float[2,2,3,5,4] q, float[2,2,1,4,6] k, float[2,2,1,6,7] v) => (float[] y) {
            s = MatMul (q, k) a = Add (s, mask) p = Softmax (a) y = MatMul (p, v)
        }""",
        mask=normal(*mask),
    )
    inputs = {"q": normal(2, 2, 3, 5, 4), "k": normal(2, 2, 1, 4, 6), "v": normal(2, 2, 1, 6, 7)}
    assert "= attention(" in check(model, **inputs)
