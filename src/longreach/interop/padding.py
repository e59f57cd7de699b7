"""Heads of zeros, for shapes that transformers refuses. The function stays the same.

Its Llama needs a number of heads that divides the width, and its Mamba-2 a multiple of the width
as inner channels. Going from n to n′ of those shrinks the gated norm's root mean square by
c = √(n/n′), so ε becomes c²ε; the residual stream, whose norms share that ε, is scaled by c.
"""

from collections.abc import Mapping, Sequence
from math import lcm, sqrt

from torch import Tensor

from longreach.spec.attention import Attention
from longreach.spec.mamba import Mamba2
from longreach.spec.model import ModelSpec


def padded_spec(spec: ModelSpec) -> ModelSpec:
    """`spec` with more heads if it is a stack of one block that needs them, else as it is."""
    block, eps = spec.blocks[0], spec.norm_eps
    mixer = block.mixer
    if len(set(spec.blocks)) > 1:
        return spec
    if isinstance(mixer, Attention):
        group = mixer.heads // mixer.kv_heads
        fitting = (n for n in range(mixer.heads, 2 * mixer.heads, group) if spec.width % n == 0)
        heads = next(fitting, mixer.heads)
        wider = block.replace(mixer=mixer.replace(heads=heads, kv_heads=heads // group))
    elif isinstance(mixer, Mamba2) and mixer.groups == 1 and block.ffn is None:
        heads = mixer.heads + -mixer.heads % (lcm(spec.width, mixer.head_dim) // mixer.head_dim)
        wider, eps = block.replace(mixer=mixer.replace(heads=heads)), eps * (mixer.heads / heads)
    else:
        return spec
    return spec.replace(blocks=[wider] * spec.depth, norm_eps=eps)


def padded_weights(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """The weights for `padded_spec(spec)`."""
    wider, padded = padded_spec(spec), dict(weights)
    old, new = spec.blocks[0].mixer, wider.blocks[0].mixer
    if wider == spec or not isinstance(old, Attention | Mamba2):
        return padded
    assert isinstance(new, Attention | Mamba2)
    before, after, c = _sections(old), _sections(new), sqrt(wider.norm_eps / spec.norm_eps)
    for name, tensor in weights.items():
        module, _, kind = name.partition(".mixer.")[2].removeprefix("scans.0.").partition(".")
        if module in before and (module, kind) != ("out_proj", "bias"):
            axis = 1 if module == "out_proj" else 0
            padded[name] = _padded(tensor, axis, before[module], after[module])
        if module in ("norm", "out_proj") or name == "embedding.weight":
            padded[name] = padded[name] * c
    if spec.tie_embeddings:
        padded["norm.weight"] = padded["norm.weight"] / c
    return padded


def _sections(mixer: Attention | Mamba2) -> dict[str, list[int]]:
    """For each module that grows with the heads, the sizes of the runs of channels in it."""
    heads, inner = mixer.heads, mixer.heads * mixer.head_dim
    if isinstance(mixer, Attention):
        return {"in_proj": [inner, *[mixer.kv_heads * mixer.head_dim] * 2], "out_proj": [inner]}
    convolved = [inner, 2 * mixer.state]
    return {
        "in_proj": [inner, *convolved, heads],
        "conv": convolved,
        **{name: [heads] for name in ("dt_bias", "A_log", "D")},
        **{name: [inner] for name in ("norm", "out_proj")},
    }


def _padded(tensor: Tensor, axis: int, old: Sequence[int], new: Sequence[int]) -> Tensor:
    result = tensor.new_zeros(*tensor.shape[:axis], sum(new), *tensor.shape[axis + 1 :])
    for target, part in zip(result.split(new, axis), tensor.split(old, axis), strict=True):
        target.narrow(axis, 0, part.shape[axis]).copy_(part)
    return result
