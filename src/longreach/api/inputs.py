"""Checks the arguments of a forward pass, and packs a batch into one row of tokens."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.objectives import IGNORED
from longreach.spec.model import ModelSpec
from longreach.state import Sequences


def pack(
    ids: object, mask: object, cu_seqlens: Tensor | None, spec: ModelSpec, device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor, Sequences]:
    """The checked ids and mask; the tokens without their padding, and the sequences among them."""
    rows, present = _as_integers(ids, "ids").to(device, torch.int64), None
    if rows.ndim != 2 or rows.numel() == 0:
        raise LongreachError(
            f"ids must have the shape (batch, length), not empty; got {tuple(rows.shape)}"
        )
    if mask is None:
        tokens = rows.flatten()
        sequences = Sequences.of_batch(len(rows), rows.shape[1], cu_seqlens, device)
    else:
        present = torch.as_tensor(mask, device=device).bool()
        if present.shape != rows.shape or not present.any():
            raise LongreachError("mask needs the shape of ids, and at least one token")
        if cu_seqlens is not None:
            raise LongreachError("give a mask or cu_seqlens, not both")
        tokens, sequences = rows[present], Sequences.of_lengths(present.sum(1).tolist(), device)
    _check_vocabulary(tokens, spec.vocab_size)
    return rows, present, tokens, sequences


def unpack(rows: Tensor, shape: torch.Size, mask: Tensor | None) -> Tensor:
    """A row for each packed token, back in the batch's `shape`, with zeros at its padding."""
    if mask is None:
        return rows.unflatten(0, shape)
    return rows.new_zeros(*shape, rows.shape[-1]).index_put((mask,), rows)


def _check_vocabulary(tokens: Tensor, size: int) -> None:
    """The check reads the tokens on the host, which tracing and graph capture do not allow."""
    if torch.compiler.is_compiling() or tokens.is_meta:
        return
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    for extreme in torch.stack(tokens.aminmax()).tolist():
        if not 0 <= extreme < size:
            raise LongreachError(f"token id {extreme} is outside the vocabulary of {size}")


def packed_labels(labels: object, ids: Tensor, mask: Tensor | None, spec: ModelSpec) -> Tensor:
    """The labels of the tokens that `pack` keeps."""
    tensor = _as_integers(labels, "labels").to(ids.device, torch.int64)
    if tensor.shape != ids.shape:
        raise LongreachError(
            f"labels need the shape of ids, {tuple(ids.shape)}, and no shift; "
            f"got {tuple(tensor.shape)}"
        )
    tensor, size = tensor.flatten() if mask is None else tensor[mask], spec.output_vocab_size
    if len(outside := tensor[(tensor != IGNORED) & ((tensor < 0) | (tensor >= size))]):
        raise LongreachError(
            f"cannot score the label {int(outside[0])}: the model predicts ids 0 to {size - 1}, "
            f"and {IGNORED} is not scored"
        )
    return tensor


def kept_counts(keep: int | Sequence[int] | None, lengths: list[int]) -> list[int]:
    """How many tokens each sequence commits."""
    if keep is None:
        return lengths
    kept = _as_integers(keep, "keep")
    return (kept.flatten() if kept.ndim else kept.expand(len(lengths))).tolist()


def wanted_counts(last: int, lengths: Sequence[int]) -> list[int]:
    """How many tokens at the end of each sequence get logits."""
    if not isinstance(last, Integral) or not 0 <= last <= min(lengths):
        raise LongreachError(
            f"last is {last!r}, but must be a whole number up to the shortest sequence's "
            f"{min(lengths)} tokens"
        )
    return [last] * len(lengths)


def _as_integers(values: object, name: str) -> Tensor:
    try:
        tensor = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise LongreachError(f"{name} must be integers, got {values!r:.60}") from None
    if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise LongreachError(f"{name} must be integers, got {tensor.dtype}")
    return tensor
