"""Seeded programs of views, broadcasts and mutation. SLUICE_TEST_SEEDS says how many."""

import os
import random

import pytest
import torch

from tests.torch.eager import assert_matches_eager

# Each is Python over tensors a and b and an axis d of a. All are exact on small whole numbers.
_STEPS = """
    a + b | a - b * 2 | (a * b) % 7 | torch.maximum(a, b) | torch.where(a > b, a, -b) | a.abs()
    a.clamp(-3, 4) | a // 2 | a.to(torch.int32) | a.double() | a.clone() | a.contiguous()
    a.transpose(d, -1) | a.unsqueeze(d) | a.flatten() | a.reshape(-1, 2) | a.select(d, -1)
    a.narrow(d, 1, 2) | a[..., ::2] | a.unsqueeze(0).expand(2, *a.shape) | a.flip(d) | a.roll(1, d)
    a.sum(d) | a.amax(d, keepdim=True) | a - a.amin(d, keepdim=True) | a.argmax(d) | a.cumsum(d)
    torch.cat([a, b], d) | torch.nn.functional.pad(a, (1, 2), value=3) | a.chunk(2, d)[-1]
    a.gather(d, a.long() % a.size(d)) | a.scatter_add(d, a.long() % a.size(d), a) | a @ b.mT
    a.add_(1) | a.copy_(b.clone()) | a.select(d, 0).neg_() | a[..., 1::2].fill_(2)
    a.sub_(b.flip(0)) | a.masked_fill_(b > 0, -1) | a.transpose(0, d).mul_(-1)
"""
STEPS = [step.strip() for line in _STEPS.strip().splitlines() for step in line.split("|")]


def random_program(generator, inputs, length):
    """Tries random steps in eager, and keeps those that PyTorch accepts."""
    values = [x.cpu().clone() for x in inputs]
    lines = [f"def program({', '.join(f'v{i}' for i in range(len(values)))}):"]
    while len(lines) <= length:
        step = generator.choice(STEPS)
        i = generator.randrange(max(len(values) - 6, 0), len(values))
        j = generator.randrange(len(values))
        a, b = values[i], values[j]
        d = generator.randrange(max(a.ndim, 1))
        overlaps = 0 in a.stride() and "_(" in step
        if overlaps or a.numel() > 500 or ("@" in step and not a.is_floating_point()):
            continue
        try:
            values.append(eval(step, {"torch": torch, "a": a, "b": b, "d": d}))
        except (RuntimeError, IndexError):
            continue
        lines.append(f"a, b, d = v{i}, v{j}, {d}; v{len(values) - 1} = {step}")
    results = {*generator.sample(range(len(values)), 4), len(values) - 1}
    return "\n    ".join([*lines, f"return {', '.join(f'v{i}' for i in sorted(results))}"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("SLUICE_TEST_SEEDS", 8))))
def test_agrees_with_eager(device, seed):
    shapes = [(4, 6), (3, 4, 6), (6,), (4, 1)]
    inputs = [torch.randint(-4, 5, shape).float().to(device) for shape in shapes]
    source = random_program(random.Random(seed), inputs, 24)
    print(source)
    namespace = {"torch": torch}
    exec(source, namespace)
    assert_matches_eager(namespace["program"], *inputs)
