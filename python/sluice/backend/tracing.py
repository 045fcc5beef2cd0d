"""From Dynamo's graph to functional ATen graphs, by AOTAutograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from sluice.backend.decompositions import decompositions
from sluice.backend.lowerings import kept_opaque
from sluice.backend.options import Options


def trace_to_aten(
    module: GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: Callable[[GraphModule], Callable[..., Any]],
    options: Options,
) -> Callable[..., Any]:
    """`compile_aten` gets the forward graph now, and any backward graph when it is first needed."""
    trains = torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in example_inputs
    )
    backend = aot_autograd(
        fw_compiler=lambda graph, _inputs: compile_aten(graph),
        decompositions=decompositions(options, trains),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    with kept_opaque(trains):
        return backend(module, example_inputs)
