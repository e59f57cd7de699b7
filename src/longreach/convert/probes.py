"""Measurements that shape a student: how the teacher attends, and which layers it cannot spare."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longreach.evals.divergence import divergences
from longreach.layers import Context
from longreach.layers.attention import AttentionLayer
from longreach.network import Network
from longreach.state.step import Sequences, Step

_MAP_TOKENS = 1024
_RIDGE = 1e-2
_ROUNDS = 4


def attention_distances(
    teacher: Network, layers: Collection[int], rows: Tensor
) -> dict[int, Tensor]:
    """How far back each head looks, as a geometric mean. The first token, a sink, is left out."""
    logs: dict[int, list[Tensor]] = {index: [] for index in layers}

    def take(index: int, weights: Tensor, values: Tensor) -> None:
        places = torch.arange(weights.shape[1], device=weights.device)
        distance = (places[:, None] - places).clamp(min=0)
        weights = weights[:, :, 1:]
        total = (weights * distance[:, 1:].log1p()).sum((1, 2))
        logs[index].append(total / weights.sum((1, 2)).clamp(min=1e-9))

    _watch(teacher, layers, rows, take)
    return {index: torch.stack(found).mean(0).exp().cpu() for index, found in logs.items()}


def far_attention_fits(
    teacher: Network, layers: Collection[int], rows: Tensor, far: int
) -> dict[int, Tensor]:
    """For each key-value head, the ridge regression from a token's values to the log of the
    attention that it gets from `far` tokens on. Each is (heads, all value channels)."""
    grams: dict[int, Any] = dict.fromkeys(layers, 0)
    products: dict[int, Any] = dict.fromkeys(layers, 0)

    def take(index: int, weights: Tensor, values: Tensor) -> None:
        tokens, heads, _ = values.shape
        reach = min(far, tokens // 2)
        queries = torch.arange(tokens - reach, 0, -1, device=values.device)
        received = weights.tril(-reach).sum(1)[:, : tokens - reach] / queries
        target = received.unflatten(0, (heads, -1)).mean(1)[:, 1:].clamp(min=1e-9).log().double()
        inputs = values.flatten(1)[1 : tokens - reach].double()
        grams[index] += inputs.T @ inputs
        products[index] += inputs.T @ (target - target.mean(1, keepdim=True)).T

    _watch(teacher, layers, rows, take)
    fits = {}
    for index, gram in grams.items():
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        fits[index] = torch.linalg.solve(gram, products[index]).T.float().cpu()
    return fits


@torch.no_grad()
def _watch(
    teacher: Network,
    layers: Collection[int],
    rows: Tensor,
    take: Callable[[int, Tensor, Tensor], None],
) -> None:
    """Give `take` each layer's attention weights (H, T, T) and values (T, G, h), row by row."""

    def look(index: int, layer: AttentionLayer, inputs: tuple[Tensor, Context]) -> None:
        q, _, k, v = layer.project(*inputs)
        k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        scores = layer.scale * torch.einsum("ihd,jhd->hij", q.float(), k.float())
        take(index, (scores + torch.full_like(scores[0], -torch.inf).triu(1)).softmax(2), v)

    with ExitStack() as hooks:
        for index in layers:
            mixer = teacher.get_submodule(f"blocks.{index}.mixer")
            hooks.enter_context(mixer.register_forward_pre_hook(partial(look, index)))
        for row in rows[:, :_MAP_TOKENS].split(1):
            _hidden(teacher, row)


@torch.no_grad()
def retrieval_losses(
    teacher: Network, windows: Mapping[int, nn.Module], rows: Tensor, repeated: Tensor
) -> dict[int, float]:
    """The divergence at the `repeated` tokens when each layer alone gives way to its window."""
    asked = repeated.roll(-1, 1).flatten().to(teacher.device)
    taught, losses = _hidden(teacher, rows)[asked], {}
    for index, window in windows.items():
        with _swapped(teacher, index, window):
            hidden = _hidden(teacher, rows)[asked]
        losses[index] = float(divergences(teacher, hidden, teacher, taught)[0].sum())
    return losses


@torch.no_grad()
def best_to_restore(
    student: Network, teacher: Network, attention: Mapping[int, nn.Module], count: int, rows: Tensor
) -> list[int]:
    """The `count` layers whose `attention` lowers the student's divergence most.

    Layers stand in for each other, so they are chosen greedily, a few at a time.
    """
    taught, kept = _hidden(teacher, rows), list[int]()

    def restored(index: int) -> float:
        with _swapped(student, index, attention[index]):
            return float(divergences(student, _hidden(student, rows), teacher, taught)[0].mean())

    with ExitStack() as swaps:
        while len(kept) < count:
            ranked = sorted((index for index in attention if index not in kept), key=restored)
            for index in ranked[: min(-(-count // _ROUNDS), count - len(kept))]:
                swaps.enter_context(_swapped(student, index, attention[index]))
                kept.append(index)
    return sorted(kept)


@contextmanager
def _swapped(network: Network, index: int, mixer: nn.Module) -> Iterator[None]:
    path = f"blocks.{index}.mixer"
    own = network.get_submodule(path)
    network.set_submodule(path, mixer.to(network.device, network.dtype))
    try:
        yield
    finally:
        network.set_submodule(path, own)


def _hidden(network: Network, rows: Tensor) -> Tensor:
    sequences = Sequences.equal(len(rows), rows.shape[1], network.device)
    return network(rows.flatten().to(network.device), Step.whole(sequences, rows.numel())).hidden
