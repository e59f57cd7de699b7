"""The optimiser's groups of parameters."""

from typing import Any

from torch import nn

from longreach.network.network import Network
from longreach.network.roles import parameter_roles
from longreach.spec.parameterization import Role


def parameter_groups(
    network: Network, learning_rate: float, weight_decay: float
) -> list[dict[str, Any]]:
    """Groups for `torch.optim.AdamW`, one for each `role`, as the spec's parameterisation has them.

    `learning_rate` is the base rate, the one that µP keeps from size to size. A schedule must scale
    each group's own `lr`. Call this after sharding, which replaces the parameters.
    """
    spec, scaling = network.spec, network.spec.parameterization
    in_blocks = parameter_roles(network.blocks)
    members: dict[Role, list[nn.Parameter]] = {"hidden": [], "other": []}
    for weight in network.parameters():
        if weight.requires_grad:
            members[in_blocks.get(weight, "other")].append(weight)
    return [
        {
            "params": weights,
            "role": role,
            "lr": learning_rate * scaling.learning_rate_multiplier(role, spec.width, spec.depth),
            "weight_decay": weight_decay if scaling.decays(role) else 0.0,
        }
        for role, weights in members.items()
        if weights
    ]
