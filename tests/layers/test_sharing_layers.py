"""Differential Attention and the gated memory unit against their formulas, in float64."""

from math import exp

import pytest
import torch
from torch.nn import functional as F

from longreach import ModelSpec
from longreach.testing import assert_close, random_model

LENGTH, WIDTH, HEAD_DIM = 21, 24, 16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def traced(blocks, device="cpu", cached=False):
    """The float64 blocks, and what each fp32 layer took in and put out."""
    model = random_model(ModelSpec(vocab_size=50, width=WIDTH, blocks=blocks)).to(device)
    seen = {}

    def record(layer, inputs, output):
        seen.setdefault(layer, []).append(torch.stack([inputs[0], output]).cpu().double())

    for block in model.network.blocks:
        for layer in filter(None, [block.mixer, block.ffn]):
            layer.register_forward_hook(record)
    ids, state = torch.randint(50, (1, LENGTH)), model.new_state() if cached else None
    for chunk in ids.split([12, 1, 8] if cached else LENGTH, dim=1):
        model(chunk, state)
    return model.cpu().double().network.blocks, {k: torch.cat(v, 1) for k, v in seen.items()}


def heads_of(projected):
    return list(projected.split(HEAD_DIM, dim=-1))


def rms_norm(x, gain):
    return gain * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def attention_map(q, k, window=None):
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    hidden = (behind < 0) | (behind >= (window or LENGTH))
    return (q @ k.T / HEAD_DIM**0.5).masked_fill(hidden, -torch.inf).softmax(-1)


def differential_attention(layer, index, q, k, v, window=None):
    weights = layer.differential
    start = 0.8 - 0.6 * exp(-0.3 * index)
    (q1, q2), (k1, k2) = weights.lambda_q, weights.lambda_k
    strength = torch.exp(q1 @ k1) - torch.exp(q2 @ k2) + start
    pairs = []
    for j in range(len(q) // 2):
        g = j // (len(q) // len(k))
        first, second = (attention_map(q[2 * j + s], k[2 * g + s], window) for s in (0, 1))
        mixed = (first - strength * second) @ torch.cat([v[2 * g], v[2 * g + 1]], -1)
        pairs.append((1 - start) * rms_norm(mixed, weights.norm.weight))
    return layer.out_proj(torch.cat(pairs, -1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (8, 2), (12, 4)])
@torch.no_grad()
def test_differential_attention_follows_its_formula(heads, kv_heads, cached, device):
    query = {"heads": heads, "differential": True, "bias": True, "out_bias": True}
    own = query | {"kind": "attention", "kv_heads": kv_heads, "head_dim": HEAD_DIM}
    mixers = [
        own | {"window": 5},
        own | {"export_kv": "kv"},
        query | {"kind": "cross-attention", "kv": "kv"},
    ]
    blocks, seen = traced([{"mixer": mixer} for mixer in mixers], device, cached)
    for index, (block, mixer) in enumerate(zip(blocks, mixers, strict=True)):
        x, actual = seen[block.mixer]
        projected = heads_of(block.mixer.in_proj(x))
        if mixer["kind"] == "attention":
            k, v = projected[heads:-kv_heads], projected[-kv_heads:]
        expected = differential_attention(
            block.mixer, index, projected[:heads], k, v, mixer.get("window")
        )
        assert_close(actual, expected, f"layer {index}")


def convolved(conv, x):
    padded = F.pad(x, (0, 0, 3, 0)).unfold(0, 4, 1)
    return F.silu((padded * conv.weight).sum(-1) + conv.bias)


def scanned(u, dt, A, B, C, D):
    """u, dt (L, channels); A (channels, state) or (channels, 1); with the skip, without a gate."""
    S, outputs = 0, []
    for t in range(LENGTH):
        S = torch.exp(dt[t, :, None] * A) * S + torch.outer(dt[t] * u[t], B[t])
        outputs.append(S @ C[t] + D * u[t])
    return torch.stack(outputs)


def mamba_memory(layer, x):
    scan = layer.scans[0]
    u = convolved(scan.conv, layer.in_proj(x)[:, :40])
    delta, B, C = scan.x_proj(u).split([2, 16, 16], -1)
    return scanned(
        u, F.softplus(scan.dt_proj(delta) + scan.dt_bias), -scan.A_log.exp(), B, C, scan.D
    )


def mamba2_memory(layer, x):
    scan = layer.scans[0]
    _, r, delta = layer.in_proj(x).split([40, 56, 5], -1)
    u, B, C = convolved(scan.conv, r).split([40, 8, 8], -1)
    by_head = (F.softplus(delta + scan.dt_bias), -scan.A_log.exp(), scan.D)
    dt, A, D = (t.repeat_interleave(8, -1) for t in by_head)
    return scanned(u, dt, A[:, None], B, C, D)


def attention_memory(layer, x):
    *queries, k, v = heads_of(layer.in_proj(x))
    return torch.cat([attention_map(q, k) @ v for q in queries], -1)


def mlp_memory(layer, x):
    return layer.in_proj(x)[:, 40:]


ATTENTION = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": HEAD_DIM}
SOURCES = [
    ("mixer", {"kind": "mamba", "inner": 40, "rank": 2}, mamba_memory),
    ("mixer", {"kind": "mamba2", "heads": 5, "head_dim": 8, "state": 8}, mamba2_memory),
    ("mixer", ATTENTION, attention_memory),
    ("ffn", {"kind": "mlp", "hidden": 40}, mlp_memory),
]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(("role", "source", "memory_of"), SOURCES)
def test_the_gated_memory_unit_follows_its_formula(role, source, memory_of, normalized):
    reader = {"mixer": {"kind": "gmu", "memory": "m", "normalized": normalized}}
    producer = {"mixer": ATTENTION} | {role: source | {"export_memory": "m"}}
    with torch.no_grad():
        blocks, seen = traced([producer, reader, reader])
    exporter = getattr(blocks[0], role)
    memory = memory_of(exporter, seen[exporter][0])
    for unit in (block.mixer for block in blocks[1:]):
        x, actual = seen[unit]
        gated = memory * F.silu(unit.in_proj(x))
        expected = unit.out_proj(rms_norm(gated, unit.norm.weight) if normalized else gated)
        assert_close(actual, expected, "the unit's output")


def test_gradients_flow_back_through_what_is_shared():
    blocks = [
        {"mixer": ATTENTION | {"export_kv": "kv"}, "ffn": SOURCES[3][1] | {"export_memory": "m"}},
        {"mixer": {"kind": "gmu", "memory": "m"}},
        {"mixer": {"kind": "cross-attention", "kv": "kv", "heads": 2}},
    ]
    model = random_model(ModelSpec(vocab_size=50, width=WIDTH, blocks=blocks))
    first = model.network.blocks[0]
    with torch.no_grad():  # Now the first block reaches the logits through its exports alone.
        first.mixer.out_proj.weight.zero_()
        first.ffn.out_proj.weight.zero_()
    model(torch.randint(50, (1, LENGTH))).square().sum().backward()
    assert first.mixer.in_proj.weight.grad[2 * HEAD_DIM :].all()
    assert first.ffn.in_proj.weight.grad[40:].all()
