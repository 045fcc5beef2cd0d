"""From Dynamo's graph to functional ATen graphs, by AOTAutograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sluice import slicing
from sluice._native import runtime
from sluice.backend.causal_masks import mark_causal_attention
from sluice.backend.channels_last import prefer_channels_last
from sluice.backend.decompositions import composites_kept_whole, decompositions
from sluice.backend.flex_attention import drop_lists_by_key
from sluice.backend.layouts import is_plain
from sluice.backend.options import Options
from sluice.backend.saved import drop_aliases, narrow_pool_positions, widen_attention_sums

_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, torch.SymInt, int)


def trace_to_aten(
    module: GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: Callable[[GraphModule], Callable[..., Any]],
    options: Options,
) -> Callable[..., Any]:
    """`compile_aten` gets the forward graph now, and any backward graph when it is first needed."""
    direct: list[Callable[..., Any]] = []  # The function, if it needs no wrappers.

    def compile_inference(graph: GraphModule, _inputs: Any) -> Callable[..., Any]:
        graph.meta["is_inference"] = True
        if "causal_masks" not in options.disable:
            mark_causal_attention(graph.graph)
        program = compile_aten(graph)
        if getattr(program, "ignores_modes", False) and _is_plain_call(graph, example_inputs):
            direct.append(_called_directly(program))
        return program

    def partition(joint: GraphModule, inputs: Any, **settings: Any) -> Any:
        drop_aliases(joint.graph)
        drop_lists_by_key(joint.graph, options)
        if "causal_masks" not in options.disable:
            mark_causal_attention(joint.graph)
        if "channels_last" not in options.disable:
            prefer_channels_last(joint.graph)
        narrow_pool_positions(joint.graph)
        widen_attention_sums(joint.graph)
        joint.recompile()
        return min_cut_rematerialization_partition(joint, inputs, **settings)

    trains = _may_need_gradients(module, example_inputs)
    if trains:
        _slice_attention(module)
    backend = aot_autograd(
        fw_compiler=lambda graph, _inputs: compile_aten(graph),
        inference_compiler=compile_inference,
        decompositions=decompositions(options, trains),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with composites_kept_whole(trains), _keeping_offsets(module):
        wrapped = backend(module, example_inputs)
    return wrapped if trains or not direct else direct[0]


def _called_directly(program: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    facts = torch._guards.TracingContext.get().fw_metadata
    updated = facts.mutated_graph_handled_indices_seen_by_autograd
    if not updated:
        return lambda *arguments: program(list(arguments))

    def call(*arguments: Any) -> Any:
        try:
            return program(list(arguments))
        finally:  # A GPU is at work meanwhile.
            torch.autograd.graph.increment_version([arguments[i] for i in updated])

    return call


def _keeping_offsets(module: GraphModule) -> AbstractContextManager[Any]:
    """PyTorch's cache of traced results forgets where in its storage a scatter's result starts.

    Views that were taken before the write are placed from there. Tracing is slower without the
    cache, so it is off only if the program writes to an input that has an offset.
    """
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    if not any(_is_written_at_an_offset(x) for x in inputs if isinstance(x, torch.Tensor)):
        return nullcontext()
    return patch.object(torch._guards.TracingContext.get().fake_mode, "cache_enabled", False)


def _is_written_at_an_offset(x: torch.Tensor) -> bool:
    has_offset = is_plain(x) and not statically_known_true(x.storage_offset() == 0)
    return has_offset and (x.is_inference() or x._version > 0)


def _slice_attention(module: GraphModule) -> None:
    """In a background job with `--slice always`, cuts attention once and for all.

    Its gradient must be cut as it was, or dropout's masks would differ, and a higher client may
    come between the two.
    """
    attend = torch.nn.functional.scaled_dot_product_attention
    changed = set()
    for graph_module in module.modules():
        if not isinstance(graph_module, GraphModule):
            continue
        for node in graph_module.graph.find_nodes(op="call_function", target=attend):
            device = node.meta["example_value"].device
            if device.type == "cuda" and (seconds := runtime.future_slice_seconds(device.index)):
                node.target = slicing.attention
                node.args = (seconds, *node.args)
                changed.add(graph_module)
    for graph_module in changed:
        graph_module.recompile()


def _may_need_gradients(module: GraphModule, inputs: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
        return True
    # The program may turn them on by itself, as torch.func.grad does.
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(getattr(value, "grad_fn", None) is not None for value in values)


def _is_plain_call(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrappers, which cost more than a small kernel, have nothing to do."""
    facts = torch._guards.TracingContext.get().fw_metadata
    return (
        all(type(x) in _PLAIN_INPUTS for x in inputs)
        and len(graph.graph.find_nodes(op="placeholder")) == len(inputs)
        and not facts.mutated_inp_runtime_indices
        and all(
            x.output_type is OutputType.non_alias and not x.dynamic_dims for x in facts.output_info
        )
        and facts.grad_enabled_mutation is None
        and not facts.tokens
    )
