"""Sluice's own matmuls and convolutions, as PyTorch programs meet them."""

import copy

import pytest
import torch
from torch import nn

from tests.torch.eager import assert_as_accurate, compiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_may_change_behind_autograds_back(dtype):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 48, 3, padding=1), nn.Conv2d(48, 48, 1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48 * 16, 70)).to(dtype)
    fast, x = compiled(model), torch.randn(5, 3, 8, 8, dtype=dtype)
    with torch.no_grad():
        for _ in range(3):
            assert_as_accurate(fast(x), model(x), copy.deepcopy(model).double()(x.double()))
            for weight in model.parameters():
                weight.data.normal_(std=0.1)
