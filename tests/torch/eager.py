"""Comparisons with eager PyTorch."""

import contextlib
import logging
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# With this set, the tests check the front end alone, on the reference interpreter.
INTERPRET = bool(os.environ.get("SLUICE_TEST_INTERPRET"))


def compiled(program, interpret=INTERPRET, **settings):
    if interpret:
        settings["options"] = {**settings.get("options", {}), "interpret": True}
    return torch.compile(program, backend="sluice", **settings)


@contextlib.contextmanager
def recorded_fallbacks():
    """Gives the list of ops that compiles meanwhile leave to PyTorch."""
    names = []

    def record(entry):
        names.extend(entry.args[0].split(", "))
        return False

    logging.getLogger("sluice").addFilter(record)
    try:
        yield names
    finally:
        logging.getLogger("sluice").removeFilter(record)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copied(tree):
    return tree_map_only(torch.Tensor, lambda x: x.clone(), tree)


def in_float64(tree):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def significant_strides(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def aliasing(tensors):
    """For each tensor, the first of them that has its storage."""
    storages = [x.untyped_storage().data_ptr() or id(x) for x in tensors]
    return [storages.index(storage) for storage in storages]


def assert_matches_eager(function, *inputs, run=None, **tolerances):
    """In values, dtypes, strides and aliasing, of the results and of the inputs afterwards."""
    ours, theirs = copied(inputs), copied(inputs)
    actual = tensors_in([ours, (run or compiled(function, fullgraph=True))(*ours)])
    expected = tensors_in([theirs, function(*theirs)])
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    assert list(map(significant_strides, actual)) == list(map(significant_strides, expected))
    assert aliasing(actual) == aliasing(expected)


def assert_as_accurate(actual, eager, exact, factor=2):
    """The error against float64 is at most `factor` times eager's, plus one rounding."""
    actual, eager, exact = (
        torch.cat([x.detach().flatten() for x in tensors_in(tree)])
        for tree in (actual, eager, exact)
    )
    assert actual.dtype == eager.dtype
    rounding = torch.finfo(eager.dtype).eps * exact.norm()
    error, eager_error = (actual - exact).norm(), (eager - exact).norm()
    assert error <= factor * eager_error + rounding, f"error {error:.3g}, eager's {eager_error:.3g}"
