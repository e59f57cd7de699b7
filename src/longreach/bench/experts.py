"""Time against the number of experts, for each kind of expert layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from longreach.bench.timing import cost
from longreach.layers import Context, build_layer
from longreach.layers.experts import ProductKeyExperts
from longreach.ops.expert_gather import mix_experts
from longreach.ops.expert_gather.reference import reference_mix
from longreach.ops.product_keys import retrieve
from longreach.plots import panels
from longreach.spec import PEER, CrossDomainExperts, Parameterization, RoutedExperts, Site
from longreach.spec.experts import ExpertsSpec
from longreach.state import Sequences, Step

HEADS = 4
INDEXED = "cdmoe, plain indexing"
GATHERS = {"gather": mix_experts, "gather, plain indexing": reference_mix}

_ROUTED_HIDDEN = 16  # The narrowest expert that still fills a matrix unit.
_MOST_ROUTED = 2**14  # Its router scores every expert for every token.


class Timing(NamedTuple):
    layer: str
    experts: int
    forward_ms: float
    with_backward_ms: float
    eager_ms: float


def layer_specs(experts: int, active: int, width: int) -> dict[str, ExpertsSpec]:
    """Each kind with `active` experts a token, and any shared path twice as wide as the model."""
    grid = {"experts": experts, "heads": HEADS, "top_k": active // HEADS}
    routed = {"experts": experts, "top_k": active, "hidden": _ROUTED_HIDDEN}
    cdmoe = CrossDomainExperts.parse(grid | {"hidden": 2 * width})
    specs: dict[str, ExpertsSpec] = {"cdmoe": cdmoe, INDEXED: cdmoe, "peer": PEER.parse(grid)}
    if experts <= _MOST_ROUTED:
        specs["routed"] = RoutedExperts.parse(routed)
        specs["routed-shared"] = RoutedExperts.parse(routed | {"shared": 2 * width})
    return specs


def expert_costs(
    counts: Sequence[int],
    active: int,
    width: int,
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Timing]:
    """Whole layers, routing included, with random weights on random tokens."""
    site = Site(width, 0, 1, 1e-6, Parameterization(), {})
    cases = [(n, *case) for n in counts for case in layer_specs(n, active, width).items()]
    for _, _, spec in cases:
        spec.check(site)
    x = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
    context = Context(Step.whole(Sequences.equal(1, tokens, device), tokens))
    for experts, name, spec in cases:
        with device:
            layer = build_layer(spec, site).to(dtype)
        if name == INDEXED:
            cast(ProductKeyExperts, layer).mix = reference_mix
        measured = cost(partial(layer, x, context), [x, *layer.parameters()])
        yield Timing(name, experts, *measured)
        if name == INDEXED:
            yield from _gather_costs(cast(ProductKeyExperts, layer), x)


def _gather_costs(layer: ProductKeyExperts, x: Tensor) -> Iterator[Timing]:
    """The part of the layer in which the fused path and plain indexing differ."""
    with torch.no_grad():
        sums, picks = retrieve(layer.scores(x), layer.spec.top_k)
    weights = sums.softmax(-1).flatten(1).requires_grad_()
    tables = layer.down.weight, layer.up.weight
    for name, mix in GATHERS.items():
        run = partial(mix, x, *tables, picks.flatten(1), weights, layer.activation)
        yield Timing(name, layer.spec.experts, *cost(run, [x, *tables, weights]))


def plot(points: Sequence[Timing], path: Path) -> None:
    points = [point for point in points if point.layer not in GATHERS]
    with panels(path, columns=2) as axes:
        titles = {"forward_ms": "Forward", "with_backward_ms": "Forward and backward"}
        for axis, (field, title) in zip(axes, titles.items(), strict=True):
            for name in dict.fromkeys(point.layer for point in points):
                line = sorted((p.experts, getattr(p, field)) for p in points if p.layer == name)
                axis.plot(*zip(*line, strict=True), "o--" if name == INDEXED else "o-", label=name)
            counts = sorted({point.experts for point in points})
            axis.set(title=title, xlabel="experts", ylabel="ms", xscale="log", yscale="log")
            axis.set_xticks(counts, [f"{count:,}" for count in counts])
            axis.set_xticks([], minor=True)
        axes[0].figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5
        )
