"""Descriptors, through which Hopper's copy engine moves tiles and clips them at a tensor's edges.

Triton's own constructors take as long as a launch, most of it to check what `describable` has.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longreach.ops.gpu.cards import card


class Descriptor(TensorDescriptor):
    """`Descriptor(tensor, shape, strides, tile)`, of a tensor that is `describable`."""

    def __post_init__(self) -> None:
        pass


def describable(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the card is a Hopper, and these tensors' rows start on multiples of 16 bytes."""
    return card(first.device).capability[0] == 9 and all(
        t is None or (t.stride(0) and not (t.stride(0) * t.itemsize | t.data_ptr()) % 16)
        for t in (first, *others)
    )


def describe(tensor: Tensor, tile: Sequence[int]) -> Descriptor:
    return Descriptor(tensor, tensor.shape, tensor.stride(), tile)


def describe_spans(tokens: Tensor, width: int, tile: Sequence[int]) -> Descriptor:
    """For tiles of (T, `width`) that end with their sequence. `to_ragged_indices` finds them.

    This is the layout of Triton's `ragged_tma`: the rows' axis ends where the sequence does, and
    two further axes move that end into place, with addresses that wrap around.
    """
    stride, shape = tokens.stride(0), (0x7FFF0000, 0x7FFF0000, 2**30, width)
    return Descriptor(tokens, shape, (2**34 - stride, stride, stride, 1), (1, 1, *tile))
