"""Spells out `flex_attention` and its gradient as ordinary ops between a few of Sluice's own.

The ops between act on the whole matrix of scores, and lowering sees to it that none is stored.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE, _vmap_for_bhqkv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from sluice.backend.aten import attention as ops
from sluice.backend.decompositions import decompositions
from sluice.backend.layouts import example
from sluice.backend.options import Options

_LN_2 = math.log(2)  # PyTorch keeps the logarithms to base 2.
_NO_KEYS = -1e38  # Stands in for a logarithm of zero, which would make weights NaN.


class _BlockMask(NamedTuple):
    """The two ends of `BlockMask.as_tuple`. The lists between them say the same by key."""

    queries: int
    keys: int
    partial_counts: Tensor
    partial_blocks: Tensor
    full_counts: Tensor | None
    full_blocks: Tensor | None
    query_block: int
    key_block: int
    mask_mod: Callable[..., Tensor]


_BY_KEY = slice(6, -3)  # Its length depends on PyTorch's release.


def _without_lists_by_key(block_mask: Sequence[Any]) -> _BlockMask:
    return _BlockMask(*block_mask[: _BY_KEY.start], *block_mask[_BY_KEY.stop :])


def expand_flex_attention(module: GraphModule, options: Options) -> None:
    for node in _nodes_to_expand(module.graph, options):
        _inline(module, node, _SPELLINGS[node.target], options)


def drop_lists_by_key(joint: Graph, options: Options) -> None:
    """Otherwise the forward pass would sort them, only to save them for the backward one."""
    for node in _nodes_to_expand(joint, options):
        place = list(inspect.signature(_SPELLINGS[node.target]).parameters).index("block_mask")
        mask = list(node.args[place])
        mask[_BY_KEY] = [None] * len(mask[_BY_KEY])
        node.update_arg(place, tuple(mask))


def _nodes_to_expand(graph: Graph, options: Options) -> list[Node]:
    nodes = [node for op in _SPELLINGS for node in graph.find_nodes(op="call_function", target=op)]
    return [node for node in nodes if example(node.args[0]).is_cpu or options.generates_matmuls]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    raw = _products(q, k) * scale
    visible = _visible(raw, _without_lists_by_key(block_mask), mask_buffers)
    scores = _modified(raw, score_mod, score_buffers)
    return (
        ops.softmax_sum(visible, scores, _by_query_head(v, q)),
        ops.log_sum_exp(visible, scores).squeeze(-1) / _LN_2,
        scores.where(visible, -math.inf).amax(-1) / _LN_2,
    )


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    grad_out: Tensor | None,
    grad_log_sum: Tensor | None,
    score_mod: Callable[..., Tensor],
    joint: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, list[Tensor | None]]:
    raw = _products(q, k) * scale
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out.to(q.dtype)
    # What each query's weights take from the gradient of all its scores alike.
    common = (out.to(raw.dtype) * grad_out.to(raw.dtype)).sum(-1, keepdim=True)
    if grad_log_sum is not None:
        common = common - grad_log_sum.unsqueeze(-1) / _LN_2
    shift = log_sum.maximum(log_sum.new_full((), _NO_KEYS)).unsqueeze(-1) * _LN_2

    visible = _visible(raw, _without_lists_by_key(block_mask), mask_buffers)
    weights = (_modified(raw, score_mod, score_buffers) - shift).exp()
    grad_scores = weights * (_products(grad_out, v) - common)
    differentiate = _vmap_for_bhqkv(
        joint,
        prefix=(0,),
        suffix=(0, *[None] * len(score_buffers)),
        out_dims=[0, *[None] * (4 + len(score_buffers))],
    )

    def gradients(grad: Tensor) -> Any:
        return differentiate(raw, *_positions(raw), grad, *score_buffers)

    grad_raw = gradients(grad_scores)[0].to(raw.dtype) * scale
    # A captured tensor's gradient must not see hidden scores. The others skip those by themselves.
    grad_buffers = gradients(grad_scores.where(visible, 0))[5:] if score_buffers else []

    def by_key(like: Tensor, by: Tensor, values: Tensor) -> Tensor:
        """The queries of several heads or batches may share a key."""
        if statically_known_true(like.size(0) * like.size(1) == q.size(0) * q.size(1)):
            return ops.weighted_sum(visible.mT, by.mT, values, like.dtype)
        each = ops.weighted_sum(visible.mT, by.mT, values, raw.dtype)
        return each.unflatten(1, (like.size(1), -1)).sum(2).sum_to_size(like.shape)

    grad_v, grad_k = by_key(v, weights, grad_out), by_key(k, grad_raw, q)
    grad_q = ops.weighted_sum(visible, grad_raw, _by_query_head(k, q), q.dtype)
    return grad_q, grad_k, grad_v, list(grad_buffers)


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    flex_attention: _forward,
    flex_attention_backward: _backward,
}


def _by_query_head(x: Tensor, q: Tensor) -> Tensor:
    group = q.size(1) // x.size(1)
    return x.unsqueeze(2).expand(q.size(0), -1, group, -1, -1).flatten(1, 2)


def _products(by_query: Tensor, by_key: Tensor) -> Tensor:
    dtype = torch.promote_types(by_query.dtype, torch.float32)
    return ops.contraction(by_query, _by_query_head(by_key, by_query), dtype)


def _positions(scores: Tensor) -> list[Tensor]:
    return [torch.arange(size, dtype=torch.int32, device=scores.device) for size in scores.shape]


def _modified(raw: Tensor, score_mod: Callable[..., Tensor], buffers: Sequence[Any]) -> Tensor:
    modify = _vmap_for_bhqkv(score_mod, prefix=(0,), suffix=(None,) * len(buffers))
    return modify(raw, *_positions(raw), *buffers).to(raw.dtype)


def _visible(scores: Tensor, mask: _BlockMask, buffers: Sequence[Any]) -> Tensor:
    """A key is seen if its block is listed as full, or as partial and `mask_mod` agrees."""
    # A kernel skips a tile only if it knows that the tile lies in one block.
    query_block, key_block = int(mask.query_block), int(mask.key_block)

    def listed(counts: Tensor, blocks: Tensor) -> Tensor:
        queries, keys = scores.shape[2:]
        count = 1 if key_block == _LARGE_SPARSE_BLOCK_SIZE else (keys + key_block - 1) // key_block
        is_used = torch.arange(blocks.size(-1), device=blocks.device) < counts.unsqueeze(-1)
        places = blocks.long().where(is_used & (blocks < count), count)
        table = is_used.new_zeros((*counts.shape, count + 1)).scatter(-1, places, True)
        by_query = ops.spread_blocks(table[..., :count], 2, query_block, queries)
        return ops.spread_blocks(by_query, 3, key_block, keys)

    test = _vmap_for_bhqkv(mask.mask_mod, prefix=(), suffix=(None,) * len(buffers))
    visible = listed(mask.partial_counts, mask.partial_blocks) & test(*_positions(scores), *buffers)
    if mask.full_counts is None or mask.full_blocks is None:
        return visible
    return listed(mask.full_counts, mask.full_blocks) | visible


def _inline(
    module: GraphModule, node: Node, spelling: Callable[..., Any], options: Options
) -> None:
    """Replaces the node by the ops that `spelling` runs for the results that are used."""
    arguments, structure = tree_flatten(node.args)
    places = _used_results(node)

    def traced(*values: Any) -> list[Tensor]:
        given = dict(zip(inputs, values, strict=True))

        def value_of(x: Node) -> Any:
            return given[x] if x in given else operator.attrgetter(x.target)(module)

        results = spelling(*structure.unflatten(tree_map_only(Node, value_of, arguments)))
        picked = [reduce(operator.getitem, path, results) for path in places.values()]
        # A copy can take on the layout that the rest of the graph was traced with.
        return [x.to(example(user).dtype).clone() for x, user in zip(picked, places, strict=True)]

    inputs = [x for x in node.all_input_nodes if not _is_subgraph(module, x)]
    query = example(node.args[0])
    table = decompositions(options, trains=False) | {
        torch.ops.flex_lib.zeros_and_scatter.default: _zeros_and_scatter,
        torch.ops.aten._to_copy.default: partial(_number_to_tensor, query.device),
    }
    with query.fake_mode, enable_python_dispatcher(), torch.no_grad():
        spelled = make_fx(traced, table)(*map(example, inputs))
    spelled.graph.eliminate_dead_code()

    graph = module.graph
    for constant in spelled.graph.find_nodes(op="get_attr"):
        name = f"{node.name}{constant.target}"
        setattr(module, name, getattr(spelled, constant.target))
        constant.target = name
    with graph.inserting_before(node):
        copies = dict(zip(spelled.graph.find_nodes(op="placeholder"), inputs, strict=True))
        results = tree_leaves(graph.graph_copy(spelled.graph, copies))
    for user, result in zip(places, results, strict=True):
        result.meta["val"] = example(user)
        user.replace_all_uses_with(result)
    sources = set(node.all_input_nodes)
    _erase(node)
    _erase_unused(graph, sources)


def _is_subgraph(module: GraphModule, node: Node) -> bool:
    return node.op == "get_attr" and callable(operator.attrgetter(node.target)(module))


def _used_results(node: Node, path: tuple[int, ...] = ()) -> dict[Node, tuple[int, ...]]:
    """The nodes that pick tensors from the node's nested results, and where each lies."""
    if isinstance(example(node), Tensor):
        return {node: path} if node.users else {}
    return {
        result: place
        for user in node.users
        for result, place in _used_results(user, (*path, user.args[1])).items()
    }


def _erase(node: Node) -> None:
    for user in list(node.users):
        _erase(user)
    node.graph.erase_node(node)


def _erase_unused(graph: Graph, candidates: set[Node]) -> None:
    """Those of the nodes that nothing uses any more, and whatever only they used."""
    for node in reversed(graph.nodes):
        if node in candidates and not node.users and not node.is_impure():
            candidates.update(node.all_input_nodes)
            graph.erase_node(node)


def _number_to_tensor(device: torch.device, x: Any, **settings: Any) -> Any:
    """vmap converts plain numbers as if they were tensors on the CPU."""
    if isinstance(x, Tensor):
        return NotImplemented
    return torch.full((), x, dtype=settings.get("dtype"), device=device)


def _zeros_and_scatter(shape: list[int], indices: list[Tensor], values: Tensor) -> Tensor:
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)
