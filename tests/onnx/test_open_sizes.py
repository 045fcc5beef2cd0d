"""Sizes, branches and loops that depend on data: one compile serves every input."""

import numpy as np
import pytest

import sluice
from sluice.onnx import Backend
from tests.onnx.support import (
    COUNTED_LOOP,
    DETECTOR,
    assert_close,
    compilations_for,
    normal,
    parse,
    scenes,
    truth,
)


def test_a_detector_compiles_once_for_any_count_of_boxes(device):
    assert compilations_for(DETECTOR, scenes(), device) <= 2  # Or none.


def test_masks_that_are_equal_by_chance_are_checked(device):
    model = parse(
        """(float[8] a, float[8] b) => (float[] y) {
            p = Greater (a, zero)
            q = Greater (b, zero)
            u = Compress (a, p)
            v = Compress (b, q)
            y = Add (u, v)
        }""",
        zero=np.float32(0),
    )
    steps = np.arange(8, dtype=np.float32)
    calls = [{"a": steps - n, "b": steps[::-1] - n} for n in (2, 4, 5, 7)]
    assert compilations_for(model, calls, device) == 1
    assert compilations_for(model, [*calls, {"a": steps - 6, "b": steps}], device) > 1  # Broadcast.
    with pytest.raises(sluice.InputError, match="Add node 'y'"):
        Backend.prepare(model, device).run([steps - 3, steps])


