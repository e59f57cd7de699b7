"""Attention in which every key has a gate, and Doge's keep-window.

q is (R, H, h), k and v are (T, Hkv, h), and the gates are positive, (T, Hg) in at least fp32, with
Hg equal to Hkv or to H.

A keep-window of W shows a query the W keys with the largest gates so far; of equal gates the later
wins. A key thus starts with W lives and loses one to every key that outranks it. Its *expiry* is
the index of the key that takes its last life (or its own, if it arrives with none), and query i
sees key j exactly when j ≤ i < expiry[j]. One integer a key replaces the L × L mask.

Lives only fall, so a cache of W keys with their gates and lives is exact. A new key takes the place
of the one that it pushes out, which makes the cache the same however the tokens were chunked.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops import attention
from longreach.ops.attention import KeyValues
from longreach.ops.attention.schedule import schedule
from longreach.ops.attention.visibility import visibility
from longreach.ops.backend import pick
from longreach.ops.gated_attention import portable
from longreach.ops.gated_attention.masking import Masking
from longreach.ops.gated_attention.reference import reference_attention
from longreach.spec.dynamic_mask import GATE_CHANNELS
from longreach.state.step import Rows, Step

__all__ = ["Masking", "attend", "prepare"]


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
        source = KeyValues(k, v, masking.window, storage.get("keys"), storage.get("values"))
        out = attention.attend(q, source, step, rows, scale)
        attention.commit(source, step)
        return out

    if masking.gate == "multiplicative":
        return ordinary(q, k, v * gates.to(v.dtype)[..., None])
    if step.history is not None:
        if masking.keep_window is None:
            return ordinary(*_carrying(q, k, gates / scale), v)
        return _continue_window(q, k, v, gates.T, storage, step, rows, masking.keep_own, scale)
    if q.shape[0] == 0:
        return torch.empty_like(q)
    window, sequences, backend = masking.keep_window, step.sequences, pick(q)
    window = window if window and sequences.longest > window else None
    reach = step, rows, masking.window, masking.own_block(step)
    if backend == "reference":
        return reference_attention(q, k, v, gates, visibility(*reach), window, scale)
    if backend == "triton":
        from longreach.ops.attention.kernel_flash import flash_attention
        from longreach.ops.gated_attention.kernel_expiry import expiries

        expiry = None
        if window:
            expiry = expiries(gates.detach().T, sequences.cu_seqlens, sequences.longest, window)
        return flash_attention(q, k, v, schedule(*reach), scale, gates.T, expiry)
    if window:
        expiry = portable.expiries(gates.T, sequences, window)
        return portable.tiled_attention(q, k, v, gates.T, expiry, visibility(*reach), scale)
    # Torch's fused kernels need values as wide as the keys.
    wide = ordinary(*_carrying(q, k, gates / scale), F.pad(v, (0, GATE_CHANNELS)))
    return wide[..., :-GATE_CHANNELS]


def prepare(like: Tensor, step: Step, rows: Rows | None, masking: Masking) -> None:
    """Derive the masks that `attend` will need, so that compiled layers only read them."""
    if masking.gate == "additive" and step.history is None and pick(like) == "triton":
        if rows is None or len(rows.index):
            schedule(step, rows, masking.window, masking.own_block(step))
    elif masking.keep_window is None or step.history is None:
        attention.prepare(like, step, rows, masking.window)


def _continue_window(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    storage: Mapping[str, Tensor],
    step: Step,
    rows: Rows | None,
    keep_own: bool,
    scale: float,
) -> Tensor:
    if pick(q) != "triton":
        return portable.continue_window(q, k, v, gates, storage, step, rows, keep_own, scale)
    from longreach.ops.gated_attention.kernel_window import continue_window

    history, queries = step.history, step.sequences if rows is None else rows.sequences
    assert history is not None
    return continue_window(
        q, k, v, gates, storage["keys"], storage["values"], storage["gates"], storage["lives"],
        step.positions if rows is None else step.positions[rows.index],
        queries.cu_seqlens, step.sequences.cu_seqlens, history.slots, history.lengths, history.keep,
        queries.longest, step.sequences.longest, step.block_size, keep_own,
        history.keeps != "none", scale,
    )  # fmt: skip


def _carrying(q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Wider queries and keys whose product is q · k + bias.

    The bias takes two channels, the second for what rounding to the keys' type leaves over.
    """
    rounded = bias.to(k.dtype)
    parts = torch.stack([rounded, (bias - rounded).to(k.dtype)], dim=-1)
    k = torch.cat([k, F.pad(parts, (0, GATE_CHANNELS - 2))], dim=-1)
    return F.pad(q, (0, GATE_CHANNELS), value=1.0), k
