"""Converters, which build the IR for ATen's ops. PyTorch decomposes most other ops into these.

A converter takes a Context and the op's arguments, with a Value for each tensor. Its result is
cast and reshaped to what PyTorch says that the op gives. If it declines, PyTorch runs the op.
"""

from sluice.backend.aten import (
    attention,
    creation,
    indexing,
    layers,
    pointwise,
    pooling,
    reductions,
    training,
    views,
)
from sluice.backend.aten.context import CONVERTERS, Context, Declined, fit

__all__ = [
    "CONVERTERS",
    "Context",
    "Declined",
    "attention",
    "creation",
    "fit",
    "indexing",
    "layers",
    "pointwise",
    "pooling",
    "reductions",
    "training",
    "views",
]
