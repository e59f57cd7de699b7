"""Masked attention on a GPU, through FlexAttention."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex

from longreach.ops.attention.visibility import Visibility, tile_map, visibility
from longreach.state.step import Rows, Step

_TILE = 128


def flex_mask(step: Step, rows: Rows | None, window: int | None) -> flex.BlockMask:
    """The block mask of a step, built from ranges and never from pairs of tokens."""

    def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
        order = tiles.int().argsort(dim=1, descending=True, stable=True)
        return tiles.sum(1).int()[None, None], order.int()[None, None]

    def compute() -> flex.BlockMask:
        seen = visibility(step, rows, window)
        touched, full = tile_map(seen, step.tokens, _TILE)
        queries = seen.first.shape[0]
        # The kernel reads the ranges of a whole tile of queries, also past the last one.
        ranges = (seen.first, seen.last, seen.start, seen.end)
        padded = Visibility(*(F.pad(t, (0, -queries % _TILE)) for t in ranges))
        return flex.BlockMask.from_kv_blocks(
            *listed(touched & ~full),
            *listed(full),
            BLOCK_SIZE=_TILE,
            mask_mod=lambda batch, head, query, key: padded.sees(query, key),
            seq_lengths=(queries, step.tokens),
        )

    return step.derive(f"flex mask {rows is None} {window}", compute)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: flex.BlockMask, scale: float) -> Any:
    # Flex's decoding kernel, which it prefers for few queries, supports fewer shapes.
    options: Any = {"FORCE_USE_FLEX_ATTENTION": True}
    return flex.flex_attention(
        q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options
    )


@cache
def _compiled() -> Callable[..., Tensor]:
    """Uncompiled, Flex builds all scores, so a refusal to compile again must be an error."""
    patience = torch._dynamo.config.patch(recompile_limit=256)
    return patience(torch.compile(_attend, fullgraph=True))


def flex_attention(q: Tensor, k: Tensor, v: Tensor, mask: flex.BlockMask, scale: float) -> Tensor:
    value_dim = v.shape[-1]
    if v.shape[1] != k.shape[1]:
        v = v.repeat_interleave(k.shape[1] // v.shape[1], dim=1)
    q, k, v = (t if t.shape[-1] >= 16 else F.pad(t, (0, 16 - t.shape[-1])) for t in (q, k, v))
    run = _attend if torch.compiler.is_compiling() else _compiled()
    q, k, v = (t[None].transpose(1, 2) for t in (q, k, v))
    out = run(q, k, v, mask, scale)
    return out[0].transpose(0, 1)[..., :value_dim]
