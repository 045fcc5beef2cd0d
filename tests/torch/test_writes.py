"""Every op that writes, forward and backward, over operands and gradients that lie in every way."""

import itertools
import os

import pytest
import torch

from tests.torch.eager import assert_matches_eager, compiled, significant_strides

aten = torch.ops.aten

# Each is a view with the given shape, of a matrix of BASE's shape.
BASE = (9, 10)
LAYOUTS = {
    "plain": lambda base, m, n: base.view(-1)[: m * n].view(m, n),
    "expanded": lambda base, m, n: base[1, :n].expand(m, n),
    "scalar": lambda base, m, n: base[1, 2].expand(m, n),
    "transposed": lambda base, m, n: base.view(-1)[: m * n].view(n, m).t(),
    "sliced": lambda base, m, n: base[1 : 1 + 2 * m : 2, 2 : 2 + n],
    "sliced and transposed": lambda base, m, n: base[2 : 2 + n, 1 : 1 + m].t(),
    "overlapping": lambda base, m, n: base.view(-1)[3 : 2 + m + n].unfold(0, n, 1),
}

# Each is Python over x and y of shape (4, 4), distinct rows i, distinct columns j, and a mask.
FUNCTIONAL = """
    x.slice_scatter(y[:, :2], 1, 1, 3) | x.slice_scatter(y[:2], 0, 1, 4, 2) | x.slice_scatter(y)
    x.select_scatter(y[2], 0, 1) | x.select_scatter(y[0], 1, -1) | x.diagonal_scatter(y[1, :3], 1)
    x.clone().copy_(y) | aten.fill(x, y[1, 1])
    x.index_put((i,), y[:2]) | x.index_put((i * 0, i), y[0, :2], True) | x.index_add(1, i, y[:, :2])
    x.index_copy(0, i, y[:2]) | x.index_fill(1, i, 3) | x.index_reduce(0, i, y[:2], 'amax')
    x.scatter(1, j, y) | x.scatter(1, j, 5) | x.scatter_add(0, j // 2, y) | x.put(i, y[0, :2])
    x.scatter_reduce(1, j // 2, y, 'amin', include_self=False) | x.masked_fill(mask, y[1, 1])
    x.masked_scatter(mask, y)
"""
IN_PLACE = """
    x.copy_(y) | x.add_(y) | x.zero_() | x[1].copy_(y[2]) | x[:, 1::2].sub_(y[:, :2])
    x.t()[1:3].fill_(2) | x.diagonal(-1).copy_(y[0, :3]) | x.unbind(1)[0].detach().neg_()
    x.unfold(1, 2, 2)[:, 0].add_(y[:, :2])
    x.index_put_((i,), y[:2], True) | x.index_copy_(1, i, y[:, :2]) | x.scatter_(1, j, y)
    x.masked_fill_(mask, 1) | x.tril_() | x.clamp_(min=y)
"""


def steps(table):
    return [step.strip() for line in table.strip().splitlines() for step in line.split("|")]


class Gradient(torch.autograd.Function):
    """Sends back a gradient that lies in a given way. AOTAutograd would make a caller's dense."""

    @staticmethod
    def forward(context, result, layout):
        context.layout, context.shape = layout, result.shape
        return result.new_zeros(BASE)

    @staticmethod
    def backward(context, base):
        return LAYOUTS[context.layout](base, *context.shape), None


