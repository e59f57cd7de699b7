"""The requests that warm an engine up."""

from collections.abc import Iterator

import torch

from longreach.engine.budget import Budget
from longreach.engine.settings import Sampling
from longreach.spec.model import ModelSpec


def rehearsal(
    spec: ModelSpec, budget: Budget, device: torch.device
) -> Iterator[list[tuple[list[int], Sampling]]]:
    """Batches whose chunks are of every kind: short and long, alone and packed, first and later.

    GPU kernels have variants by powers of two. A CPU has one for short steps and one for long.
    """
    powers = [2**power for power in range(budget.chunk_tokens.bit_length() + 1)]
    steps = 1 if spec.objective == "diffusion" else None
    sampling = Sampling(max_tokens=2, steps=steps, seed=0, logprobs=1)
    # Scoring a prompt takes the path that has no graphs, whose kernels would otherwise be missed.
    if spec.objective == "ar":
        sampling = sampling.replace(prompt_logprobs=1)
    longest = budget.max_context - sampling.max_tokens
    for length in powers if device.type == "cuda" else [spec.block_size, spec.block_size + 16]:
        alone = [0] * min(length + 1, longest)
        beside = [1] * min(length // 2 + 2, longest)
        if alone:
            yield [(alone, sampling)]
            yield [(alone, sampling), (beside, sampling)]
