"""The contract between a layer and the network, and the table from specs to layers."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from longreach.errors import LongreachError
from longreach.layers.context import Context
from longreach.spec.layer import LayerSpec, Site
from longreach.spec.mup import Role
from longreach.state.step import Rows, Step


class Layer(nn.Module):
    """Built as `Layer(spec, site)`. `forward` maps packed tokens (T, width) to their updates.

    A layer may return only the rows `context.wanted(x)`, if that saves it work. The network
    initialises its `nn.Linear` maps, and takes the one named `out_proj` for the last.

    Under µP, `nn.Linear` weights and stacks of matrices (three axes) learn as `hidden` matrices,
    and the rest as `other`. Any module may say otherwise in a class attribute, by its parameters'
    paths: `roles = {"mix": "hidden"}`. A linear map declared `other` keeps its own initial values.
    """

    roles: ClassVar[Mapping[str, Role]] = {}

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        """Derive from the step what `forward` will need. Runs outside compiled code.

        `like` has the model's type and device. By default this serves `Context.reverse`.
        """
        if step.block_size > 1 and step.history is None:
            step.reversed_blocks()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError


L = TypeVar("L", bound=type[Layer])
_LAYERS: dict[type[LayerSpec], Callable[[Any, Site], Layer]] = {}


def implements(spec: type[LayerSpec]) -> Callable[[L], L]:
    """Class decorator that makes a layer the one built for `spec`."""

    def register(layer: L) -> L:
        _LAYERS[spec] = layer
        return layer

    return register


def build_layer(spec: LayerSpec, site: Site) -> Layer:
    if type(spec) not in _LAYERS:
        raise LongreachError(
            f"the kind {spec.kind!r} has no module; add @implements({type(spec).__name__})"
        )
    layer = _LAYERS[type(spec)](spec, site)
    # Sizes and `inspect` rely on the spec's count, so a wrong one must not pass.
    built, declared = sum(w.numel() for w in layer.parameters()), spec.parameter_count(site)
    if built != declared:
        raise LongreachError(
            f"{type(layer).__name__} has {built:,} parameters at width {site.width}, but "
            f"{type(spec).__name__}.parameter_count gives {declared:,}"
        )
    return layer
