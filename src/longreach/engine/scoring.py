"""Log-probabilities, computed apart from sampling and only for requests that ask for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from longreach.engine.events import Logprob
from longreach.network import Network
from longreach.ops.backend import upcast

_TILE = 256


class Scores(NamedTuple):
    """Per row, the token's id and log-probability and then those of the likeliest tokens."""

    ids: Tensor
    values: Tensor

    def read(self) -> list[Logprob]:
        rows = zip(self.ids.tolist(), self.values.tolist(), strict=True)
        return [Logprob(i[0], v[0], tuple(zip(i[1:], v[1:], strict=True))) for i, v in rows]


def score(network: Network, hidden: Tensor, tokens: Tensor, top: int, limit: int) -> Scores:
    """Score `tokens` under the model's own distribution, which has all ids but the mask token.

    Alternatives are ids below `limit`. Logits exist for a tile of rows at a time.
    """
    ids, values = [], []
    for rows, chosen in zip(hidden.split(_TILE), tokens.split(_TILE), strict=True):
        logprobs = upcast(network.logits(rows)[:, : network.spec.mask_token_id]).log_softmax(1)
        likeliest = logprobs[:, :limit].topk(min(top, limit)).indices
        ids.append(torch.cat([chosen[:, None], likeliest], dim=1))
        values.append(logprobs.gather(1, ids[-1]))
    return Scores(torch.cat(ids), torch.cat(values))
