"""What a layer sees of the step, of its own storage, and of earlier blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from longreach.errors import LongreachError
from longreach.layers.recurrence import Recurrence, run_cached, run_two_streams
from longreach.state.step import Rows, Step


@dataclass(frozen=True)
class Context:
    """One block's view of a step.

    `rows` is set from the block on after which only the wanted tokens matter. `shared` holds
    exports by name. `reports` takes scalars for the training metrics; those whose name ends in
    `_loss` are also added to the loss.
    """

    step: Step
    storage: Mapping[str, Tensor] = field(default_factory=dict)
    rows: Rows | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, Tensor] = field(default_factory=dict)

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of `x` that still matter; `x` itself if it has no others."""
        if self.rows is None or x.shape[0] == self.rows.index.shape[0]:
            return x
        return x.index_select(0, self.rows.index)

    def recur(self, recurrence: Recurrence, slot: str, *inputs: Tensor) -> Tensor:
        """Run a recurrence over per-token `inputs`, with its state in this layer's `slot`.

        This is all that a recurrent mixer needs for packing, caching, `keep` and diffusion.
        """
        step = self.step
        if step.history is not None:
            return run_cached(recurrence, inputs, self._held(slot), step.sequences, step.history)
        if step.two_streams:
            return run_two_streams(recurrence, inputs, step)
        return recurrence.outputs(inputs, None, step.sequences)

    def _held(self, name: str) -> Tensor:
        if name not in self.storage:
            declared = ", ".join(map(repr, self.storage)) or "nothing"
            raise LongreachError(
                f"a mixer uses the storage {name!r}, but its spec's storage() declares {declared}"
            )
        return self.storage[name]
