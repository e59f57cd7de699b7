"""The objective that goes with a spec."""

from typing import Literal

from longreach.errors import LongreachError, unknown
from longreach.objectives.autoregressive import NextToken
from longreach.objectives.block_diffusion import AllBlocks, SingleFrontier
from longreach.objectives.objective import Objective
from longreach.spec.model import ModelSpec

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
    """The loss of `spec`, for documents that `eos_id` ends.

    `form` and `mask_rates` concern diffusion alone. Validation leaves them at their defaults, which
    give the unclipped upper bound on −log p.
    """
    if form not in _FORMS:
        raise unknown("form of the diffusion loss", form, _FORMS)
    low, high = mask_rates
    if not 0 <= low <= high <= 1:
        raise LongreachError(f"mask_rates must be low, high within 0 to 1; got {low}, {high}")
    if spec.mask_token_id is None:
        return NextToken()
    return _FORMS[form](spec.block_size, spec.mask_token_id, eos_id, (low, high))
