"""Attention through torch's fused kernels: cuDNN on a GPU, flash attention on a CPU."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from longreach.ops.attention.visibility import Visibility, tile_map
from longreach.ops.backend import pick
from longreach.state.step import Sequences

QUERY_TILE = 128
_MOST_SAVED_KEYS = 1024
# In order of preference. Cards before Ampere lack the first two, and in bf16 the third as well.
_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_BACKENDS = [*_FUSED, SDPBackend.MATH]


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Attention on (b, L, heads, width) tensors, bent into the shapes that fused kernels take."""
    head_dim, value_dim = q.shape[-1], v.shape[-1]
    if value_dim > head_dim:
        parts = v.split(head_dim, dim=-1)
        return torch.cat([fused_attention(q, k, part, scale, mask, causal) for part in parts], -1)
    on_gpu = q.is_cuda and q.dtype != torch.float64
    # The GPU kernel for fp32, masks and older cards knows no groups; all need widths in eights.
    ungrouped = on_gpu and (q.dtype == torch.float32 or mask is not None or pick(q) != "triton")
    heads = q.shape[2] if ungrouped else k.shape[2]
    k, v = (
        t if t.shape[2] == heads else t.repeat_interleave(heads // t.shape[2], 2) for t in (k, v)
    )
    if on_gpu and head_dim % 8:
        q, k, v = (F.pad(t, (0, -head_dim % 8)) for t in (q, k, v))
    with sdpa_kernel(_BACKENDS, set_priority=True) if on_gpu else nullcontext():
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=mask,
            is_causal=causal,
            scale=scale,
            enable_gqa=heads != q.shape[2],
        )
    return out.transpose(1, 2)[..., :value_dim]


def causal_attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """Each sequence causally, with no mask."""
    if sequences.uniform:
        q, k, v = (t.unflatten(0, (sequences.count, -1)) for t in (q, k, v))
        return fused_attention(q, k, v, scale, causal=True).flatten(0, 1)
    lengths = [length for length in sequences.cu_seqlens.diff().tolist() if length]
    parts = zip(*(t[None].split(lengths, dim=1) for t in (q, k, v)), strict=True)
    return torch.cat([fused_attention(q, k, v, scale, causal=True)[0] for q, k, v in parts])


def tiled_attention(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, scale: float) -> Tensor:
    """Any mask, by fused attention on tiles."""
    tiles = [t.split(QUERY_TILE) for t in (k, v, torch.arange(len(k), device=q.device))]

    def attend_tile(q: Tensor, query: Tensor, touched: list[int]) -> Tensor:
        k, v, key = (torch.cat([t[i] for i in touched]) for t in tiles)
        return fused_attention(q[None], k[None], v[None], scale, seen.sees(query, key))[0]

    return by_tiles(attend_tile, q, seen, len(k), _MOST_SAVED_KEYS)


def by_tiles(
    attend: Callable[..., Tensor], q: Tensor, seen: Visibility, keys: int, most_saved: int
) -> Tensor:
    """`attend` to each tile of q, with its indices (n, 1) and the tiles of keys that it touches."""
    queries = torch.arange(len(q), device=q.device)[:, None].split(QUERY_TILE)
    outputs, (rows, _) = [], tile_map(seen, keys, QUERY_TILE)
    for tile, query, row in zip(q.split(QUERY_TILE), queries, rows, strict=True):
        touched = row.nonzero().flatten().tolist()
        if torch.is_grad_enabled() and len(touched) * QUERY_TILE > most_saved:
            # Saved for the backward pass, the masks of all tiles would add up to L × L.
            outputs.append(checkpoint(attend, tile, query, touched, use_reentrant=False))
        else:
            outputs.append(attend(tile, query, touched))
    return torch.cat(outputs)
