"""One block: a mixer, and then a feed-forward layer. Each is an F in

    x ← ρ ⊙ x + r · F(Norm(x))        x: (T, width), in at least fp32

ρ is Cheems's learned residual scale, (width,), and r is the spec's multiplier times µP++'s
1/√(2 depth). Either may be 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longreach.layers import Context, Layer, build_layer
from longreach.layers.norm import ResidualNorm
from longreach.spec.layer import LayerSpec, Site
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.state.step import Rows, Step


class Stream(NamedTuple):
    """x = residual + r · update. The next norm makes that sum, in the kernel that normalises it."""

    residual: Tensor
    update: Tensor | None
    shared: dict[str, Any]

    def summed(self, multiplier: float) -> Tensor:
        """x itself, for a reader that is not the next norm."""
        if self.update is None:
            return self.residual
        return self.residual.add(self.update, alpha=multiplier)

    def add(
        self, layer: Layer, norm: ResidualNorm, scale: Tensor | None, context: Context
    ) -> "Stream":
        """ρ ⊙ x + r · layer(norm(x)), in the wanted rows."""
        x, residual = norm(self.residual, self.update, scale)
        return Stream(context.wanted(residual), context.wanted(layer(x, context)), context.shared)


def residual_norm(spec: ModelSpec) -> ResidualNorm:
    multiplier = spec.residual_multiplier * spec.parameterization.residual_multiplier(spec.depth)
    return ResidualNorm(spec.width, spec.norm_eps, spec.norm == "layer", multiplier)


def _is_plugin(module: nn.Module) -> bool:
    """Only the built-in layers are known to leave their input alone."""
    return isinstance(module, Layer) and not type(module).__module__.startswith("longreach.")


class Block(nn.Module):
    def __init__(self, model: ModelSpec, spec: BlockSpec, site: Site) -> None:
        super().__init__()

        def branch(layer: LayerSpec | None) -> tuple[Any, Layer | None, nn.Parameter | None]:
            if layer is None:
                return None, None, None
            scale = nn.Parameter(torch.ones(model.width)) if model.learned_residual else None
            norm, built = residual_norm(model), build_layer(layer, site)
            norm.writable = any(map(_is_plugin, built.modules()))
            return norm, built, scale

        self._declared = spec.mixer.storage(site) if spec.mixer else {}
        self.mixer_norm, self.mixer, self.mixer_residual = branch(spec.mixer)
        ffn_norm, self.ffn, self.ffn_residual = branch(spec.ffn)
        self.ffn_norm = ffn_norm  # After `ffn`: a stored optimiser knows its weights by order.

    def forward(
        self, stream: Stream, step: Step, storage: Mapping[str, Tensor], rows: Rows | None
    ) -> tuple[Stream, dict[str, Tensor]]:
        """Returns the stream, narrowed to `rows` if there are any, and the layers' reports."""
        context = Context(step, storage, rows, dict(stream.shared), declared=self._declared)
        if self.mixer is not None:
            stream = stream.add(self.mixer, self.mixer_norm, self.mixer_residual, context)
        if self.ffn is not None:
            stream = stream.add(self.ffn, self.ffn_norm, self.ffn_residual, context)
        return stream, context.reports
