"""Micro runs, and processes for them that fork from a parent that has already trained one."""

import json
import multiprocessing
import random

import torch
from safetensors.torch import load_file

from longreach.spec import MLP, Attention, BlockSpec, Mamba2, ModelSpec
from longreach.train import load_config
from longreach.train.run import read_metrics

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.train.warm_up", "tests.train.children", "longreach.plots"])


def hybrid(objective="ar"):
    diffusion = objective == "diffusion"
    scan = Mamba2(heads=2, head_dim=8, state=4, bidirectional=diffusion)
    attention = Attention(heads=2, kv_heads=1, head_dim=8)
    blocks = (BlockSpec(mixer=scan), BlockSpec(mixer=attention, ffn=MLP(hidden=24)))
    return ModelSpec(
        vocab_size=257 + diffusion,
        width=16,
        blocks=blocks,
        objective=objective,
        block_size=4 if diffusion else 1,
    )


def write_text(path, documents=80):
    draw = random.Random(0)
    words = ["red", "fish", "blue", "naïve", "one", "two"]
    texts = (" ".join(draw.choices(words, k=draw.randint(1, 12))) for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def micro_config(data, objective="ar", **overrides):
    """Keys are dotted, with `__` for the dot."""
    settings = {
        "arch": hybrid(objective),
        "steps": 6,
        "data.path": str(data),
        "data.held_out": 0.1,
        "batch.rows": 5,
        "batch.length": 16,
        "system.device": "cpu",
    }
    return load_config(None, settings | {k.replace("__", "."): v for k, v in overrides.items()})


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def column(run, name):
    return [line[name] for line in read_metrics(run / "metrics.jsonl")]


def assert_same_run(run, expected, tolerance=0.0):
    close = {"rtol": tolerance, "atol": tolerance / 10}
    assert column(run, "step") == column(expected, "step")
    for name in ("loss", "gradient_norm"):
        torch.testing.assert_close(column(run, name), column(expected, name), **close)
    torch.testing.assert_close(weights(run), weights(expected), **close)
    scores = (json.loads((r / "result.json").read_text())["held_out"] for r in (run, expected))
    torch.testing.assert_close(*scores, **close)
