"""The keep-window in plain torch, a tile of queries or keys at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.ops.attention.sdpa import QUERY_TILE, by_tiles
from longreach.ops.attention.visibility import Visibility
from longreach.ops.backend import upcast
from longreach.state.step import History, Sequences

_TILE = 128
_MOST_SAVED_KEYS = 512


class _Keys(NamedTuple):
    """Keys and values (Hg, n, h), gates (Hg, n), and which query sees which, (Hg, R, n)."""

    keys: Tensor
    values: Tensor
    gates: Tensor
    visible: Tensor


def _attend(q: Tensor, parts: Sequence[_Keys], scale: float) -> Tensor:
    """One softmax over the keys of all `parts`, for q (R, H, h)."""
    with torch.autocast(q.device.type, enabled=False):
        grouped = (scale * upcast(q)).unflatten(1, (len(parts[0].keys), -1)).permute(1, 2, 0, 3)
        scores = [
            torch.einsum("gmid,gjd->gmij", grouped, upcast(part.keys))
            + part.gates[:, None].where(part.visible, -torch.inf)[:, None]
            for part in parts
        ]
        weights = torch.cat(scores, -1).softmax(-1).split([s.shape[-1] for s in scores], -1)
        outputs = [
            torch.einsum("gmij,gjd->igmd", weight, upcast(part.values))
            for weight, part in zip(weights, parts, strict=True)
        ]
        return sum(outputs[1:], outputs[0]).flatten(1, 2).to(q.dtype)


def _strengths(gates: Tensor) -> Tensor:
    """Gates as integers in the same order, in which even NaN has its place. Sinks are on top."""
    bits = gates.detach().float().view(torch.int32)
    return bits.where(bits >= 0, 0x7FFFFFFF)


def _contest(
    strengths: Tensor, lives: Tensor, index: Tensor, rivals: Tensor, keep: int = 0
) -> tuple[Tensor, Tensor]:
    """Keys (Hg, m) at `index` meet `rivals` (Hg, n) in turn, and lose a life to each better one.

    Returns each key's expiry among the rivals, and its lives after the first `keep` of them.
    """
    turn = torch.arange(rivals.shape[1], device=rivals.device)
    size = max(_TILE, _TILE**2 // len(turn))
    expiries, remaining = [], []
    tiles = zip(strengths.split(size, 1), lives.split(size, 1), index.split(size), strict=True)
    for strength, life, at in tiles:
        beaten = rivals[:, None] > strength[..., None] - (turn > at[:, None]).int()
        losses = beaten.cumsum(-1, dtype=torch.int32)
        expiries.append(
            torch.searchsorted(losses, life[..., None].contiguous())[..., 0].maximum(at)
        )
        remaining.append(life - losses[..., keep - 1] if keep else life)
    return torch.cat(expiries, 1), torch.cat(remaining, 1)


def expiries(gates: Tensor, sequences: Sequences, keep_window: int) -> Tensor:
    """For gates (Hg, T), the packed index of the key that pushes each out of the window."""
    strengths = _strengths(gates)
    expiry = torch.full_like(strengths, gates.shape[1])
    for start, end in sequences.spans():
        if end - start > keep_window:
            own, index = strengths[:, start:end], torch.arange(end - start, device=gates.device)
            lives = torch.full_like(own, keep_window)
            expiry[:, start:end] = start + _contest(own, lives, index, own)[0]
    return expiry


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, expiry: Tensor, seen: Visibility, scale: float
) -> Tensor:
    """k and v are (T, Hg, h); gates and expiry are (Hg, T)."""
    keys = torch.arange(len(k), device=q.device).split(QUERY_TILE)
    tiles = [t.split(QUERY_TILE, 1) for t in (k.transpose(0, 1), v.transpose(0, 1), gates)]

    def attend_tile(q: Tensor, query: Tensor, touched: list[int]) -> Tensor:
        key = torch.cat([keys[i] for i in touched])
        alive = (seen.last[query] <= expiry[:, None, key]) | (seen.start[query] <= key)
        k, v, gates = (torch.cat([t[i] for i in touched], 1) for t in tiles)
        return _attend(q, [_Keys(k, v, gates, seen.sees(query, key) & alive)], scale)

    return by_tiles(attend_tile, q, seen, len(k), _MOST_SAVED_KEYS)


def continue_window(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, held: Sequence[Tensor],
    positions: Tensor, query_sequences: Sequences, sequences: Sequences, history: History,
    size: int, keep_own: bool, recent: int, scale: float,
) -> Tensor:  # fmt: skip
    """Attend over each sequence's window and its new keys, then admit the kept ones."""
    facts = torch.stack([history.slots, history.lengths, history.keep], dim=1).tolist()
    out = torch.empty_like(q)
    for (start, end), (first, last), (slot, length, keep) in zip(
        sequences.spans(), query_sequences.spans(), facts, strict=True
    ):
        if start == end:
            continue
        window = _Window([tensor[slot] for tensor in held], length)
        new = k[start:end].transpose(0, 1), v[start:end].transpose(0, 1), gates[:, start:end]
        expiry, lives = window.contest(new[2], keep)
        for tile in range(first, last, _TILE):
            queries = slice(tile, min(tile + _TILE, last))
            offset = positions[queries, None] - length
            rivals = offset - offset % size if keep_own else offset + 1
            reach = rivals + size * keep_own
            seen = window.seen(new, expiry, (rivals - recent).clamp(min=0), reach)
            out[queries] = _attend(q[queries], seen, scale)
        if keep:
            window.admit(new, expiry, lives, keep)
    return out


