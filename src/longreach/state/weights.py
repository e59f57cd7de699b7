"""Which weights a state was computed with. Under any others it would give wrong results."""

import hashlib
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


class Weights:
    """Named tensors as they were when this was made. Their bytes are read only on demand."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        _count_fused_steps()
        self._tensors = dict(tensors)
        self._stamp = _stamp(tensors)
        self._digest: str | None = None

    def are(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether these are the very tensors, not written to since."""
        return _stamp(tensors) == self._stamp

    def equal(self, current: "Weights") -> bool:
        return self._stamp == current._stamp or self.digest() == current.digest()

    def digest(self) -> str | None:
        """A hash of every name and value; None if the tensors changed before it was taken."""
        if self._digest is None and self.are(self._tensors):
            self._digest = digest(self._tensors)
        return self._digest


def digest(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].detach().flatten().cpu().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _stamp(tensors: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors.values()]


@cache
def _count_fused_steps() -> None:
    """Make fused optimisers raise the version of the weights that they write, as the others do."""

    def count(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            if group.get("fused"):
                written = [weight for weight in group["params"] if weight.grad is not None]
                torch.autograd.graph.increment_version(written)

    register_optimizer_step_post_hook(count)
