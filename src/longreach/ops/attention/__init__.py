"""Attention over packed tokens, and over the keys and values cached for them.

q is (R, H, h), for all of a step's tokens or for its wanted rows. k is (T, Hk, h) and v is
(T, Hv, hv); consecutive query heads share a key head, and likewise a value head.

A query sees its own block, and earlier tokens of its sequence: all of them, or with a window W the
W − 1 before its block. With blocks of one token that is the usual t − W + 1 … t. A sequence's
first tokens may be *sinks*, which stay in sight when the window has passed them.
"""

from torch import Tensor

from longreach.ops.attention.cached import KeyValues, cached_attention, commit
from longreach.ops.attention.reference import reference_attention
from longreach.ops.attention.sdpa import causal_attention, tiled_attention
from longreach.ops.attention.visibility import schedule, visibility
from longreach.ops.backend import pick
from longreach.state.step import Rows, Step

__all__ = ["KeyValues", "attend", "commit", "prepare"]


def attend(q: Tensor, source: KeyValues, step: Step, rows: Rows | None, scale: float) -> Tensor:
    """softmax(scale · q kᵀ) v over the keys that each query sees, as (R, H, hv)."""
    k, v, reach = source.keys, source.values, (step, rows, source.window, source.sinks)
    if q.shape[0] == 0:
        return q.new_empty(*q.shape[:2], v.shape[-1])
    if step.history is not None:
        return cached_attention(q, source, step, rows, scale)
    if pick(q) == "reference":
        return reference_attention(q, k, v, visibility(*reach), scale)
    if _plainly_causal(*reach):
        return causal_attention(q, k, v, step.sequences, scale)
    if pick(q) == "triton":
        from longreach.ops.attention.kernel_flash import flash_attention

        return flash_attention(q, k, v, schedule(*reach), scale)
    return tiled_attention(q, k, v, visibility(*reach), scale)


def prepare(like: Tensor, step: Step, rows: Rows | None, window: int | None, sinks: int) -> None:
    """Derive the masks that `attend` will need, so that compiled layers only read them."""
    asked = rows is None or len(rows.index) > 0
    if asked and step.history is None and not _plainly_causal(step, rows, window, sinks):
        (schedule if pick(like) == "triton" else visibility)(step, rows, window, sinks)


def _plainly_causal(step: Step, rows: Rows | None, window: int | None, sinks: int) -> bool:
    sequences = step.sequences
    return (
        rows is None
        and step.block_size == 1
        and not step.two_streams
        and (window is None or window + sinks >= sequences.longest)
        and (sequences.uniform or sequences.cu_seqlens.is_cpu)
    )
