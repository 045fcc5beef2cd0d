"""The `torch.compile` back end, which hands PyTorch's graphs to the compiler in C++.

Dynamo captures a graph, and AOTAutograd turns it into functional ATen graphs for the forward and
the backward pass. `program` splits each into regions, `region` builds a region's graph IR with the
converters in `aten`, and `sluice.executable` compiles and runs it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from sluice.backend.artifacts import collecting_kernels
from sluice.backend.options import Options
from sluice.backend.program import build_program
from sluice.backend.tracing import trace_to_aten


def compile_fx(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo, `torch.fx.symbolic_trace` or `torch.export`."""
    settings = Options.parse(mode, options)
    if torch._guards.TracingContext.try_get() is None:
        # Dynamo supplies the guards, without which other inputs would give wrong results.
        return torch.compile(module, backend=partial(compile_fx, mode=mode, options=options))
    build = partial(build_program, options=settings)
    if not torch._functorch.config.force_autograd_cache:  # Which `aot_compile` sets.
        return trace_to_aten(module, example_inputs, build, settings)

    from sluice.backend.saved_function import SavedFunction

    without_cache = {"force_autograd_cache": False, "bundled_autograd_cache": False}
    with collecting_kernels() as kernels, torch._functorch.config.patch(without_cache):
        function = trace_to_aten(module, example_inputs, build, settings)
    given = {"options": dict(options)} if options else {"mode": mode}
    return SavedFunction(module, function, given, kernels)
