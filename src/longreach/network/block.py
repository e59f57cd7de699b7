"""One block: a mixer F, and then likewise a feed-forward layer.

    x ← ρ ⊙ x + r · F(Norm(x))        x: (T, width), in at least fp32

ρ is Cheems's learned residual scale, (width,), and r is µP++'s 1/√(2 depth). Either may be 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longreach.layers import Context, build_layer
from longreach.layers.norm import ResidualNorm
from longreach.spec.layer import Site
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.state.step import Rows, Step


class Stream(NamedTuple):
    """What passes from block to block. The next norm adds `update` to `residual`, in one kernel."""

    residual: Tensor
    update: Tensor | None
    shared: dict[str, Any]


def residual_norm(spec: ModelSpec) -> ResidualNorm:
    multiplier = spec.parameterization.residual_multiplier(spec.depth)
    return ResidualNorm(spec.width, spec.norm_eps, spec.norm == "layer", multiplier)


class Block(nn.Module):
    def __init__(self, model: ModelSpec, spec: BlockSpec, site: Site) -> None:
        super().__init__()

        def residual_scale() -> nn.Parameter | None:
            return nn.Parameter(torch.ones(model.width)) if model.learned_residual else None

        self._declared = spec.mixer.storage(site)
        self.mixer_norm = residual_norm(model)
        self.mixer = build_layer(spec.mixer, site)
        self.mixer_residual = residual_scale()
        self.ffn = build_layer(spec.ffn, site) if spec.ffn else None
        if self.ffn is not None:
            self.ffn_norm = residual_norm(model)
            self.ffn_residual = residual_scale()

    def forward(
        self, stream: Stream, step: Step, storage: Mapping[str, Tensor], rows: Rows | None
    ) -> tuple[Stream, dict[str, Tensor]]:
        """Returns the stream, narrowed to `rows` if there are any, and the layers' reports."""
        context = Context(step, storage, rows, dict(stream.shared), declared=self._declared)
        x, residual = self.mixer_norm(stream.residual, stream.update)
        update = context.wanted(self.mixer(x, context))
        residual = _scaled(context.wanted(residual), self.mixer_residual)
        if self.ffn is not None:
            x, residual = self.ffn_norm(residual, update)
            update = self.ffn(x, context)
            residual = _scaled(residual, self.ffn_residual)
        return Stream(residual, update, context.shared), context.reports


def _scaled(residual: Tensor, scale: Tensor | None) -> Tensor:
    return residual if scale is None else residual * scale
