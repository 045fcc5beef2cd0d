"""Compiles PyTorch's own samples of each op and compares with eager.

python -m tests.torch.opinfo [--device cuda] [--dtype float16 int32] [--interpret] [OP...]
"""

import argparse
import random
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.torch.eager import (
    compiled,
    copied,
    in_float64,
    recorded_fallbacks,
    significant_strides,
    tensors_in,
)

# Their results are random or unspecified, or lie outside their inputs.
_UNCOMPARABLE = """
    bernoulli cauchy empty empty_like empty_permuted empty_strided exponential geometric log_normal
    multinomial new_empty new_empty_strided normal pca_lowrank rand_like randint randint_like randn
    randn_like resize_ resize_as_ svd_lowrank uniform nn.functional.alpha_dropout
    nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d nn.functional.rrelu
    nn.functional.feature_alpha_dropout nn.functional.fractional_max_pool2d
    nn.functional.fractional_max_pool3d nn.functional.multi_head_attention_forward
    as_strided.partial_views
""".split()

_UNCOMPARABLE += [op.name for op in op_db if op.name.startswith("jiterator")]  # Not ATen ops.

OPS = {op.full_name: op for op in op_db if not {op.name, op.full_name} & set(_UNCOMPARABLE)}


def _samples(op, device, dtype, count, backward):
    torch.manual_seed(0)
    samples = [((s.input, *s.args), s.kwargs) for s in op.sample_inputs(device, dtype, backward)]
    samples = [sample for sample in samples if not sample[1].get("dropout_p")]
    return random.Random(0).sample(samples, min(count, len(samples)))


def _assert_close(actual, expected, exact):
    """Near eager, or else no further from float64 than eager is."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        if not expected.is_floating_point():
            raise
        exact = exact()
        finite = expected.isfinite() & exact.isfinite()
        torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
        error, eager_error = ((x - exact)[finite].abs().max() for x in (actual, expected))
        if (
            not error
            <= 2 * eager_error + 8 * torch.finfo(expected.dtype).eps * exact[finite].abs().max()
        ):
            raise


def _gradients(outputs, inputs):
    outputs, inputs = ([x for x in xs if x.requires_grad] for xs in (outputs, inputs))
    if not outputs:
        return []
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in outputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def check(op, device, dtype, count, interpret, backward=False):
    """Gives "lowered", "fell back", "strides differ" or "untraceable". Raises on a wrong result."""
    samples = _samples(op, device, dtype, count, backward)
    call = op.op
    if op.name == "nn.functional.scaled_dot_product_attention":
        call = torch.nn.functional.scaled_dot_product_attention  # Without OpInfo's seeding.

    def run_all(samples):
        return [call(*args, **kwargs) for args, kwargs in samples]

    def results(function, samples):
        samples = copied(samples)
        outputs = tensors_in(function(samples))
        return _gradients(outputs, tensors_in(samples)) if backward else outputs

    def run_compiled(compile):
        torch._dynamo.reset()
        return results(compile(run_all, fullgraph=True, dynamic=False), samples)

    expected = results(run_all, samples)
    if not expected:
        return "untraceable"

    def compare(actual):
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            _assert_close(*pair, lambda i=i: results(run_all, in_float64(samples))[i])

    try:
        with recorded_fallbacks() as fallbacks:
            actual = run_compiled(lambda f, **settings: compiled(f, interpret, **settings))
        compare(actual)
    except Exception as ours:
        try:
            compare(
                run_compiled(
                    lambda f, **settings: torch.compile(f, backend="aot_eager", **settings)
                )
            )
        except Exception:
            return "untraceable"  # PyTorch's tracing fails by itself.
        raise ours
    for a, b in zip(actual, expected, strict=True):
        if (
            not backward
            and b.layout == torch.strided
            and significant_strides(a) != significant_strides(b)
        ):
            return "strides differ"
    return "fell back" if fallbacks else "lowered"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=6, help="of each op and dtype")
    parser.add_argument("--shard", default="1/1", help="I/N: every N-th op, from the I-th on")
    parser.add_argument("--interpret", action="store_true", help="check the front end alone")
    parser.add_argument("--backward", action="store_true", help="compare gradients")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    first, step = map(int, arguments.shard.split("/"))
    totals = Counter()
    for name in list(arguments.ops)[first - 1 :: step]:
        for dtype in (getattr(torch, each) for each in arguments.dtype):
            if dtype not in OPS[name].supported_dtypes(arguments.device):
                continue
            try:
                verdict = check(
                    OPS[name],
                    arguments.device,
                    dtype,
                    arguments.samples,
                    arguments.interpret,
                    arguments.backward,
                )
                print(name, dtype, verdict, flush=True)
            except Exception as error:
                verdict = "WRONG"
                print(name, dtype, verdict, repr(error)[:400], flush=True)
            totals[verdict] += 1
    print(dict(totals))
    return int(totals["WRONG"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
