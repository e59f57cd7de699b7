"""Forgets activations that one cheap kernel can make again.

The outputs of norms, gates and low-rank products are up to a third of what a backward pass holds,
and each follows from tensors that are held anyway. Inside `recomputing()`, autograd keeps the
recipe instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

_RECIPE = "_longreach_recipe"


class _Recipe:
    """Runs once, however many operations saved the tensor, and is freed with the last of them."""

    def __init__(self, make: Callable[[], Tensor], version: int) -> None:
        self._make, self.version = make, version
        self._made: Tensor | None = None

    def view(self, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
        if self._made is None:
            with torch.no_grad():
                self._made = self._make()
        return self._made.as_strided(shape, strides, offset)


def recomputable(output: Tensor, recipe: Callable[[], Tensor]) -> Tensor:
    """Note that `recipe` makes the new tensor `output` again, bit for bit.

    It may read only what the operation saves for its own gradient, which no one may overwrite.
    """
    if not torch.compiler.is_compiling() and output.requires_grad:
        setattr(output, _RECIPE, _Recipe(recipe, output._version))
    return output


def recomputing() -> AbstractContextManager[None]:
    """Wraps a forward pass."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    recipe = getattr(tensor if tensor._base is None else tensor._base, _RECIPE, None)
    if recipe is None or recipe.version != tensor._version:
        return partial(_unchanged, tensor.detach(), tensor._version)
    return partial(recipe.view, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd's own check, which it leaves out for tensors that go through hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)} is at version {tensor._version}, "
            f"and was saved at version {version}"
        )
    return tensor.detach()
