"""What a layer sees of the step, of its own storage, and of earlier blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.ops import attention
from longreach.ops.attention import KeyValues
from longreach.ops.recurrence import Recurrence, each, run_cached, run_two_streams
from longreach.spec.layer import Page, Slot, Storage
from longreach.state.step import Rows, Step


@dataclass(frozen=True)
class Context:
    """One block's view of a step of T packed tokens.

    `storage` holds the mixer's cached tensors if the step has a history, and `declared` is what
    its spec says of them. `rows` is set where only the wanted tokens matter any more
    (`network.network`). `shared` holds exports by name. `reports` takes scalars for the
    training metrics; those whose name ends in `_loss` are also added to the loss.
    """

    step: Step
    storage: Mapping[str, Tensor] = field(default_factory=dict)
    rows: Rows | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, Tensor] = field(default_factory=dict)
    declared: Mapping[str, Storage] | None = None

    @property
    def positions(self) -> Tensor:
        """Each token's position in its sequence, (T,)."""
        return self.step.positions

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of `x` that still matter; `x` itself if it has no others."""
        if self.rows is None or x.shape[0] == self.rows.index.shape[0]:
            return x
        return x.index_select(0, self.rows.index)

    def recur(self, recurrence: Recurrence, slot: str | tuple[str, ...], *inputs: Tensor) -> Tensor:
        """Run a recurrence over per-token `inputs`, with its state in this layer's `slot`.

        With a tuple of slots, the state is a tuple of tensors. This is all that a recurrent mixer
        needs for packing, caching, `keep` and diffusion.
        """
        # Training has no storage, but should not run for hours with a mixer that cannot generate.
        for name in [slot] if isinstance(slot, str) else slot:
            if self.declared is not None and name not in self.declared:
                names = ", ".join(map(repr, self.declared)) or "nothing"
                raise LongreachError(
                    f"a mixer uses the storage {name!r}, but its spec's storage() declares {names}"
                )
        step = self.step
        if step.history is not None:
            held = each(lambda name: self.storage[name], slot)
            return run_cached(recurrence, inputs, held, step)
        if step.two_streams:
            return run_two_streams(recurrence, inputs, step)
        return recurrence.outputs(inputs, None, step.sequences)

    def reverse(self, mix: Callable[..., Any], *inputs: Tensor) -> Any:
        """`mix(*inputs, context)` backward through each block, from empty states and with no cache.

        The inputs have a row for each token, and so has the result, a tensor or a tuple of them.
        """
        blocks, flip = self.step.reversed_blocks()
        context = Context(blocks, shared=self.shared, reports=self.reports)
        result = mix(*(_Flip.apply(x, flip) for x in inputs), context)
        return each(lambda y: _Flip.apply(y, flip), result)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, sinks: int = 0
    ) -> Tensor:
        """softmax(scale · q kᵀ) v over the tokens that each query may see, cached ones included.

        k and v are (T, kv_heads, h). q is (T, heads, h), or has only the `wanted` rows, and the
        result has as many rows as q. The spec declares `keys` and `values`, each as
        Page((kv_heads, h)), or for a sliding window as Slot((sinks + window, kv_heads, h)). A
        sequence's first `sinks` tokens stay in sight beside the window.
        """
        layout = self.declared or {}
        keys, values = layout.get("keys"), layout.get("values")
        window = keys.shape[0] - sinks if isinstance(keys, Slot) else None
        if sinks and (sinks < 0 or window is None or window < 1):
            raise LongreachError(f"{sinks} sinks need 'keys' in a longer Slot, not in {keys}")
        for name, declared, new in (("keys", keys, k), ("values", values, v)):
            entry = tuple(new.shape[1:])
            needed = Slot((sinks + window, *entry)) if window else Page(entry)
            if declared != needed:
                raise LongreachError(
                    f"attend needs {name!r}: {needed} in the spec's storage(), which has {declared}"
                )
        q, k = q.to(v.dtype), k.to(v.dtype)  # A position encoding may have widened them.
        held = self.storage.get("keys"), self.storage.get("values")
        source = KeyValues(k, v, window, *held, sinks)
        rows = None if len(q) == self.step.tokens else self.rows
        out = attention.attend(q, source, self.step, rows, scale or q.shape[-1] ** -0.5)
        attention.commit(source, self.step)
        return out


class _Flip(torch.autograd.Function):
    """A permutation of rows that is its own inverse, so its gradient is a gather, not a scatter."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, flip: Tensor) -> Tensor:
        ctx.save_for_backward(flip)
        return x[flip]

    @staticmethod
    def backward(ctx: torch.autograd.Function, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0][ctx.saved_tensors[0]], None
