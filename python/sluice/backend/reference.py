"""Runs a region in the reference interpreter, to tell a front-end fault from a back-end one."""

from collections.abc import Callable
from typing import Any

import torch

from sluice._native import graph as ir
from sluice.backend.options import Options
from sluice.backend.region import Region


def interpreted(region: Region, options: Options) -> Callable[..., Any]:
    region.graph.optimize(list(options.disable))

    def run(tensors: list[torch.Tensor], symbols: list[int]) -> list[torch.Tensor]:
        results = []
        outputs = region.graph.interpret([_to_bytes(tensor) for tensor in tensors], symbols)
        for data, (dtype, *layout, overwrites) in zip(outputs, region.outputs, strict=True):
            shape, strides = (ir.evaluate(sizes, symbols) for sizes in layout)
            if overwrites is None:
                results.append(
                    torch.empty_strided(shape, strides, dtype=dtype, device=region.device)
                )
            if data:
                target = results[-1] if overwrites is None else tensors[overwrites].detach()
                target.copy_(torch.frombuffer(bytearray(data), dtype=dtype).view(shape))
        return results

    return run


def _to_bytes(tensor: torch.Tensor) -> bytes:
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
