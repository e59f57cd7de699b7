"""The learning rate that a model gets when nobody has tuned one."""

from math import sqrt

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec


def default_learning_rate(spec: ModelSpec, tokens_per_batch: int) -> float:
    """The peak base rate for AdamW, before the parameterisation's multipliers.

    A spec with a `base_learning_rate`, as the SambaY paper's family has, follows the paper: the
    rate goes with the square root of the batch. That law is far too steep to carry down to batches
    of a few thousand tokens, so other specs follow a rule of our own (see docs/training.md).
    """
    if tokens_per_batch < 1:
        raise LongreachError(f"a batch needs at least one token, got {tokens_per_batch}")
    scaling = spec.parameterization
    if scaling.base_learning_rate is not None:
        return scaling.base_learning_rate * sqrt(tokens_per_batch / 2**21)
    # Under µP the multipliers carry the rate from the base width to the model's.
    width = spec.width if scaling.kind == "sp" else scaling.base_width
    return 3.5e-3 * (256 / width) ** 0.75 * (min(tokens_per_batch, 2**18) / 2**14) ** 0.25
