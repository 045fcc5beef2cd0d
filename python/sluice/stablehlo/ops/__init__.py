"""Importing this fills the table of converters."""

from sluice.stablehlo.ops import control, indexing, movement, pointwise, products, reductions

__all__ = ["control", "indexing", "movement", "pointwise", "products", "reductions"]
