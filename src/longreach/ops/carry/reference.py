"""The carry, one piece at a time. Pieces are few, so this is also the CPU's path."""

import torch
from torch import Tensor

from longreach.state.step import Sequences


def reference_carry(
    added: Tensor, decay: Tensor, state: Tensor | None, pieces: Sequences
) -> tuple[Tensor, Tensor]:
    if state is None:
        state = added.new_zeros(pieces.count, *added.shape[1:])
    decay = decay.reshape(*decay.shape, *[1] * (added.ndim - decay.ndim))
    steps = list(zip(added, decay, strict=True))
    entering, finals = [], []
    for S, (start, end) in zip(state, pieces.spans(), strict=True):
        for added_k, decay_k in steps[start:end]:
            entering.append(S)
            S = torch.addcmul(added_k, decay_k, S)
        finals.append(S)
    return torch.stack(entering), torch.stack(finals)
