"""How a checkpoint's tensors make up the network's.

Each of our tensors is some of theirs laid end to end. That one rule covers renaming, fusing q, k
and v, stacking experts and dropping an axis of size one, and it runs backward for an export.
"""

from collections.abc import Collection, Iterator, Mapping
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


@dataclass
class Layout:
    """`parts` names, for each of our tensors, theirs in order; a shape of None is ours.

    A checkpoint may also hold `copies`, each equal to the tensor that it names, as with a tied
    head, and `derived` tensors, which follow from its config.
    """

    parts: dict[str, dict[str, Shape | None]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    derived: set[str] = field(default_factory=set)

    def pieces(self, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Piece]]:
        """Their tensors by name, for a network whose tensors have `shapes`."""
        for target, whole in shapes.items():
            start = 0
            for name, shape in self.parts[target].items():
                piece = Piece(target, start, shape or whole)
                start = piece.span.stop
                yield name, piece
            assert start == prod(whole), f"the layout does not fill {target}"

    def match(
        self, shapes: Mapping[str, Shape], stored: Mapping[str, Stored], label: str
    ) -> dict[str, Piece]:
        """`pieces`, once it is certain that the checkpoint holds those and nothing else."""
        pieces = dict(self.pieces(shapes))
        wanted = pieces | {copy: pieces[of] for copy, of in self.copies.items() if copy in stored}
        # Of two tied tensors, a checkpoint may keep either.
        for copy, original in self.copies.items():
            if copy in stored and original not in stored:
                pieces[copy] = pieces.pop(original)
                del wanted[original]
        missing = [name for name in wanted if name not in stored]
        extra = [name for name in stored if name not in wanted and name not in self.derived]
        faults = [f"lacks {_some(missing)}"] if missing else []
        faults += [f"has no use for {_some(extra)}"] if extra else []
        if faults:
            raise LongreachError(
                f"{label} does not match its config.json: the model {' and '.join(faults)}"
            )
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
        return pieces


def _some(names: Collection[str]) -> str:
    first, *rest = names
    return f"the tensor {first}" + (f" (and {len(rest)} more)" if rest else "")
