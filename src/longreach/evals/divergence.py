"""KL(teacher ‖ student) between two models' next-token distributions, in nats a token.

A diffusion model reads left to right for this: it predicts each token of a block from the earlier
ones, with the rest masked. That takes one pass for each place in a block.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.api import Model
from longreach.errors import LongreachError
from longreach.evals.statistics import Estimate, flat_json, ratio
from longreach.network import Network
from longreach.objectives import Batch, objective_for
from longreach.ops.backend import upcast
from longreach.state.step import Sequences, Step

_TILE = 512
_DRAWS = 4


@dataclass(frozen=True)
class Divergence:
    """`agreement` is the share of tokens at which both would choose alike. A diffusion model's loss
    is an upper bound. Standard errors treat windows as independent."""

    kl: Estimate
    agreement: Estimate
    loss: Estimate
    teacher_loss: Estimate
    tokens: int

    def as_json(self) -> dict[str, float | None]:
        estimates = {name: e for name, e in vars(self).items() if isinstance(e, Estimate)}
        return flat_json(**estimates) | {"tokens": self.tokens}


@torch.no_grad()
def measure_divergence(
    student: Model,
    teacher: Model,
    windows: Iterable[Sequence[int]],
    *,
    batch_size: int = 8,
    seed: int = 0,
    progress: Callable[[int], None] = lambda tokens: None,
) -> Divergence:
    """Over every token of each window of ids but its first."""
    if student.tokenizer.fingerprint != teacher.tokenizer.fingerprint:
        raise LongreachError("the teacher has another tokenizer, so no id means the same to both")
    sums, counts, rest = [], list[int](), (torch.tensor(w) for w in windows if len(w) > 1)
    while group := list(islice(rest, batch_size)):
        lengths, pair = [len(ids) - 1 for ids in group], (student.network, teacher.network)
        hidden, taught = (_predicting(network, group) for network in pair)
        by_token = divergences(student.network, hidden, teacher.network, taught)
        by_window = [torch.stack([t.double().sum() for t in x.split(lengths)]) for x in by_token]
        first = (seed << 40) + len(counts) * _DRAWS
        losses = (_losses(n, group, h, first) for n, h in zip(pair, (hidden, taught), strict=True))
        sums.append(torch.stack([*by_window, *losses]).cpu())
        counts += lengths
        progress(sum(lengths))
    if not counts:
        raise LongreachError("there is no text to score")
    if not (totals := torch.cat(sums, 1)).isfinite().all():
        raise LongreachError("a model's loss is not finite; check its weights, or try float32")
    kl, agreement, loss, teacher_loss = (ratio(row, counts) for row in totals.tolist())
    return Divergence(kl, agreement, loss, teacher_loss, sum(counts))


def divergences(
    student: Network, hidden: Tensor, teacher: Network, taught: Tensor
) -> tuple[Tensor, Tensor]:
    """For each pair of rows, the divergence and whether the likeliest tokens agree.

    Only ids that both have count: a vocabulary may be padded beyond its tokenizer's.
    """
    known = min(student.spec.output_vocab_size, teacher.spec.output_vocab_size)
    found, agreeing = [], []
    for rows, theirs in zip(hidden.split(_TILE), taught.split(_TILE), strict=True):
        q = upcast(student.logits(rows)[:, :known]).log_softmax(1)
        p = upcast(teacher.logits(theirs)[:, :known]).log_softmax(1)
        found.append((p.exp() * (p - q)).sum(1))
        agreeing.append(p.argmax(1) == q.argmax(1))
    return torch.cat(found), torch.cat(agreeing)


def _predicting(network: Network, windows: Sequence[Tensor]) -> Tensor:
    """The rows that predict each token but a window's first, from those before it."""
    spec, device, size = network.spec, network.device, network.spec.block_size
    if spec.mask_token_id is None:
        inputs = objective_for(spec).collate(Batch(windows, [0] * len(windows)), device)
        return network(inputs.ids, inputs.step).hidden
    padded = [F.pad(ids, (0, -len(ids) % size), value=spec.mask_token_id) for ids in windows]
    clean, lengths = torch.cat(padded).to(device), [len(ids) for ids in padded]
    step = Step.clean_and_noised(Sequences.of_lengths(lengths, device), len(clean), size)
    places = torch.arange(len(clean), device=device) % size
    by_place = []
    for place in range(size):
        noised = clean.where(places < place, spec.mask_token_id)
        by_place.append(network(torch.cat([clean, noised]), step).hidden[place::size])
    rows = torch.stack(by_place, 1).flatten(0, 1).split(lengths)
    return torch.cat([own[1 : len(ids)] for own, ids in zip(rows, windows, strict=True)])


def _losses(network: Network, windows: Sequence[Tensor], hidden: Tensor, seed: int) -> Tensor:
    """Each window's loss. The `hidden` rows give it, but diffusion's bound needs noise."""
    objective = objective_for(network.spec)
    if not objective.upper_bound:
        inputs = objective.collate(Batch(windows, [0] * len(windows)), network.device)
        return inputs.by_document(network.cross_entropy(hidden, inputs.targets, inputs.weights)[1])
    scored = [torch.arange(len(ids)) > 0 for ids in windows]
    totals = []
    for draw in range(_DRAWS):
        seeds = range(seed + draw, seed + _DRAWS * len(windows), _DRAWS)
        inputs = objective.collate(Batch(windows, seeds, scored), network.device)
        totals.append(inputs.by_document(objective.loss(network, inputs).terms))
    return torch.stack(totals).mean(0)
