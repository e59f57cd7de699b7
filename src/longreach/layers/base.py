"""The contract between a layer and the network, and the table from specs to layers."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from longreach.errors import LongreachError
from longreach.layers.context import Context
from longreach.spec.layer import LayerSpec, Site
from longreach.state.step import Rows, Step


class Layer(nn.Module):
    """Built as `Layer(spec, site)`. `forward` maps packed tokens (T, width) to their updates.

    A layer may return only the rows `context.wanted(x)`, if that saves it work. The network
    initialises its `nn.Linear` maps, and takes the one named `out_proj` for the last.
    """

    def prepare(self, step: Step, rows: Rows | None) -> None:
        """Derive from the step what `forward` will need. Runs outside compiled code."""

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
        raise LongreachError(f"no layer is registered for the kind {spec.kind!r}")
    return _LAYERS[type(spec)](spec, site)
