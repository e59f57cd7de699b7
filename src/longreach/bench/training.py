"""Times whole optimiser steps on random tokens."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from longreach.bench.timing import seconds
from longreach.network import Network
from longreach.objectives import Batch, objective_for
from longreach.objectives.choice import DiffusionForm
from longreach.spec import MLP, Attention, BlockSpec, Mamba, Mamba2, ModelSpec, Rope
from longreach.train.config import Optimizer, System
from longreach.train.learner import Learner


def _stack(name: str, block: BlockSpec, depth: int, **fields: Any) -> ModelSpec:
    return ModelSpec(name=name, width=1024, blocks=(block,) * depth, **fields)


# The shapes for which mamba-ssm's and transformers' training speeds are known.
PEER_SHAPES: dict[str, Callable[[str], ModelSpec]] = {
    "mamba2-368m": lambda name: _stack(
        name, BlockSpec(mixer=Mamba2(heads=32)), 48, vocab_size=50288
    ),
    "mamba-372m": lambda name: _stack(
        name, BlockSpec(mixer=Mamba(inner=2048, rank=64)), 48, vocab_size=50288
    ),
    "llama-375m": lambda name: _stack(
        name,
        BlockSpec(
            mixer=Attention(heads=8, kv_heads=8, head_dim=128, rope=Rope()), ffn=MLP(hidden=2816)
        ),
        24,
        vocab_size=32768,
        tie_embeddings=False,
    ),
}


def measure(
    spec: ModelSpec,
    device: torch.device,
    rows: int,
    length: int,
    steps: int,
    system: System,
    form: DiffusionForm = "all-blocks",
) -> dict[str, Any]:
    """The median of `steps` steps after two to warm up: fp32 weights, clipping and fused AdamW."""
    objective = objective_for(spec, form=form)
    with device:
        network = Network(spec)
    learner = Learner(network, objective, Optimizer(learning_rate=1e-4), system)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    def timed_step() -> float:
        ids = torch.randint(spec.vocab_size - 1, (rows, length + objective.overlap))
        batch = Batch(list(ids), torch.randint(2**31, (rows,)).tolist())
        return seconds(lambda: learner.step([batch]), device)

    first, _, *times = (timed_step() for _ in range(steps + 2))
    rate = rows * length / median(times)
    return {
        "name": spec.name,
        "parameters": spec.parameter_count(),
        "first_step_seconds": first,
        "step_ms": 1e3 * median(times),
        "tokens_per_second": rate,
        "model_flops_per_second": 3 * spec.flops_per_token(length // 2) * rate,
        "peak_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    }
