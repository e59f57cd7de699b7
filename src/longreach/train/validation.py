"""The loss on held-out text, in the rows that training uses."""

from math import exp, log, sqrt

import torch

from longreach.data.packing import Part, Span, spaced_rows
from longreach.objectives import objective_for
from longreach.text import Tokenizer
from longreach.train.batches import corpus_batches
from longreach.train.learner import Learner
from longreach.train.results import HeldOut

# Enough tokens to hold the start of any character that a piece begins in the middle of.
_LEAD_TOKENS = 4


def validate(
    learner: Learner, part: Part, tokenizer: Tokenizer, length: int, micro_rows: int, tokens: int
) -> HeldOut:
    """Score about `tokens` of `part`. Rows and noise are the same at every call."""
    spec, world, corpus = learner.network.spec, learner.world, part.corpus
    objective = objective_for(spec, tokenizer.eos_id)
    rows = spaced_rows(part, length, tokens)
    batches = corpus_batches(corpus, rows.__getitem__, tokenizer, objective, seed=0)

    def text_bytes(span: Span) -> int:
        ids = corpus.read(span[0] - _LEAD_TOKENS, span[1]).tolist()
        lead = tokenizer.decode(ids[:_LEAD_TOKENS])
        return len(tokenizer.decode(ids).encode()) - len(lead.encode())

    # Sums over pieces of all products of (1, nats, tokens, bytes): ranks can add these up, and
    # they give the means with their errors.
    moments = torch.zeros(4, 4, dtype=torch.float64, device=world.device)
    for share in world.shares(range(len(rows)), micro_rows):
        nats = learner.losses(objective, batches(share) if share else None)
        sizes = [(1, 0, s[1] - s[0], text_bytes(s)) for row in share for s in rows[row]]
        pieces = moments.new_tensor(sizes).view(-1, 4)
        pieces[:, 1] = nats
        moments += pieces.T @ pieces
    sums = world.sum(moments).tolist()
    count, total, scored, size = sums[0]
    size = max(size, 1)

    def error(unit: int, units: float) -> float | None:
        """The standard error of the ratio of total nats to total `units`, over pieces."""
        ratio = total / units
        squares = sums[1][1] - 2 * ratio * sums[1][unit] + ratio**2 * sums[unit][unit]
        return sqrt(max(squares, 0) * count / (count - 1)) / units if count > 1 else None

    per_byte = error(3, size)
    return HeldOut.model_construct(  # Unchecked, since the caller reports a loss of NaN.
        loss=total / scored,
        loss_error=error(2, scored),
        perplexity=exp(min(total / scored, 700)),
        bits_per_byte=total / size / log(2),
        bits_per_byte_error=per_byte and per_byte / log(2),
        upper_bound=spec.objective == "diffusion",
        tokens=int(scored),
        bytes=int(size),
        available_tokens=part.tokens,
    )
