"""FSDP2, and tensors that may be one rank's share of a whole."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from longreach.train.world import World


def shard(root: nn.Module, blocks: Iterable[nn.Module], world: World) -> None:
    """Split weights, gradients and optimiser state over the ranks, gathering a block at a time.

    Weights are gathered in fp32 and autocast does the rest, so that decay rates and the residual
    stream keep their precision and a sharded run computes what a single process does.
    """
    # The warning is about changing a block's outputs in place, which the network never does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh(world.device.type, (world.size,))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(root, mesh=mesh)


def release(root: nn.Module) -> None:
    """FSDP keeps the root's weights gathered for a backward pass; this says that none will come."""
    if isinstance(root, FSDPModule):
        root.reshard()


def whole(tensor: Tensor) -> Tensor:
    """All ranks must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy this rank's share of `value`, which every rank has whole."""
    if isinstance(target, DTensor):
        value = distribute_tensor(
            value.detach(), target.device_mesh, target.placements, src_data_rank=None
        )
    local(target).copy_(local(value))
