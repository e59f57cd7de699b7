"""Initial values of the matrices, by parameterisation. Layers initialise their other weights."""

from math import sqrt

from torch import nn

from longreach.network.roles import parameter_roles
from longreach.spec.model import ModelSpec


def _deviation(spec: ModelSpec) -> float:
    return spec.parameterization.initial_deviation(spec.width)


def initialize_embedding(embedding: nn.Embedding, spec: ModelSpec) -> nn.Embedding:
    own = None if spec.tie_embeddings else spec.parameterization.untied_deviation
    nn.init.normal_(embedding.weight, std=own or _deviation(spec))
    return embedding


def initialize_head(head: nn.Linear, spec: ModelSpec) -> nn.Linear:
    nn.init.normal_(
        head.weight, std=_deviation(spec) if spec.parameterization.kind == "sp" else 0.0
    )
    return head


def initialize_block(block: nn.Module, spec: ModelSpec) -> nn.Module:
    standard = spec.parameterization.kind == "sp"
    roles = parameter_roles(block)
    for path, linear in block.named_modules():
        if not isinstance(linear, nn.Linear) or roles[linear.weight] != "hidden":
            continue
        shrunk = path.endswith("out_proj") and (standard or spec.tie_embeddings)
        gain = 1 / sqrt(2 * spec.depth) if shrunk else 1.0
        if standard:
            nn.init.normal_(linear.weight, std=gain * _deviation(spec))
        else:
            bound = gain / sqrt(linear.in_features)
            nn.init.uniform_(linear.weight, -bound, bound)
        if linear.bias is not None:
            nn.init.zeros_(linear.bias)
    return block
