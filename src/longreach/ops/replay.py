"""Forgets activations that one cheap kernel can make again.

The outputs of norms, gates and convolutions are a third of what a backward pass holds, and each
follows from tensors that are held anyway. Inside `replaying()`, autograd keeps the recipe instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial

import torch
from torch import Tensor

_RECIPE = "_longreach_recipe"


def replayable(output: Tensor, recipe: Callable[[], Tensor]) -> Tensor:
    """Note that `recipe` makes the new tensor `output` again, bit for bit."""
    if not torch.compiler.is_compiling() and output.requires_grad:
        setattr(output, _RECIPE, cache(torch.no_grad()(recipe)))
    return output


def replaying() -> AbstractContextManager[None]:
    """Wraps a forward pass, which must not write to a saved tensor or to a recipe's inputs."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    recipe = getattr(tensor if tensor._base is None else tensor._base, _RECIPE, None)
    if recipe is None:
        return tensor.detach().detach
    return partial(_view, recipe, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _view(
    recipe: Callable[[], Tensor], shape: torch.Size, strides: tuple[int, ...], offset: int
) -> Tensor:
    return recipe().as_strided(shape, strides, offset)
