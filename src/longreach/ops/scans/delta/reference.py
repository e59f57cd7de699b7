"""The gated delta rule, one token at a time."""

import torch
from torch import Tensor

from longreach.state.step import Sequences


def reference_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor,
    sequences: Sequences, block_size: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each token decays the state, moves what its key recalls towards its value, and reads."""
    tokens = list(zip(q, k, v, g, beta, strict=True))
    outputs, finals, entering = [], [], [state[:0]]
    for S, (start, end) in zip(state, sequences.spans(), strict=True):
        for t, (q_t, k_t, v_t, g_t, beta_t) in enumerate(tokens[start:end]):
            if block_size and t % block_size == 0:
                entering.append(S[None])
            S = torch.exp(g_t)[:, None, None] * S
            recalled = (S * k_t[:, :, None]).sum(1)
            S = S + k_t[:, :, None] * (beta_t[:, None] * (v_t - recalled))[:, None, :]
            outputs.append((S * q_t[:, :, None]).sum(1))
        finals.append(S)
    return torch.stack(outputs), torch.stack(finals), torch.cat(entering)
