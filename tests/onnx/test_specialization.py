"""One session serves many shapes and steering values, and compiles few times."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sluice.onnx import Backend
from tests.onnx.support import assert_close, compilations_for, normal, parse


def test_a_size_that_changes_becomes_a_symbol(device):
    model = parse(
        "(float[n,6] x) => (float[] y) { p = MatMul (x, w) y = Reshape (p, target) }",
        w=normal(6, 4),
        target=[-1, 2],
    )
    assert compilations_for(model, [{"x": normal(n, 6)} for n in range(2, 12)], device) == 2


def test_sizes_that_must_agree_are_found_to():
    model = parse(
        """(float[past] a, float[new] b, float[total] mask) => (float[] y) {
            all = Concat <axis = 0> (a, b)
            y = Add (all, mask)
        }"""
    )
    sizes = [(2, 3), (4, 2), (5, 5), (9, 4)]
    calls = [{"a": normal(p), "b": normal(n), "mask": normal(p + n)} for p, n in sizes]
    assert compilations_for(model, calls) == 2


def test_a_clamped_slice_is_right_on_both_sides_of_its_bound():
    model = parse("(float[n] x) => (float[] y) { y = Slice (x, start, end) }", start=[1], end=[6])
    assert compilations_for(model, [{"x": normal(n)} for n in (3, 4, 5, 8, 9, 2, 1, 0, 7)]) == 5


def test_an_op_that_needs_fixed_sizes_gets_them():
    model = parse('(float[n] x) => (float[] y) { y = Resize (x, "", by) }', by=np.float32([1.7]))
    assert compilations_for(model, [{"x": normal(n)} for n in (2, 4, 6, 4, 2)]) == 3


def test_each_branch_of_an_if_is_compiled_once():
    model = parse(
        """(float[2] x, bool[1] use_cache_branch) => (float[] y) {
            y = If (use_cache_branch) <
                then_branch = a () => (float[] t) { t = Concat <axis = 0> (x, x) },
                else_branch = b () => (float[] e) { e = Neg (x) }>
        }"""
    )
    calls = [{"x": normal(2) * i, "use_cache_branch": np.array([i % 2 == 0])} for i in range(6)]
    assert compilations_for(model, calls) == 2


def test_a_steering_value_is_copied():
    model = parse("(float[6] x, int64[2] shape) => (float[] y) { y = Reshape (x, shape) }")
    prepared = Backend.prepare(model, "INTERPRETER")
    shape = np.int64([2, 3])
    assert prepared.run([normal(6), shape])["y"].shape == (2, 3)
    shape[:] = 3, 2
    assert prepared.run([normal(6), shape])["y"].shape == (3, 2)


def test_threads_share_a_session_and_own_their_outputs(device):
    weight = normal(6, 4)
    model = parse("(float[n,6] x) => (float[] y, float[] x) { y = MatMul (x, w) }", w=weight)
    prepared = Backend.prepare(model, device)
    inputs = [normal(2 + i % 3, 6) * i for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(inputs, list(pool.map(prepared.run, inputs)), strict=True):
            assert_close(outputs, [x @ weight, x])
            assert not np.shares_memory(outputs["x"], x)
