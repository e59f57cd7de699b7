"""Applies a parameterisation (`spec.mup`) to weights: their roles, initial values and rates.

The network initialises the embedding, the head and hidden `nn.Linear` maps. Layers initialise their
other weights themselves.
"""

from math import sqrt
from typing import TYPE_CHECKING, Any, get_args

from torch import Tensor, nn

from longreach.errors import LongreachError, unknown
from longreach.ops.quantized import refuse_training
from longreach.spec.model import ModelSpec
from longreach.spec.mup import Role

if TYPE_CHECKING:
    from longreach.network.network import Network

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def parameter_roles(root: nn.Module) -> dict[Tensor, Role]:
    """The role of every parameter under `root`, as `Layer.roles` describes.

    An outer module's declaration wins over an inner one's.
    """
    roles: dict[Tensor, Role] = {}
    for module in root.modules():
        for path, role in getattr(type(module), "roles", {}).items():
            if role not in get_args(Role):
                raise unknown("role", role, get_args(Role))
            try:
                roles.setdefault(module.get_parameter(path), role)
            except AttributeError:
                name = type(module).__name__
                raise LongreachError(f"{name}.roles names {path!r}, not a parameter") from None
        for weight in module.parameters(recurse=False):
            roles.setdefault(weight, "hidden" if _is_matrix(module, weight) else "other")
    return roles


def _is_matrix(owner: nn.Module, weight: nn.Parameter) -> bool:
    if isinstance(owner, nn.Linear):
        return weight.ndim == 2
    if isinstance(owner, _CONVOLUTIONS):
        return weight.ndim > 2 and owner.groups == 1
    return weight.ndim > 2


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
        # As in the SambaY paper's code, though its table does not list this factor.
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


def parameter_groups(
    network: "Network", learning_rate: float, weight_decay: float
) -> list[dict[str, Any]]:
    """Groups for `torch.optim.AdamW`, one for each `role`, as the spec's parameterisation has them.

    `learning_rate` is the base rate, the one that µP keeps from size to size. A schedule must scale
    each group's own `lr`. Call this after sharding, which replaces the parameters.
    """
    if network.quantization:
        refuse_training()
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