def test_durations_decide_the_length_of_speech(device):
    model = parse(
        """(float[n] durations) => (float[] y) {
            whole = Ceil (durations)
            total = ReduceSum <keepdims = 0> (whole)
            count = Cast <to = 7> (total)
            frames = Range (zero, count, one)
            flat = Cast <to = 1> (frames)
            real = Unsqueeze (flat, first)
            fine = Resize <mode = "linear"> (real, "", up)
            y = Resize (fine, "", down)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
        first=[0],
        up=np.float32([1, 300]),
        down=np.float32([1, 1 / 300]),
    )
    calls = [{"durations": np.abs(normal(n)) * 3} for n in range(3, 9)]
    assert compilations_for(model, calls, device) == 2


def test_a_branch_that_is_not_taken_does_not_run(device):
    model = parse(
        """(float[3] x, int64[2,2] at) => (float[] y) {
            top = ReduceMax <keepdims = 0> (at)
            fits = Less (top, three)
            y = If (fits) <
                then_branch = a () => (float[] t) { t = Gather (x, at) },
                else_branch = b () => (float[] e) { e = Neg (x) }>
        }""",
        three=np.int64(3),
    )
    calls = [{"x": normal(3), "at": np.full((2, 2), i)} for i in (9, 1, 2, 7)]
    assert compilations_for(model, calls, device) == 2


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrence_is_a_loop(op, gates, device):
    model = parse(
        f"""(float[t,2,3] x, int32[2] lengths) => (float[] y, float[] h) {{
            y, h = {op} <hidden_size = 4, direction = "bidirectional"> (x, w, r, "", lengths)
        }}""",
        w=normal(2, 4 * gates, 3),
        r=normal(2, 4 * gates, 4) / 2,
    )
    calls = [{"x": normal(t, 2, 3), "lengths": np.int32([t, t - 2])} for t in (12, 3, 40, 7)]
    assert compilations_for(model, calls, device) == 2


def test_a_loop_runs_as_long_as_its_data_says(device):
    calls = [{"x": np.float32([x, 1]), "most": np.array(n)} for x, n in [(1, 99), (30, 99), (1, 3)]]
    assert compilations_for(COUNTED_LOOP, calls, device) == 1
    last, all_turns = Backend.prepare(COUNTED_LOOP, device).run([np.float32([5, 1]), np.array(0)])
    assert (last.tolist(), all_turns.shape) == ([5, 1], (0, 2))


def test_loops_nest_and_one_whose_state_grows_is_unrolled():
    model = parse(
        """(float[2] x, int64 n) => (float[] y) {
            y = Loop (n, "", x) <body = a (int64 i, bool c, float[] s) => (bool d, float[] t) {
                d = Identity (c)
                u = Loop (n, "", s) <body = b (int64 j, bool e, float[] v) => (bool f, float[] w) {
                    f = Identity (e)
                    k = Cast <to = 1> (j)
                    w = Add (v, k)
                }>
                t = Concat <axis = 0> (u, x)
            }>
        }"""
    )
    compilations_for(model, [{"x": normal(2), "n": np.array(n)} for n in (3, 10, 0)])


def test_a_reshape_that_data_decides_is_checked():
    model = parse("(float[6] x, int64[2] shape) => (float[] y) { y = Reshape (x, shape) }")
    prepared = Backend.prepare(model, "CPU")
    for shape in [(2, 3), (3, 2), (-1, 1), (1, 6)]:
        assert_close(prepared.run([normal(6), np.array(shape)]), [normal(6).reshape(shape)])
    with pytest.raises(sluice.InputError, match="Reshape node 'y'"):
        prepared.run([normal(6), np.array([100, 100])])


@pytest.mark.parametrize("largest", [0, 1])
def test_long_rows_are_sorted_with_ties_in_order(largest):
    model = parse(
        f"(float[2,9000] x) => (float[] v, int64[] i) {{ v, i = TopK <largest={largest}> (x, k) }}",
        k=[700],
    )
    compilations_for(model, [{"x": normal(2, 9000).round(1)}], "CPU")


@pytest.mark.parametrize("length", [12, 1024, 1009])
def test_a_fourier_transform_of_any_length_is_numpys(length):
    model = parse(
        """(float[2,n,2] x) => (float[] y, float[] back) {
            y = DFT (x)
            back = DFT <inverse = 1> (y)
        }"""
    )
    x = normal(2, length, 2)
    wanted = np.fft.fft(x[..., 0] + 1j * x[..., 1])
    outputs = Backend.prepare(model, "INTERPRETER").run([x])
    assert_close(outputs, [np.float32(np.stack([wanted.real, wanted.imag], -1)), x])


def test_regions_of_any_size_are_sampled_as_in_onnxruntime(device):
    model = parse(
        """(float[2,3,9,11] x, float[n,4] boxes, int64[n] images) => (float[] y) {
            y = RoiAlign <output_height = 2, output_width = 3> (x, boxes, images)
        }"""
    )
    boxes = np.float32([[0, 0, 10, 8], [2.5, 1, 3, 7], [-3, -2, 14, 4], [4, 4, 4, 4]])
    inputs = {"x": normal(2, 3, 9, 11), "boxes": boxes, "images": np.int64([1, 0, 0, 1])}
    compilations_for(model, [inputs], device)


def test_a_seed_gives_onnxruntimes_first_numbers_and_then_others():
    model = parse("(float[4000] x) => (float[] y) { y = RandomNormalLike <seed = 5.0> (x) }")
    prepared, inputs = Backend.prepare(model, "CPU"), {"x": normal(4000)}
    first, second = prepared.run(inputs), prepared.run(inputs)
    assert_close(first, truth(model, inputs))
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.1


def test_random_choices_follow_their_odds():
    model = parse(
        """(float[1,3] logits, float[20000] odds) => (int32[] classes, float[] flags) {
            classes = Multinomial <sample_size = 20000, seed = 1.0> (logits)
            flags = Bernoulli <seed = 2.0> (odds)
        }"""
    )
    odds = np.float32([0.2, 0.5, 0.3])
    inputs = [np.log(odds)[None], np.full(20000, odds[0])]
    classes, flags = Backend.prepare(model, "INTERPRETER").run(inputs)
    assert np.bincount(classes[0]) / 20000 == pytest.approx(odds, abs=0.02)
    assert flags.mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    "device", ["CPU", "INTERPRETER", pytest.param("CUDA", marks=pytest.mark.gpu)]
)
def test_an_index_out_of_range_names_its_node_and_harms_no_later_run(device):
    model = parse(
        "(int64[2] ids) => (float[] y) { [lookup] rows = Gather (table, ids) y = Relu (rows) }",
        table=normal(5, 4),
    )
    prepared = Backend.prepare(model, device)
    for _ in range(3):
        with pytest.raises(sluice.InputError, match=r"out of range.* at node 'lookup'"):
            prepared.run([np.int64([1, 5])])
        assert_close(prepared.run([np.int64([1, 4])]), [np.maximum(normal(5, 4)[[1, 4]], 0)])
