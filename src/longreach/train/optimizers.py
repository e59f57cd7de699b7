"""What learns and how: AdamW for everything, or Muon for the hidden matrices beside it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from longreach.errors import LongreachError
from longreach.network import Network, parameter_groups
from longreach.network.adapters import FACTORS, AdaptedLinear, adaptable
from longreach.network.matrices import matrix_rows
from longreach.train.config import Lora, Optimizer
from longreach.train.muon import muon_step

_MOMENTS = ("exp_avg", "exp_avg_sq")


def matching(names: Collection[str], patterns: Iterable[str], setting: str) -> dict[str, str]:
    """The names that match a pattern, each with the last one that it matches."""
    found: dict[str, str] = {}
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            examples = ", ".join(list(names)[:: max(len(names) // 4, 1)])
            raise LongreachError(f"{setting}: {pattern!r} matches no name, such as {examples}")
        found |= dict.fromkeys(matches, pattern)
    return found


def rate_scales(network: Network, settings: Optimizer) -> dict[Tensor, float]:
    weights, scales = dict(network.named_parameters()), settings.rate_scales
    matches = matching(weights, scales, "optimizer.rate_scales")
    return {weights[name]: scales[pattern] for name, pattern in matches.items()}


def freeze(network: Network, settings: Optimizer) -> None:
    """Freeze the weights whose rate is scaled to nothing."""
    for weight, scale in rate_scales(network, settings).items():
        weight.requires_grad &= scale > 0
    if not any(weight.requires_grad for weight in network.parameters()):
        raise LongreachError("every weight is frozen, so there is nothing to train")


def adapt(network: Network, lora: Lora, narrow: torch.dtype, autocast: bool) -> None:
    """Add adapters, freeze the rest, and hold frozen matrices in the type `narrow`.

    Without `autocast` only a map with an adapter can widen its weight, so the others stay wide.
    """
    assert lora.rank
    maps, weights = adaptable(network), dict(network.named_parameters())
    for path in matching(maps, lora.targets, "lora.targets"):
        network.set_submodule(path, AdaptedLinear(maps[path], lora.rank, lora.scale))
    whole = matching(weights, lora.also_train, "lora.also_train")
    for name, weight in network.named_parameters():
        weight.requires_grad = name in whole or name.endswith(FACTORS)
    for module in network.modules():
        narrows = autocast or isinstance(module, AdaptedLinear)
        if narrows and isinstance(module, nn.Linear | nn.Embedding):
            kept = module.weight
            module.weight = kept if kept.requires_grad else nn.Parameter(kept.to(narrow), False)


class Optimizers:
    """Steps all weights that learn. `state` exists at once, so a checkpoint can load into it."""

    def __init__(self, network: Network, settings: Optimizer) -> None:
        spec, scales = network.spec, rate_scales(network, settings)
        self._rows = matrix_rows(network.blocks) if settings.kind == "muon" else {}
        self._momentum = settings.momentum
        # An orthogonal update of AdamW's size grows with √width, where AdamW's grows with width.
        for_muon = 1 / sqrt(spec.parameterization.width_multiplier(spec.width))
        self._matrices: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        members: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in parameter_groups(network, settings.learning_rate or 0, settings.weight_decay):
            for weight in group["params"]:
                rate, decay = group["lr"] * scales.get(weight, 1), group["weight_decay"]
                if weight in self._rows:
                    alike = weight.shape, tuple(self._rows[weight]), rate * for_muon, decay
                    self._matrices[alike].append(weight)
                    self.state[weight] = {"momentum": torch.zeros_like(weight)}
                else:
                    members[rate, decay].append(weight)
                    self.state[weight] = {name: torch.zeros_like(weight) for name in _MOMENTS}
                    self.state[weight]["step"] = torch.zeros((), device=weight.device)
        groups: list[dict[str, Any]] = [
            {"params": weights, "peak": rate, "weight_decay": decay}
            for (rate, decay), weights in members.items()
        ]
        groups = groups or [{"params": [], "peak": 0}]
        self._adam = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
        self._adam.state.update({w: s for w, s in self.state.items() if w not in self._rows})

    def zero_grad(self, set_to_none: bool) -> None:
        """`nn.Module.zero_grad` would launch a kernel for each weight."""
        self._adam.zero_grad(set_to_none)
        if set_to_none:
            for weight in self._rows:
                weight.grad = None
        elif grads := [weight.grad for weight in self._rows if weight.grad is not None]:
            torch._foreach_zero_(grads)

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * rate_factor
        self._adam.step()
        for (_, rows, peak, decay), weights in self._matrices.items():
            momenta = [self.state[weight]["momentum"] for weight in weights]
            muon_step(weights, momenta, rows, peak * rate_factor, decay, self._momentum)
