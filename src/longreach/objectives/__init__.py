"""Training losses, and the likelihood of a continuation."""

from typing import Literal

from longreach.errors import LongreachError, unknown
from longreach.objectives.block_diffusion import AllBlocks, SingleFrontier
from longreach.objectives.likelihood import Likelihood, likelihoods
from longreach.objectives.objective import IGNORED, Batch, Loss, ModelInputs, NextToken, Objective
from longreach.spec.model import ModelSpec

__all__ = [
    "IGNORED",
    "Batch",
    "DiffusionForm",
    "Likelihood",
    "Loss",
    "ModelInputs",
    "NextToken",
    "Objective",
    "likelihoods",
    "objective_for",
    "training_flops",
]

DiffusionForm = Literal["all-blocks", "single-frontier"]
_FORMS: dict[str, type[AllBlocks | SingleFrontier]] = {
    "all-blocks": AllBlocks,
    "single-frontier": SingleFrontier,
}


def objective_for(
    spec: ModelSpec,
    eos_id: int | None = None,
    form: DiffusionForm = "all-blocks",
    mask_rates: tuple[float, float] = (0.0, 1.0),
) -> Objective:
    """The loss of `spec`, for documents that `eos_id` ends. The rest concerns diffusion alone."""
    if form not in _FORMS:
        raise unknown("form of the diffusion loss", form, _FORMS)
    low, high = mask_rates
    if not 0 <= low <= high <= 1:
        raise LongreachError(f"mask_rates must be low, high within 0 to 1; got {low}, {high}")
    if spec.mask_token_id is None:
        return NextToken()
    return _FORMS[form](spec.block_size, spec.mask_token_id, eos_id, (low, high))


def training_flops(spec: ModelSpec, length: int, form: str) -> int:
    """Forward and backward operations for one token of a row of `length`, without recomputation."""
    # Scoring all blocks at once runs a clean and a noisy copy of each token, with one head.
    copies = 2 if spec.objective == "diffusion" and form == "all-blocks" else 1
    head = 2 * spec.vocab_size * spec.width
    return 3 * (copies * (spec.flops_per_token(length // 2) - head) + head)
