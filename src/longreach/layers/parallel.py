"""Mixers side by side, as in Falcon-H1: out = Σᵢ Fᵢ(x), all on one normed input."""

from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from longreach.layers.base import Layer, build_layer, implements
from longreach.layers.context import Context
from longreach.spec.layer import Site
from longreach.spec.model import Parallel
from longreach.state.step import Rows, Step


@implements(Parallel)
class ParallelMixers(Layer):
    def __init__(self, spec: Parallel, site: Site) -> None:
        super().__init__()
        self.mixers = nn.ModuleList(build_layer(mixer, site) for mixer in spec.mixers)
        self._declared = [mixer.storage(site) for mixer in spec.mixers]

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        for mixer in self.mixers:
            cast(Layer, mixer).prepare(like, step, rows)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        updates = []
        for index, (mixer, declared) in enumerate(zip(self.mixers, self._declared, strict=True)):
            held = context.storage
            storage = {name: held[f"{index}.{name}"] for name in declared} if held else {}
            own = replace(context, storage=storage, declared=declared)
            updates.append(context.wanted(mixer(x, own)))
        return sum(updates[1:], updates[0])
