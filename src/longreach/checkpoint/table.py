"""A table from a checkpoint's tensor names to ours, which is read backward for an export.

A row is (their name, our name, *transforms), with the transforms in the order of loading.

    {i}       a block's index. Our name is then relative to that block, and calls a layer by its
              role (`mixer`, `ffn`) or, where the role says too little, by its kind.
    {q,k,v}   several of their tensors, concatenated by rows: equally many, or as `Shares` says.
    {e}       likewise each expert's, in order.
    *         the same ending on both sides, such as `weight` and `bias`.

A row for a tensor that the model lacks does nothing. Of several rows for one tensor, a checkpoint
may use any, and an export takes the first. A row whose second name is None skips what it matches.
If that is a part of their model, the row ends in what to call it, and loading says it was left out.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from longreach.errors import LongreachError
from longreach.spec.experts import ExpertsSpec
from longreach.spec.model import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


class Transform(NamedTuple):
    """From their tensor to ours, and back. One that computes should do so in float32."""

    load: Callable[["Tensor"], "Tensor"]
    export: Callable[["Tensor"], "Tensor"]


def flatten(*axes: int) -> Transform:
    """Their first two axes, of these sizes, are our first."""
    return Transform(lambda t: t.flatten(0, 1), lambda t: t.unflatten(0, axes))


def unflatten(*axes: int) -> Transform:
    """Their first axis is our first two, of these sizes."""
    return Transform(*reversed(flatten(*axes)))


# A depthwise convolution's (channels, 1, taps) is our (channels, taps).
SQUEEZE = flatten(-1, 1)


class Shares(tuple[int, ...]):
    """The ratio in which concatenated tensors contribute rows."""


Table = Sequence[tuple[str, str | None, *tuple[Transform | Shares | str, ...]]]


class Entry(NamedTuple):
    """One way to store one of our tensors: as `names`, concatenated and then transformed."""

    names: list[str]
    steps: Sequence[Transform | Shares | str]

    def load(self, tensor: "Tensor") -> "Tensor":
        for step in self.steps:
            tensor = step.load(tensor) if isinstance(step, Transform) else tensor
        return tensor

    def export(self, ours: "Tensor") -> dict[str, "Tensor"]:
        """Their tensors by name. On the meta device this gives the shapes to expect."""
        tensor, shares = ours, (1,) * len(self.names)
        for step in reversed(self.steps):
            if isinstance(step, Shares):
                shares = step
            elif isinstance(step, Transform):
                tensor = step.export(tensor)
        unit = len(tensor) // sum(shares)
        parts = tensor.to(ours.dtype).split([unit * share for share in shares])
        return dict(zip(self.names, parts, strict=True))


def look_up(table: Table, spec: ModelSpec, name: str) -> list[Entry]:
    """The ways in which the table stores our tensor `name`."""
    tied = name == "embedding.weight" and spec.tie_embeddings
    absolute, relative, index, layer = [name, "head.weight"] if tied else [name], [], "", None
    if name.startswith("blocks."):
        _, index, inside = name.split(".", 2)
        role, _, rest = inside.partition(".")
        layer = spec.blocks[int(index)].layers().get(role)
        relative = [inside, f"{layer.kind}.{rest}"] if layer else [inside]
    experts = layer.experts if isinstance(layer, ExpertsSpec) else 0
    found = [
        Entry(_expand(theirs.replace("*", alias[ours.find("*") :]), index, experts), steps)
        for theirs, ours, *steps in table
        for alias in (relative if "{i}" in theirs else absolute)
        if ours and fnmatchcase(alias, ours)
    ]
    if not found:
        raise LongreachError(f"the family has no name for the tensor {name}")
    return found


def skipped(table: Table, name: str) -> str | None:
    """If the table skips their tensor `name`, what it is a part of, which may be nothing ("")."""
    rows = (row for row in table if row[1] is None and fnmatchcase(name, row[0]))
    return next(("".join(map(str, part)) for _, _, *part in rows), None)


def _expand(pattern: str, index: str, experts: int) -> list[str]:
    """The names that the braces stand for, in a shell's order."""
    parts = re.split("[{}]", pattern.replace("{i}", index))
    choices = [map(str, range(experts)) if part == "e" else part.split(",") for part in parts]
    return ["".join(chosen) for chosen in product(*choices)]
