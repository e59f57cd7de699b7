"""The cost of a training step under each form of block diffusion's loss, on one batch."""

from statistics import median
from typing import NamedTuple, get_args

import torch

from longreach.bench.decoding import random_network, release_memory
from longreach.bench.timing import seconds
from longreach.objectives import Batch, objective_for
from longreach.objectives.choice import DiffusionForm
from longreach.spec.model import ModelSpec
from longreach.train.config import Optimizer, System
from longreach.train.learner import Learner

_WARM_UP_STEPS = 2


class StepCost(NamedTuple):
    """`targets` counts the masked tokens that bear loss. The peak is None on a CPU."""

    form: DiffusionForm
    step_ms: float
    targets: int
    peak_bytes: int | None


def step_costs(
    spec: ModelSpec, rows: int, length: int, steps: int, compile: bool, device: torch.device
) -> list[StepCost]:
    """Median whole steps of the trainer: noise, forward, backward, clipping and AdamW."""
    on_gpu = device.type == "cuda"
    system = System(precision="bf16" if on_gpu else "fp32", compile=compile)
    tokens = torch.randint(spec.vocab_size - 1, (rows, length), generator=torch.Generator())
    batch = Batch(tokens.unbind(), range(rows))

    def cost(form: DiffusionForm) -> StepCost:
        release_memory()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        objective = objective_for(spec, form=form)
        network = random_network(spec, device, torch.float32).train()
        learner = Learner(network, objective, Optimizer(learning_rate=1e-4), system)
        times = [
            seconds(lambda: learner.step([batch]), device) for _ in range(_WARM_UP_STEPS + steps)
        ]
        return StepCost(
            form,
            1e3 * median(times[_WARM_UP_STEPS:]),
            int(objective.pose(batch, device).weights.count_nonzero()),
            torch.cuda.max_memory_allocated(device) if on_gpu else None,
        )

    return [cost(form) for form in get_args(DiffusionForm)]
