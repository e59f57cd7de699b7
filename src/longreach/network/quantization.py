"""Puts a network's matrices in 8 bits: the embedding, and the linear maps that are not wrapped."""

import torch
from torch import nn

from longreach.layers.experts import ProductKeyExperts, Routed
from longreach.layers.linear import QuantizedEmbedding, QuantizedLinear, is_plain
from longreach.network.network import Network
from longreach.spec.model import ModelSpec


def quantized(module: nn.Module) -> nn.Module:
    """The quantised form of a network or of a part of one. Its submodules are replaced in place."""
    if type(module) is nn.Embedding:
        return QuantizedEmbedding(module)
    if isinstance(module, nn.Linear) and is_plain(module):
        return QuantizedLinear(module)
    for name, child in list(module._modules.items()):
        if child is not None and name not in _kept(module):
            setattr(module, name, quantized(child))
    return module


def quantized_bytes(spec: ModelSpec, itemsize: int) -> int:
    """The size of a quantised network's weights, if its floats have `itemsize` bytes."""
    with torch.device("meta"):
        weights = quantized(Network(spec)).parameters()
    return sum(w.numel() * (itemsize if w.is_floating_point() else 1) for w in weights)


def _kept(module: nn.Module) -> tuple[str, ...]:
    """These are small, and experts are picked by small differences between their outputs."""
    if isinstance(module, Routed):
        return "router", "shared_gate"
    return ("keys",) if isinstance(module, ProductKeyExperts) else ()
