"""Which parameters are hidden matrices."""

from typing import get_args

from torch import Tensor, nn

from longreach.errors import LongreachError, unknown
from longreach.spec.parameterization import Role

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
