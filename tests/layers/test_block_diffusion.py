"""The block-diffusion backbones against a direct transcription of their equations, in float64."""

import pytest
import torch
from torch.nn import functional as F

from longreach.spec.attention import Attention
from longreach.testing import assert_close, random_model
from tests.models import micro_spec

SIZE = 4


def rms_norm(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def one_direction(scan, spec, projected):
    """Mamba-2 from an empty state and an empty convolution history, a token at a time."""
    inner, count = spec.heads * spec.head_dim, spec.state
    z, r, delta = projected.split([inner, inner + 2 * count, spec.heads], dim=-1)
    r = F.pad(r, (0, 0, 3, 0))
    state, outputs = 0, []
    for t in range(len(projected)):
        convolved = F.silu((r[t : t + 4].T * scan.conv.weight).sum(1) + scan.conv.bias)
        x, B, C = convolved.split([inner, count, count])
        x, dt = x.view(spec.heads, -1), F.softplus(delta[t] + scan.dt_bias)[:, None, None]
        state = (-dt * scan.A_log.exp()[:, None, None]).exp() * state + dt * x[..., None] * B
        outputs.append((state @ C + scan.D[:, None] * x).flatten())
    return rms_norm(torch.stack(outputs) * F.silu(z), scan.norm.weight)


def bidirectional_mamba(mixer, spec, u):
    into, out_of = mixer.in_proj.weight.chunk(2), mixer.out_proj.weight.chunk(2, dim=1)
    forward = one_direction(mixer.scans[0], spec, u @ into[0].T)
    reverse = [
        one_direction(mixer.scans[1], spec, block.flip(0) @ into[1].T).flip(0)
        for block in u.split(SIZE)
    ]
    return forward @ out_of[0].T + torch.cat(reverse) @ out_of[1].T


def block_causal_attention(mixer, spec, u):
    width, place = spec.head_dim, torch.arange(len(u))
    q, k, v = (u @ mixer.in_proj.weight.T).view(len(u), 3, -1, width).unbind(1)
    base = 10_000 * spec.rope.ntk_factor ** (width / (width - 2))
    angles = place[:, None, None] * base ** (-torch.arange(0, width, 2).double() / width)
    q, k = (torch.complex(*t.chunk(2, dim=-1)) * torch.exp(1j * angles) for t in (q, k))
    scores = torch.einsum("ihc,jhc->hij", q, k.conj()).real / width**0.5
    seen = place // SIZE <= place[:, None] // SIZE
    if spec.window:
        seen &= place > place[:, None] // SIZE * SIZE - spec.window
    mixed = torch.einsum("hij,jhc->ihc", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)
    return mixed.flatten(1) @ mixer.out_proj.weight.T


def transcription(network, ids):
    x = network.embedding.weight[ids]
    for spec, block in zip(network.spec.blocks, network.blocks, strict=True):
        mix = block_causal_attention if isinstance(spec.mixer, Attention) else bidirectional_mamba
        x = x + mix(block.mixer, spec.mixer, rms_norm(x, block.mixer_norm.weight))
        gate, up = (rms_norm(x, block.ffn_norm.weight) @ block.ffn.in_proj.weight.T).chunk(2, -1)
        x = x + (F.silu(gate) * up) @ block.ffn.out_proj.weight.T
    return rms_norm(x, network.norm.weight) @ network.head.weight.T


def windowed(spec):
    return spec.replace(blocks=[b.replace(mixer=b.mixer.replace(window=6)) for b in spec.blocks])


SPECS = {
    "mamba": lambda: micro_spec("diffusion-mamba"),
    "hybrid": lambda: micro_spec("diffusion-hybrid"),
    "ntk": lambda: micro_spec("diffusion-attention", ntk_factor=8),
    "window": lambda: windowed(micro_spec("diffusion-attention")),
}


@pytest.mark.parametrize("name", SPECS)
@torch.no_grad()
def test_training_and_cached_decoding_compute_the_equations(name):
    model = random_model(SPECS[name]()).double()
    ids = torch.randint(model.spec.vocab_size, (1, 5 * SIZE))
    expected = transcription(model.network, ids[0])
    assert_close(model(ids)[0], expected, "one pass", 1e-9)

    state = model.new_state()
    model(ids[:, :8], state)
    assert_close(model(ids[:, 8:12], state, keep=0)[0], expected[8:12], "denoising", 1e-9)
    assert_close(model(ids[:, 8:16], state, keep=4)[0], expected[8:16], "a fused commit", 1e-9)
    assert_close(model(ids[:, 12:], state, keep=0)[0], expected[12:], "after the commit", 1e-9)
