"""A decoder of GPT-2 XL's size, with a static key-value cache and optional LoRA adapters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 1600, 25, 48, 50257, 1024
CACHE_TOKENS = 160


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def project(self, x: Tensor) -> Tensor:
        """Queries, keys and values: 3 x batch x heads x tokens x features."""
        qkv = self.qkv(self.attention_norm(x))
        return qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)

    def add_adapters(self) -> None:
        self.requires_grad_(False)
        for block in self.blocks:
            block.qkv, block.out = Adapted(block.qkv), Adapted(block.out)

    def new_cache(self, slots: int) -> Tensor:
        return self.norm.weight.new_zeros(LAYERS, 2, slots, HEADS, CACHE_TOKENS, WIDTH // HEADS)

    def logits(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(x), self.tokens.weight)

    def forward(
        self, tokens: Tensor, cache: Tensor | None = None, slot: Tensor | None = None
    ) -> Tensor:
        """The hidden states of whole sequences. Given a cache, it also fills that slot."""
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions.weight[:length]
        for layer, block in enumerate(self.blocks):
            qkv = block.project(x)
            if cache is not None:
                cache[layer, :, :, :, :length].index_copy_(1, slot, qkv[1:])
            x = block.finish(x, F.scaled_dot_product_attention(*qkv, is_causal=True))
        return x

    def step(self, tokens: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        """The next token of every slot."""
        x = (self.tokens(tokens) + self.positions(positions))[:, None]
        places = positions.view(-1, 1, 1, 1)
        unseen = torch.arange(CACHE_TOKENS, device=x.device) > places
        mask = x.new_zeros(unseen.shape).masked_fill(unseen, float("-inf"))
        for block, keys_values in zip(self.blocks, cache, strict=True):
            qkv = block.project(x)
            keys_values.scatter_(3, places.expand(qkv[1:].shape), qkv[1:])
            x = block.finish(x, F.scaled_dot_product_attention(qkv[0], *keys_values, mask))
        return self.logits(x[:, 0]).argmax(-1)
