"""A Llama as a careful user would write it in plain torch, to time beside ours.

Projections are joined, attention is cuDNN's, and each block and the loss are compiled.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from longreach.spec import MLP, Attention, BlockSpec, ModelSpec, Rope

_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def llama_layers(spec: ModelSpec) -> tuple[Attention, MLP] | None:
    """The layers of every block, if `spec` does a Llama's work."""
    mixer, ffn = spec.blocks[0].mixer, spec.blocks[0].ffn
    if not (isinstance(mixer, Attention) and isinstance(ffn, MLP) and mixer.rope):
        return None
    heads = {"heads": mixer.heads, "kv_heads": mixer.kv_heads, "head_dim": mixer.head_dim}
    rope = Rope(base=mixer.rope.base, scaling=mixer.rope.scaling)
    plain = BlockSpec(mixer=Attention(**heads, rope=rope), ffn=MLP(hidden=ffn.hidden))
    alike = (spec.objective, spec.norm, spec.learned_residual) == ("ar", "rms", False)
    return (mixer, ffn) if alike and set(spec.blocks) == {plain} else None


class _Block(nn.Module):
    def __init__(self, spec: ModelSpec, mixer: Attention, ffn: MLP) -> None:
        super().__init__()
        self.heads = [mixer.heads, mixer.kv_heads, mixer.kv_heads]
        self.attention_norm = nn.RMSNorm(spec.width, spec.norm_eps)
        self.qkv = nn.Linear(spec.width, sum(self.heads) * mixer.head_dim, bias=False)
        self.out = nn.Linear(mixer.heads * mixer.head_dim, spec.width, bias=False)
        self.mlp_norm = nn.RMSNorm(spec.width, spec.norm_eps)
        self.gate_and_up = nn.Linear(spec.width, 2 * ffn.hidden, bias=False)
        self.down = nn.Linear(ffn.hidden, spec.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (sum(self.heads), -1))
        q, k, v = heads.split(self.heads, dim=2)
        q, k, v = (t.transpose(1, 2) for t in (_turn(q, cos, sin), _turn(k, cos, sin), v))
        grouped = self.heads[0] != self.heads[1]
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=2)
        return x + self.down(F.silu(gate) * up)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class PlainLlama(nn.Module):
    """Maps token ids (rows, length + 1) to their mean loss."""

    def __init__(self, spec: ModelSpec, mixer: Attention, ffn: MLP) -> None:
        super().__init__()
        assert mixer.rope
        self.frequencies = torch.tensor(mixer.rope.frequencies(mixer.head_dim))
        self.embedding = nn.Embedding(spec.vocab_size, spec.width)
        self.blocks = nn.ModuleList(_Block(spec, mixer, ffn) for _ in spec.blocks)
        self.norm = nn.RMSNorm(spec.width, spec.norm_eps)
        self.head = nn.Linear(spec.width, spec.vocab_size, bias=False)
        if spec.tie_embeddings:
            self.embedding.weight = self.head.weight
        for block in self.blocks:
            block.compile(dynamic=False)
        self.loss = torch.compile(self._loss, dynamic=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids[:, :-1])
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        with sdpa_kernel([*_FUSED, SDPBackend.MATH], set_priority=True):
            for block in self.blocks:
                x = block(x, cos, sin)
        return self.loss(x, ids[:, 1:])

    def _loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())
