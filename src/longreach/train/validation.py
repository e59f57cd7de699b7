"""The loss on held-out text, for each source and for their mixture."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from longreach.data.mixture import Mixture
from longreach.data.packing import Part, spaced_rows
from longreach.spec.schema import Record
from longreach.text import Tokenizer
from longreach.train.sources import corpus_batches

if TYPE_CHECKING:
    from longreach.train.learner import Learner

# Enough tokens to hold the start of any character that a piece begins in the middle of.
_LEAD_TOKENS = 4


class HeldOut(Record):
    """The loss on `tokens` of the `available_tokens` held out, with standard errors."""

    loss: float
    loss_error: float | None
    perplexity: float
    bits_per_byte: float
    bits_per_byte_error: float | None
    upper_bound: bool
    tokens: int
    bytes: int
    available_tokens: int

    @property
    def sample(self) -> tuple[int, int]:
        """Equal for two of a run's scores if they are of the same text."""
        return self.tokens, self.bytes


def validate(
    learner: "Learner",
    text: Mixture,
    tokenizer: Tokenizer,
    length: int,
    micro_rows: int,
    tokens: int,
) -> dict[str, Any]:
    """The held-out entries of a line of metrics, from about `tokens`; none if nothing is scored.

    The sources divide `tokens` equally. In the mixture's figure each counts as it does in training.
    """
    upper_bound, tokens = (
        learner.objective.for_validation().upper_bound,
        -(-tokens // len(text.splits)),
    )
    found, weights, sums = {}, [], []
    for (name, (_, part, _)), share in zip(text.splits.items(), text.shares, strict=True):
        rows = spaced_rows(part, length, tokens) if part.tokens else []
        moments = _moments(learner, part, rows, tokenizer, micro_rows)
        if moments[0, 2]:
            found[name] = _score([(1.0, moments)], upper_bound, part.tokens).model_dump()
            weights.append(float(share) / sum(b - a for row in rows for a, b in row))
            sums.append(moments)
    if not found:
        return {}
    if len(text.splits) == 1:
        return {"held_out": found[name]}
    whole = _score(list(zip(weights, sums, strict=True)), upper_bound, text.held_out_tokens)
    return {"held_out": whole.model_dump(), "held_out_by_source": found}


def _moments(
    learner: "Learner",
    part: Part,
    rows: list[list[tuple[int, int]]],
    tokenizer: Tokenizer,
    micro_rows: int,
) -> np.ndarray:
    """Sums over pieces of all products of (1, nats, tokens, bytes). The noise never changes.

    Ranks can add these up, and they give the means with their errors.
    """
    objective, world, corpus = learner.objective.for_validation(), learner.world, part.corpus
    batches = corpus_batches(lambda row: (corpus, rows[row]), tokenizer, objective, seed=0)

    def text_bytes(start: int, end: int) -> int:
        ids = corpus.read(start - _LEAD_TOKENS, end).tolist()
        lead = [] if ids[_LEAD_TOKENS - 1] == tokenizer.eos_id else ids[:_LEAD_TOKENS]
        return len(tokenizer.decode_bytes(ids[_LEAD_TOKENS:], lead))

    def sizes(start: int, end: int) -> tuple[int, int]:
        """The tokens and bytes of a piece's scored stretches."""
        changes = np.diff(corpus.scored(start, end), prepend=False, append=False)
        spans = (start + np.flatnonzero(changes)).reshape(-1, 2).tolist()
        return sum(b - a for a, b in spans), sum(text_bytes(a, b) for a, b in spans)

    moments = torch.zeros(4, 4, dtype=torch.float64, device=world.device)
    for share in world.shares(range(len(rows)), micro_rows):
        nats = learner.losses(objective, batches(share) if share else None)
        counts = [(1, 0, *sizes(*span)) for row in share for span in rows[row]]
        pieces = moments.new_tensor(counts).view(-1, 4)
        pieces[:, 1] = nats
        moments += pieces.T @ pieces
    return world.sum(moments).cpu().numpy()


def _score(strata: list[tuple[float, np.ndarray]], upper_bound: bool, available: int) -> HeldOut:
    """The figures of a stratified sample, from each stratum's weight and moments."""
    totals = sum(weight * moments[0] for weight, moments in strata) + np.zeros(4)

    def ratio(unit: int) -> tuple[float, float | None]:
        """Nats for each token or byte, and the standard error of that over pieces."""
        units, variance = float(totals[unit]) or 1.0, 0.0
        mean = float(totals[1]) / units
        for weight, moments in strata:
            m = moments.tolist()
            if (count := m[0][0]) < 2:
                return mean, None
            squares = m[1][1] - 2 * mean * m[1][unit] + mean**2 * m[unit][unit]
            squares -= (m[0][1] - mean * m[0][unit]) ** 2 / count
            variance += weight**2 * max(squares, 0) * count / (count - 1)
        return mean, math.sqrt(variance) / units

    (loss, loss_error), (per_byte, byte_error) = ratio(2), ratio(3)
    return HeldOut.model_construct(  # Unchecked, since the caller reports a loss of NaN.
        loss=loss,
        loss_error=loss_error,
        perplexity=math.exp(min(loss, 700)),
        bits_per_byte=per_byte / math.log(2),
        bits_per_byte_error=byte_error and byte_error / math.log(2),
        upper_bound=upper_bound,
        tokens=sum(int(moments[0, 2]) for _, moments in strata),
        bytes=max(sum(int(moments[0, 3]) for _, moments in strata), 1),
        available_tokens=available,
    )