class _Window:
    """One sequence's cached keys. Its W places and then the new keys are numbered together."""

    def __init__(self, held: Sequence[Tensor], length: int) -> None:
        *self.held, self.lives = held
        self.size = self.lives.shape[1]
        self.filled = min(length, self.size)

    def contest(self, gates: Tensor, keep: int) -> tuple[Tensor, Tensor]:
        """The expiry of every place and new key, and its lives once `keep` have joined."""
        old, new = _strengths(self.held[2]), _strengths(gates)
        index = torch.arange(-self.size, new.shape[1], device=new.device)
        ahead = torch.cat([(old[:, None] > t[..., None]).sum(-1) for t in new.split(_TILE, 1)], 1)
        # Empty places have a gate of zero and give way one after another.
        empty = torch.arange(1, self.size - self.filled + 1, device=new.device).expand(len(new), -1)
        lives = torch.cat([self.lives[:, : self.filled], empty, self.size - ahead], 1)
        return _contest(torch.cat([old, new], 1), lives, index, new, keep)

    def seen(
        self, new: Sequence[Tensor], expiry: Tensor, rivals: Tensor, reach: Tensor
    ) -> list[_Keys]:
        """For queries that meet `rivals` (R, 1) new keys, and see the next ones up to `reach`."""
        count = min(int(reach[-1]), new[0].shape[1])
        key = torch.arange(count, device=expiry.device)
        old_alive = rivals <= expiry[:, None, : self.filled]
        new_alive = (rivals <= expiry[:, None, self.size : self.size + count]) & (key < reach)
        parts = (self.held, self.filled, old_alive), (new, count, new_alive)
        return [_Keys(k[:, :n], v[:, :n], g[:, :n].abs(), alive) for (k, v, g), n, alive in parts]

    def admit(self, new: Sequence[Tensor], expiry: Tensor, lives: Tensor, keep: int) -> None:
        """Each surviving new key takes the place that it would have reached token by token."""
        number = torch.arange(expiry.shape[1], device=expiry.device).expand_as(expiry)
        evictor = expiry.where(expiry > number - self.size, keep).clamp(max=keep)
        evicted = expiry.new_zeros(len(expiry), keep + 1).scatter(1, evictor, number)
        head, key = (lives[:, self.size : self.size + keep] > 0).nonzero().unbind(1)
        place = evicted[head, key]
        while (place >= self.size).any():
            place = place.where(place < self.size, evicted[head, (place - self.size).clamp(min=0)])
        self.lives[:, : self.filled] = lives[:, : self.filled]
        self.lives[head, place] = lives[head, self.size + key].int()
        for held, tensor in zip(self.held, new, strict=True):
            held[head, place] = tensor[head, key].to(held.dtype)
