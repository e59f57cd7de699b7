"""How evenly an expert layer spreads its tokens.

    balance loss = coefficient · E · Σₑ Fₑ pₑ

F (E,) is each expert's share of the picks and p (E,) its mean probability under the router, both
by expert id. Without its coefficient the loss is 1 for an even load, and E when one expert has all.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from longreach.layers.context import Context
from longreach.spec.experts import ExpertsSpec


def report_load(
    context: Context, spec: ExpertsSpec, picks: Tensor, mean_probabilities: Callable[[], Tensor]
) -> None:
    """In training, report the share of experts in use, the evenness of their load, and the loss.

    Evenness is exp(entropy of F) / E: the share of experts that an equally even load would use.
    """
    if not torch.is_grad_enabled() or picks.numel() == 0:
        return
    picks = picks.flatten()
    counts = picks.new_zeros(spec.experts).scatter_add_(0, picks, torch.ones_like(picks))
    shares = counts / len(picks)
    context.reports["expert_usage"] = shares.ceil().mean()
    context.reports["expert_evenness"] = torch.special.entr(shares).sum().exp() / spec.experts
    if spec.balance:
        overlap = (shares * mean_probabilities()).sum()
        context.reports["balance_loss"] = spec.balance * spec.experts * overlap
