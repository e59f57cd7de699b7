"""Phi-4-mini-flash against a plain transcription of its equations, under its real tensor names."""

import json
from math import exp, prod

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import longreach
from longreach.checkpoint.weights import StoredWeights
from longreach.interop.export import export, plan_export
from longreach.interop.families import identify
from longreach.source import open_source
from longreach.source.folder import Stored
from tests.interop.checkpoints import IDS, assert_same, cached_logits

RELEASED = {
    "model_type": "phi4flash", "vocab_size": 200_064, "hidden_size": 2560,
    "intermediate_size": 10_240, "num_hidden_layers": 32, "num_attention_heads": 40,
    "num_key_value_heads": 20, "sliding_window": 512, "layer_norm_eps": 1e-5, "mb_per_layer": 2,
    "max_position_embeddings": 262_144, "tie_word_embeddings": True,
}  # fmt: skip
TINY = RELEASED | {
    "vocab_size": 61, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 8,
    "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 5,
}  # fmt: skip


def published_shapes(c):
    w, f, depth = c["hidden_size"], c["intermediate_size"], c["num_hidden_layers"]
    h, rank = w // c["num_attention_heads"], w // 16
    shapes = {"model.embed_tokens.weight": (c["vocab_size"], w)}
    shapes |= {f"model.final_layernorm.{n}": (w,) for n in ("weight", "bias")}
    for i in range(depth):
        own = i < depth // 2 + 2
        layer = {"mlp.fc1.weight": (2 * f, w), "mlp.fc2.weight": (w, f)}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            layer |= {f"{norm}.weight": (w,), f"{norm}.bias": (w,)}
        if i % 2:
            rows = w + own * 2 * c["num_key_value_heads"] * h
            mixer = {"Wqkv.weight": (rows, w), "Wqkv.bias": (rows,)}
            mixer |= {"out_proj.weight": (w, w), "out_proj.bias": (w,)}
            mixer |= {f"inner_cross_attn.lambda_{n}": (h,) for n in ("q1", "k1", "q2", "k2")}
            mixer["inner_cross_attn.subln.weight"] = (2 * h,)
        else:
            mixer = {"in_proj.weight": ((4 if own else 2) * w, w), "out_proj.weight": (w, 2 * w)}
        if own and not i % 2:
            mixer |= {"conv1d.weight": (2 * w, 1, 4), "conv1d.bias": (2 * w,), "D": (2 * w,)}
            mixer |= {"x_proj.weight": (rank + 32, 2 * w), "A_log": (2 * w, 16)}
            mixer |= {"dt_proj.weight": (2 * w, rank), "dt_proj.bias": (2 * w,)}
        layer |= {f"attn.{name}": shape for name, shape in mixer.items()}
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def transcription(c, tensors, ids):
    """Logits of one sequence, in float64."""
    t = {name.removeprefix("model."): tensor.double() for name, tensor in tensors.items()}
    w, heads, half = c["hidden_size"], c["num_attention_heads"], c["num_hidden_layers"] // 2
    h, length = w // heads, len(ids)
    distance = torch.arange(length)[:, None] - torch.arange(length)

    def linear(name, x):
        return F.linear(x, t[f"{name}.weight"], t.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, (w,), t[f"{name}.weight"], t[f"{name}.bias"], c["layer_norm_eps"])

    def scan(p, u):
        padded, taps = F.pad(u, (0, 0, 3, 0)), t[f"{p}.conv1d.weight"][:, 0]
        u = F.silu(
            sum(padded[j : j + length] * taps[:, j] for j in range(4)) + t[f"{p}.conv1d.bias"]
        )
        delta, B, C = linear(f"{p}.x_proj", u).split([w // 16, 16, 16], -1)
        dt, state, rows = F.softplus(linear(f"{p}.dt_proj", delta)), 0, []
        for j in range(length):
            decay = (-dt[j, :, None] * t[f"{p}.A_log"].exp()).exp()
            state = decay * state + torch.outer(dt[j] * u[j], B[j])
            rows.append(state @ C[j] + t[f"{p}.D"] * u[j])
        return torch.stack(rows)

    def differential(p, i, q, k, v):
        hidden = (distance < 0) | (distance >= (c["sliding_window"] if i < half else length))
        start = 0.8 - 0.6 * exp(-0.3 * i)
        one, two = ((t[f"{p}.lambda_q{n}"] @ t[f"{p}.lambda_k{n}"]).exp() for n in (1, 2))
        pairs = []
        for j in range(heads // 2):
            g = j // (heads // c["num_key_value_heads"])
            scores = (q[2 * j + s] @ k[2 * g + s].T / h**0.5 for s in (0, 1))
            first, second = (s.masked_fill(hidden, -torch.inf).softmax(-1) for s in scores)
            out = (first - (one - two + start) * second) @ torch.cat(v[2 * g : 2 * g + 2], -1)
            pairs.append((1 - start) * F.rms_norm(out, (2 * h,), t[f"{p}.subln.weight"], 1e-5))
        return torch.cat(pairs, -1)

    x = t["embed_tokens.weight"][ids]
    for i in range(2 * half):
        p = f"layers.{i}"
        y = norm(f"{p}.input_layernorm", x)
        if i % 2:
            parts = linear(f"{p}.attn.Wqkv", y).split(h, -1)
            if i <= half + 1:
                k, v = parts[heads:][: c["num_key_value_heads"]], parts[-c["num_key_value_heads"] :]
            y = differential(f"{p}.attn.inner_cross_attn", i, parts[:heads], k, v)
        elif i <= half:
            u, z = linear(f"{p}.attn.in_proj", y).chunk(2, -1)
            memory = scan(f"{p}.attn", u)
            y = memory * F.silu(z)
        else:
            y = memory * F.silu(linear(f"{p}.attn.in_proj", y))
        x = x + linear(f"{p}.attn.out_proj", y)
        gate, up = linear(f"{p}.mlp.fc1", norm(f"{p}.post_attention_layernorm", x)).chunk(2, -1)
        x = x + linear(f"{p}.mlp.fc2", F.silu(gate) * up)
    return norm("final_layernorm", x) @ t["embed_tokens.weight"].T


@pytest.mark.parametrize("changes", [{}, {"num_hidden_layers": 4, "layer_norm_eps": 0.1}])
def test_a_tiny_checkpoint_matches_the_equations(changes, tmp_path):
    config = TINY | changes
    tensors = {
        name: torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.5)
        for name, shape in published_shapes(config).items()
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    expected = torch.stack([transcription(config, tensors, row) for row in IDS])
    model = longreach.load(tmp_path)
    assert_same(model(IDS), expected)
    assert_same(cached_logits(model), expected)

    export(model.network, model.tokenizer, tmp_path / "out", plan_export(model.spec, "phi4flash"))
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), tensors, atol=0, rtol=0
    )


@pytest.mark.parametrize("window", [512, [None, 512] * 8 + [None] * 16])
def test_every_name_and_shape_of_the_released_model_is_mapped(window, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED | {"sliding_window": window}))
    shapes = published_shapes(RELEASED)
    assert sum(map(prod, shapes.values())) == 3_852_562_944
    source = open_source(tmp_path)
    spec, table = identify(source)
    assert spec.blocks == longreach.preset("phi4-mini-flash").blocks
    source.tensors = {name: Stored("shard", shape, "BF16") for name, shape in shapes.items()}
    weights = StoredWeights(source, spec, table)
    weights.stream(torch.device("cpu"), torch.bfloat16)
    source.tensors["model.layers.31.attn.Wqkv.bias"] = Stored("shard", (5120,), "BF16")
    with pytest.raises(longreach.LongreachError, match=r"Wqkv.bias .* implies \(2560,\)"):
        weights.stream(torch.device("cpu"), torch.bfloat16)
