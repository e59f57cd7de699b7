"""Mixers and feed-forward layers. Modules hold weights only; sequences' memory is in the step."""

from longreach.layers import (  # noqa: F401 (they register themselves)
    attention,
    dynamic_mask,
    experts,
    gated_conv,
    gated_deltanet,
    gated_memory,
    mamba,
    mamba2,
    mlp,
    parallel,
    rotary_ssd,
)
from longreach.layers.base import Layer, build_layer, implements
from longreach.layers.context import Context

__all__ = ["Context", "Layer", "build_layer", "implements"]
