"""Carries a linear recurrence's state across the pieces that its sequences were cut into."""

from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.carry.reference import reference_carry
from longreach.state.step import Sequences


def carry(
    added: Tensor, decay: Tensor, state: Tensor | None, pieces: Sequences
) -> tuple[Tensor, Tensor]:
    """S ← decay[k] · S + added[k], over the pieces k of each sequence.

    `added` is (K, ...), and `decay` has its leading axes. Returns the state entering each piece,
    and each sequence's last state.
    """
    if pick(added) != "triton":
        return reference_carry(added, decay, state, pieces)
    from longreach.ops.carry.kernel import triton_carry

    return triton_carry(added, decay, state, pieces.cu_seqlens, False)
