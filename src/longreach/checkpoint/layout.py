"""How a checkpoint's tensors make up the network's.

Each of our tensors is some of theirs laid end to end. That one rule covers renaming, fusing q, k
and v, stacking experts and dropping an axis of size one, and it runs backward for an export.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from longreach.errors import LongreachError
from longreach.source.folder import Stored

Shape = tuple[int, ...]
FLOAT_TYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Piece(NamedTuple):
    """One stored tensor: its `shape`, and its place in our flattened tensor `target`."""

    target: str
    start: int
    shape: Shape

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + prod(self.shape))


Parts = dict[str, Shape | None]
"""Their tensors in order, each with its shape; None stands for the shape of ours."""


@dataclass
class Layout:
    """`spellings` has, for each of our tensors, the ways in which checkpoints store it; an export
    takes the first. `derived` tensors follow from the config, and are skipped."""

    spellings: dict[str, list[Parts]] = field(default_factory=dict)
    derived: set[str] = field(default_factory=set)

    def add(self, target: str, parts: str | Parts) -> None:
        self.spellings.setdefault(target, []).append(
            {parts: None} if isinstance(parts, str) else parts
        )

    def pieces(self, shapes: Mapping[str, Shape], stored: Collection[str] = ()) -> dict[str, Piece]:
        """Their tensors by name, for a network with `shapes`, in the spelling of `stored`."""
        pieces = {}
        for target, whole in shapes.items():
            spellings = self.spellings[target]
            found = (parts for parts in spellings if any(name in stored for name in parts))
            start = 0
            for name, shape in next(found, spellings[0]).items():
                pieces[name] = Piece(target, start, shape or whole)
                start = pieces[name].span.stop
            assert start == prod(whole), f"the layout does not fill {target}"
        return pieces

    def match(
        self, shapes: Mapping[str, Shape], stored: Mapping[str, Stored], label: str
    ) -> tuple[dict[str, Piece], dict[str, Piece]]:
        """The pieces, and the copies that are stored under a second name, as a tied head may be.

        A checkpoint that lacks a piece, or holds anything else, is refused.
        """
        pieces = self.pieces(shapes, stored)
        copies = {
            name: Piece(target, 0, whole)
            for target, whole in shapes.items()
            for parts in self.spellings[target]
            for name, shape in parts.items()
            if shape is None and name in stored and name not in pieces
        }
        wanted = pieces | copies
        missing = [name for name in wanted if name not in stored]
        extra = [name for name in stored if name not in wanted and name not in self.derived]
        faults = [f"{_some(missing)} missing"] if missing else []
        faults += [f"{_some(extra)} unexpected"] if extra else []
        if faults:
            raise LongreachError(f"{label} does not match its config.json: {'; '.join(faults)}")
        for name, piece in wanted.items():
            if stored[name].shape != piece.shape:
                raise LongreachError(
                    f"{label}: {name} has the shape {stored[name].shape}, but config.json "
                    f"implies {piece.shape}"
                )
            if stored[name].dtype not in FLOAT_TYPES:
                raise LongreachError(
                    f"{label}: {name} is {stored[name].dtype}; quantised weights are not supported"
                )
        return pieces, copies


def _some(names: list[str]) -> str:
    more = len(names) - 1
    return f"the tensor {names[0]} " + (f"and {more} more are" if more else "is")
