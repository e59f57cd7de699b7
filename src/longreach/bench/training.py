"""Times whole optimiser steps on random tokens: both passes, clipping and the update."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from longreach.bench.peers import transformers_config, transformers_model
from longreach.bench.plain_llama import PlainLlama, llama_layers
from longreach.bench.timing import peak_since_last, release_memory, seconds
from longreach.network.adapters import first_factors
from longreach.objectives import Batch, DiffusionForm, objective_for
from longreach.ops.compiled.memory import keep_freed_memory
from longreach.spec import MLP, Attention, BlockSpec, Mamba, Mamba2, ModelSpec, Rope
from longreach.train.config import Lora, Optimizer, System
from longreach.train.initial import first_weights, without_memory
from longreach.train.learner import Learner
from longreach.train.optimizers import adapt
from longreach.train.world import World, has_bf16

_LEARNING_RATE = 1e-4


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


Stepper = Callable[[Tensor], object]
"""One optimiser step on token ids (rows, length + 1), which are on the host."""


def our_step(
    spec: ModelSpec, device: torch.device, system: System, form: DiffusionForm,
    optimizer: Optimizer, lora: Lora,
) -> Stepper:  # fmt: skip
    if device.type == "cpu":
        keep_freed_memory()  # As `longreach train` does.
    objective = objective_for(spec, form=form)
    network, bf16 = without_memory(spec), system.precision == "bf16"
    if lora.rank:
        adapt(network, lora, torch.bfloat16, autocast=bf16)
    optimizer = optimizer.replace(learning_rate=_LEARNING_RATE)
    learner = Learner(network, objective, optimizer, system, World(device))
    with device:  # A GPU draws billions of weights far sooner than the host.
        learner.fill(chain(first_weights(spec, None), first_factors(network)))
    peak_since_last(device)

    def step(ids: Tensor) -> object:
        rows = list(ids[:, 1 - objective.overlap :])
        return learner.step([Batch(rows, seeds=ids[:, 0].tolist())])

    return step


def peer(spec: ModelSpec, device: torch.device) -> dict[str, Callable[[], Stepper]]:
    """The best other way to train `spec`, by its name. Raises at once if there is none."""
    if layers := llama_layers(spec):
        return {"compiled torch": partial(_plain_llama_step, spec, *layers, device)}
    transformers_config(spec)
    return {"transformers": partial(_transformers_step, spec, device)}


def _plain_llama_step(spec: ModelSpec, mixer: Attention, ffn: MLP, device: torch.device) -> Stepper:
    with device:
        model = PlainLlama(spec, mixer, ffn)
    return _adam_step(model, model, device)


def _transformers_step(spec: ModelSpec, device: torch.device) -> Stepper:
    with device:
        model = transformers_model(spec).train()

    def loss(ids: Tensor) -> Tensor:
        ids = ids[:, 1:].contiguous()
        return model(ids, labels=ids, use_cache=False).loss

    return _adam_step(model, loss, device)


def _adam_step(
    model: nn.Module, loss_of: Callable[[Tensor], Tensor], device: torch.device
) -> Stepper:
    adam = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    bf16 = has_bf16(device)

    def step(ids: Tensor) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = loss_of(ids.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()

    return step


def measure(
    spec: ModelSpec, make: Callable[[], Stepper], device: torch.device, rows: int, length: int,
    steps: int,
) -> dict[str, Any] | None:  # fmt: skip
    """The median of `steps` steps after three to warm up, or None if they run out of memory.

    Every call draws the same batches.
    """
    release_memory()
    peak_since_last(device)
    seeded = torch.Generator().manual_seed(0)
    batches = torch.randint(spec.vocab_size - 1, (steps + 3, rows, length + 1), generator=seeded)
    try:
        step = make()
        first, _, _, *times = (seconds(partial(step, ids), device) for ids in batches)
    except torch.OutOfMemoryError:
        return None
    return {
        "first_step_seconds": first,
        "step_ms": 1e3 * median(times),
        "tokens_per_second": rows * length / median(times),
        "peak_bytes": peak_since_last(device),
    }
