"""Attention in which every key has a gate, and Doge's keep-window.

q is (R, H, h), k and v are (T, Hkv, h), and the gates are positive, (T, Hg) in at least fp32, with
Hg equal to Hkv or to H.

A keep-window of W shows a query the W keys with the largest gates so far; of equal gates the later
wins. A key thus starts with W lives and loses one to every key that outranks it. Its *expiry* is
the index of the key that takes its last life (or its own, if it arrives with none), and query i
sees key j exactly when j ≤ i < expiry[j]. One integer a key replaces the L × L mask.

Lives only fall, so a cache of W keys with their gates and lives is exact. A new key takes the place
of the one that it pushes out, which makes the cache the same however the tokens were chunked.

Sinks take further places in a keep-window, and never lose them: a sink's gate is ranked and cached
with a minus sign, which outranks any size.

If r of the places go to the most recent keys, each key enters the contest for the other W − r that
many tokens late, and so expires r later. Until then it waits in a queue (`recent`).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.errors import LongreachError
from longreach.ops import attention
from longreach.ops.attention import KeyValues
from longreach.ops.attention.reference import dropped_keys, reference_attention
from longreach.ops.attention.visibility import schedule, visibility
from longreach.ops.backend import pick
from longreach.ops.gated_attention import portable
from longreach.ops.gated_attention.recent import through_queue
from longreach.spec.attention import GATE_CHANNELS, Gating
from longreach.state.step import Rows, Step


@dataclass(frozen=True)
class Masking:
    """The fields of `spec.DynamicMaskAttention` that decide how a gate acts."""

    gate: Gating
    window: int | None = None
    keep_window: int | None = None
    keep_own: bool = False
    sinks: int = 0
    keep_recent: int = 0

    def own_block(self, step: Step) -> bool:
        """Whether a query sees its block outright, or the block competes for the keep-window."""
        outright = self.keep_window is None or self.keep_own
        if step.two_streams and not outright:
            raise LongreachError("a keep-window needs keep_own: true to train under diffusion")
        return outright


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    masking: Masking,
    storage: Mapping[str, Tensor],
    step: Step,
    rows: Rows | None,
    scale: float,
) -> Tensor:
    """The heads' outputs (R, H, h). With a history, the kept keys are also written to `storage`."""
    if gates.shape[1] != k.shape[1]:
        k, v = (t.repeat_interleave(gates.shape[1] // t.shape[1], dim=1) for t in (k, v))

    def ordinary(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        held = storage.get("keys"), storage.get("values")
        source = KeyValues(k, v, masking.window, *held, masking.sinks)
        out = attention.attend(q, source, step, rows, scale)
        attention.commit(source, step)
        return out

    if masking.gate == "multiplicative":
        return ordinary(q, k, v * gates.to(v.dtype)[..., None])
    if step.history is not None and masking.keep_window is None:
        return ordinary(*_carrying(q, k, gates / scale), v)
    bias = ranked = gates.T
    if masking.sinks:
        ranked = bias * torch.where(step.positions < masking.sinks, -1, 1)
    sequences, history, backend = step.sequences, step.history, pick(q)
    recent = masking.keep_recent
    if history is not None:
        queries = sequences if rows is None else rows.sequences
        positions = step.positions if rows is None else step.positions[rows.index]
        if recent:
            k, v, ranked, sequences, history = through_queue(k, v, ranked, storage, step)
        held = [storage[name] for name in ("keys", "values", "gates", "lives")]
        sight = step.block_size, masking.keep_own, recent
        if backend != "triton":
            return portable.continue_window(
                q, k, v, ranked, held, positions, queries, sequences, history, *sight, scale
            )
        from longreach.ops.gated_attention.kernel import continue_window

        return continue_window(
            q, k, v, ranked, held[0], held[1], held[2], held[3],
            positions, queries.cu_seqlens, sequences.cu_seqlens,
            history.slots, history.lengths, history.keep, queries.longest, sequences.longest,
            *sight, history.keeps != "none", scale,
        )  # fmt: skip
    if q.shape[0] == 0:
        return torch.empty_like(q)
    places = masking.keep_window and masking.sinks + masking.keep_window - recent
    places = places if places and sequences.longest > places + recent else None
    reach = step, rows, masking.window, masking.sinks, masking.own_block(step)
    if backend == "reference":
        seen, bias = visibility(*reach), bias[:, None]
        if places:
            bias = bias.where(~dropped_keys(ranked, seen, places, recent), -torch.inf)
        return reference_attention(q, k, v, seen, scale, bias)
    if backend == "triton":
        from longreach.ops.attention.kernel_flash import flash_attention
        from longreach.ops.gated_attention.kernel import expiries

        expiry = None
        if places:
            expiry = expiries(ranked.detach(), sequences.cu_seqlens, sequences.longest, places)
            expiry = expiry + recent if recent else expiry
        return flash_attention(q, k, v, schedule(*reach), scale, bias, expiry)
    if places:
        expiry = portable.expiries(ranked, sequences, places) + recent
        return portable.tiled_attention(q, k, v, bias, expiry, visibility(*reach), scale)
    # Torch's fused kernels need values as wide as the keys.
    wide = ordinary(*_carrying(q, k, gates / scale), F.pad(v, (0, GATE_CHANNELS)))
    return wide[..., :-GATE_CHANNELS]


def prepare(like: Tensor, step: Step, rows: Rows | None, masking: Masking) -> None:
    """Derive the masks that `attend` will need, so that compiled layers only read them."""
    if masking.gate == "additive" and step.history is None and pick(like) == "triton":
        if rows is None or len(rows.index):
            schedule(step, rows, masking.window, masking.sinks, masking.own_block(step))
    elif masking.keep_window is None or step.history is None:
        attention.prepare(like, step, rows, masking.window, masking.sinks)


def _carrying(q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Wider queries and keys whose product is q · k + bias.

    The bias takes two channels, the second for what rounding to the keys' type leaves over.
    """
    rounded = bias.to(k.dtype)
    parts = torch.stack([rounded, (bias - rounded).to(k.dtype)], dim=-1)
    k = torch.cat([k, F.pad(parts, (0, GATE_CHANNELS - 2))], dim=-1)
    return F.pad(q, (0, GATE_CHANNELS), value=1.0), k
