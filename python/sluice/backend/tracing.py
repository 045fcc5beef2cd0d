"""From Dynamo's graph to functional ATen graphs, by AOTAutograd."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from sluice.backend.aten import CONVERTERS
from sluice.backend.calls import LIBRARY_OPS
from sluice.backend.lowerings import USER_LOWERINGS, kept_opaque
from sluice.backend.options import Options

aten = torch.ops.aten

# Beyond PyTorch's core set.
_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d addmv
    as_strided_copy batch_norm_backward diag diagonal_scatter dist elu grid_sampler_2d leaky_relu
    linalg_vector_norm narrow_copy native_batch_norm native_group_norm permute_copy tril_indices
    triu_indices unbind_copy upsample_bicubic2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d view_copy
"""


@cache
def _pytorch_decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    table = {**core_aten_decompositions(), **more}
    return {
        op: rule for op, rule in table.items() if op not in CONVERTERS and op not in LIBRARY_OPS
    }


def _decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    def stays_whole(op: Any) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        return op in USER_LOWERINGS or (is_random and options.fallback_random)

    return {op: rule for op, rule in _pytorch_decompositions().items() if not stays_whole(op)}


def trace_to_aten(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: Callable[[torch.fx.GraphModule], Callable[..., Any]],
    options: Options,
) -> Callable[..., Any]:
    """`compile_aten` gets the forward graph now, and any backward graph when it is first needed."""
    backend = aot_autograd(
        fw_compiler=lambda graph, _inputs: compile_aten(graph),
        decompositions=_decompositions(options),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    with kept_opaque(example_inputs):
        return backend(module, example_inputs)
