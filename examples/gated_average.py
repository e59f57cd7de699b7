"""A mixer of your own: a running average whose rate each token chooses.

    (r, v) = W_in x;  aₜ = sigmoid(rₜ + b);  hₜ = aₜ ⊙ hₜ₋₁ + (1 − aₜ) ⊙ vₜ;  out = W_out h

Under diffusion a second average, with weights of its own, runs backward through each block.

longreach --plugin examples/gated_average.py train --arch examples/gated_average.yaml --out run
"""

from typing import Literal

import torch
from torch import nn
from torch.nn import functional as F

from longreach.extend import Layer, LinearRecurrence, RecurrentSpec, Slot, implements, upcast


class GatedAverage(RecurrentSpec):
    kind: Literal["gated-average"] = "gated-average"
    expand: int = 2

    def parameter_count(self, site):
        return self.directions * self.expand * site.width * (3 * site.width + 1)

    def storage(self, site):
        return {"average": Slot((self.expand * site.width,), "precise")}


class Average(LinearRecurrence):
    """The inputs a and v are (T, channels): the tokens of all sequences, end to end."""

    def scan(self, inputs, state, sequences):
        a, v = inputs
        if state is None:
            state = v.new_zeros(sequences.count, v.shape[1])
        owner, offset = sequences.locate(len(v))
        first = (offset == 0)[:, None]
        # A sequence's first token takes in the state, and nothing from the token before it.
        h = (1 - a) * v + torch.where(first, a * state[owner], 0)
        a = torch.where(first, 0, a)
        for doubling in range((sequences.longest - 1).bit_length()):
            h_back, a_back = (F.pad(t, (0, 0, 2**doubling, 0))[: len(t)] for t in (h, a))
            h, a = h + a * h_back, a * a_back
        empty = (sequences.cu_seqlens.diff() == 0)[:, None]
        return h, torch.where(empty, state, h[sequences.cu_seqlens[1:] - 1])

    def block_decays(self, inputs, size):
        return inputs[0].unflatten(0, (-1, size)).prod(1)


def average(a, v, context):
    return context.recur(Average(), "average", a, v)


@implements(GatedAverage)
class GatedAverageMixer(Layer):
    def __init__(self, spec, site):
        super().__init__()
        self.directions, channels = spec.directions, spec.expand * site.width
        self.in_proj = nn.Linear(site.width, 2 * self.directions * channels, bias=False)
        self.bias = nn.Parameter(torch.linspace(-2, 4, channels).repeat(self.directions))
        self.out_proj = nn.Linear(self.directions * channels, site.width, bias=False)

    def forward(self, x, context):
        rate, v = upcast(self.in_proj(x)).chunk(2, dim=-1)
        a, v = (t.chunk(self.directions, dim=-1) for t in (torch.sigmoid(rate + self.bias), v))
        h = average(a[0], v[0], context)
        if self.directions == 2:
            h = torch.cat([h, context.reverse(average, a[1], v[1])], dim=-1)
        return self.out_proj(h.to(x.dtype))
