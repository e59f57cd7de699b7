"""The coordinate check: how large activations are, and how far a few steps of AdamW move them.

A parameterisation is right if neither depends on the model's width or depth. One learning rate
then suits every size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.data import PYTHON_DOCS, read_documents
from longreach.network import Network, parameter_groups
from longreach.objectives import Batch, objective_for
from longreach.plots import panels
from longreach.spec import ModelSpec

_ROWS, _LENGTH = 8, 64


class Coordinates(NamedTuple):
    """Root mean squares on held-out text: of the last residual stream, and of how far the steps
    moved it and the logits."""

    stream: float
    stream_change: float
    logit_change: float


TITLES = ("Residual stream", "Its change", "Change of the logits")

Curves = Mapping[str, Mapping[int, Coordinates]]
"""By parameterisation, and then by width or by depth."""


@dataclass(frozen=True)
class Probe:
    """A few steps on English text, the same for every model."""

    device: torch.device
    steps: int = 4
    learning_rate: float = 1e-3
    seeds: Sequence[int] = (0,)

    def measure(self, spec: ModelSpec) -> Coordinates:
        """The mean over the seeds."""
        runs = torch.stack([self._run(spec, seed) for seed in self.seeds])
        return Coordinates(*runs.mean(0).tolist())

    def _run(self, spec: ModelSpec, seed: int) -> Tensor:
        torch.manual_seed(seed)
        with self.device:
            network = Network(spec)
        objective, batches = objective_for(spec), _batches(self.steps + 1)
        held_out, *collated = (objective.collate(batch, self.device) for batch in batches)

        @torch.no_grad()
        def observe() -> tuple[Tensor, Tensor]:
            sums: list[Tensor] = []
            with network.norm.register_forward_hook(lambda _, __, out: sums.append(out[1])):
                hidden, _ = network(held_out.ids, held_out.step)
            return sums[0], network.logits(hidden)

        stream, logits = observe()
        groups = parameter_groups(network, self.learning_rate, weight_decay=0.0)
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        for inputs in collated:
            (objective.loss(network, inputs).total / len(inputs.targets)).backward()
            optimizer.step()
            optimizer.zero_grad()
        new_stream, new_logits = observe()
        measured = (new_stream, new_stream - stream, new_logits - logits)
        return torch.stack([tensor.square().mean().sqrt() for tensor in measured])


@cache
def _batches(count: int) -> list[Batch]:
    text = "".join(read_documents(PYTHON_DOCS)).encode()
    pieces = torch.tensor(bytearray(text)).unfold(0, _LENGTH, _LENGTH)
    order = torch.randint(len(pieces), (count, _ROWS), generator=torch.Generator().manual_seed(0))
    return [Batch(list(pieces[rows]), rows.tolist()) for rows in order]


def spread(curve: Mapping[int, Coordinates]) -> Coordinates:
    """Each quantity's largest value over its smallest. 1 is level."""
    return Coordinates(*(max(values) / min(values) for values in zip(*curve.values(), strict=True)))


def plot(sweeps: Mapping[str, Curves], target: Path) -> None:
    """A row of panels for each dimension that was varied, all on one scale."""
    with panels(target, columns=len(TITLES), rows=len(sweeps)) as axes:
        grid = product(sweeps.items(), enumerate(TITLES))
        for panel, ((dimension, curves), (column, title)) in zip(axes, grid, strict=True):
            if panel is not axes[0]:
                panel.sharey(axes[0])
            panel.set(xscale="log", yscale="log", xlabel=dimension, ylabel="RMS", title=title)
            for kind, curve in curves.items():
                panel.plot(list(curve), [p[column] for p in curve.values()], "o-", label=kind)
                panel.set_xticks(list(curve), [str(value) for value in curve])
            panel.set_xticks([], minor=True)
        axes[0].legend()