def combinations(targets, shift):
    """Of the target's, the source's and the gradient's layout. By default each comes once."""
    names, count = list(LAYOUTS), len(LAYOUTS)
    if os.environ.get("SLUICE_TEST_ALL_MODES"):
        return list(itertools.product(targets, names, names))
    return [
        (targets[k % len(targets)], names[(k + shift) % count], names[(k + shift // 2) % count])
        for k in range(count)
    ]


def operation(step, device):
    i = torch.tensor([3, 1], device=device)
    j = torch.tensor([[2, 0, 1, 3], [1, 3, 2, 0], [0, 1, 2, 3], [3, 2, 0, 1]], device=device)
    mask = torch.arange(16, device=device).view(4, 4) % 3 == 0
    return eval(f"lambda x, y: {step}", {"aten": aten, "i": i, "j": j, "mask": mask})


def bases(count, device, requires_grad):
    """Distinct whole numbers, so that results are exact."""
    generator = torch.Generator().manual_seed(count)
    numbers = torch.randperm(count * BASE[0] * BASE[1], generator=generator).view(count, *BASE)
    return [x.float().to(device).requires_grad_(requires_grad) for x in numbers]


def outcomes(program, count, device):
    inputs = bases(2 * count, device, True)
    results, handles = program(inputs[:count], inputs[count:])
    gradients = torch.autograd.grad(handles, inputs, bases(count, device, False), allow_unused=True)
    gradients = [x * 0 if g is None else g for x, g in zip(inputs, gradients, strict=True)]
    return list(zip(results, gradients[:count], gradients[count:], strict=True))


def assert_same(cases, actual, expected, step=""):
    for case, ours, theirs in zip(cases, actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda m, c=case: f"{c}: {m}")
        if "index_fill" not in step:  # Later releases of PyTorch trace other strides for it.
            assert significant_strides(ours[0]) == significant_strides(theirs[0]), case


WRITABLE = ["plain", "sliced", "sliced and transposed"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("shift", "step"), list(enumerate(steps(FUNCTIONAL) + steps(IN_PLACE))))
def test_views_made_in_the_graph(device, shift, step):
    op, is_in_place = operation(step, device), step in steps(IN_PLACE)
    cases = combinations(WRITABLE if is_in_place else list(LAYOUTS), shift)

    def program(targets, sources):
        results, handles = [], []
        for (of_x, of_y, of_gradient), target, source in zip(cases, targets, sources, strict=True):
            target = target * 2
            x = LAYOUTS[of_x](target, 4, 4)
            result = op(x, LAYOUTS[of_y](source * 3, 4, 4))
            results.append((target if is_in_place else result).detach())
            handles.append(Gradient.apply(x if is_in_place else result, of_gradient))
        return results, handles

    actual = outcomes(compiled(program, fullgraph=True), len(cases), device)
    assert_same(cases, actual, outcomes(program, len(cases), device), step)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("shift", "step"), list(enumerate(steps(FUNCTIONAL) + steps(IN_PLACE))))
def test_views_as_inputs(device, shift, step):
    op = operation(step, device)
    cases = combinations(WRITABLE if step in steps(IN_PLACE) else list(LAYOUTS), shift)
    cases = list(dict.fromkeys(case[:2] for case in cases))

    def program(pairs):
        return [op(x, y) for x, y in pairs]

    def results_and_targets(run):
        inputs = bases(2 * len(cases), device, False)
        views = [LAYOUTS[name](x, 4, 4) for name, x in zip(sum(cases, ()), inputs, strict=True)]
        results = run(list(zip(views[::2], views[1::2], strict=True)))
        return list(zip(results, inputs[::2], strict=True))

    actual = results_and_targets(compiled(program, fullgraph=True))
    assert_same(cases, actual, results_and_targets(program), step)


# Each addresses the storage of b, which has BASE's shape.
BY_STORAGE = """
    b.as_strided_scatter(y, (4, 4), (2, 11), 3) | b.t().as_strided_scatter(y, (4, 4), (2, 11), 3)
    b[2:].as_strided_scatter(y, (4, 4), (2, 11), 23)
    b[2:, ::2].as_strided_scatter(y, (4, 4), (4, 1), 9)
    b[1].expand(4, 10).as_strided_scatter(y, (4, 4), (1, 5), 7) | b.fill_diagonal_(7)
    b[1:, 1::2].select_scatter(y[0, :1].expand(5), 0, 1).as_strided((4, 4), (10, 1), 11) * 1
    b.as_strided((4, 4), (1, 20), 5).add_(y)
"""


@pytest.mark.parametrize("step", steps(BY_STORAGE))
def test_writes_by_strides_and_offset(device, step):
    op = eval(f"lambda b, y: {step}")
    b, y = bases(2, device, False)
    assert_matches_eager(lambda b, y: (op(b * 2, y + 1) + 1, op(b, y)), b, y[:4, :4])


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_sum_is_zero_where_it_was_overwritten(device, dynamic):
    total = compiled(lambda x, y: x.slice_scatter(y, 1, 1, 3).sum(), dynamic=dynamic)
    for rows in (3, 5, 0):
        x, y = (torch.ones(rows, n, device=device, requires_grad=True) for n in (4, 2))
        total(x, y).backward()
        assert (x.grad.tolist(), y.grad.tolist()) == ([[1, 0, 0, 1]] * rows, [[1, 1]] * rows)


def test_a_write_through_a_broadcast_reaches_every_copy(device):
    def write(row, new):
        rows = (row * 2).expand(3, 4)
        rows[1] = new
        return rows + 1

    assert_matches_eager(write, *torch.arange(8.0, device=device).view(2, 4))


def test_a_write_into_a_broadcast_input_is_refused(device):
    rows = torch.zeros(4, device=device).expand(3, 4)
    with pytest.raises(RuntimeError, match="single memory location"):
        compiled(lambda rows: rows[1].add_(1) * 2)(rows)
