"""A batch of sequences with a cache of their own, and its file.

The file is safetensors with what each sequence has committed, and no page layout.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, NonNegativeInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from longreach.errors import LongreachError
from longreach.spec.layer import Page
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.state.cache import Cache
from longreach.state.step import Step
from longreach.state.weights import Weights, digest

_KEY = "longreach.state"


class State:
    """What a model remembers of a batch of sequences. Get one from `Model.new_state`."""

    def __init__(
        self,
        spec: ModelSpec,
        batch_size: int,
        dtype: torch.dtype,
        device: torch.device,
        weights: Weights,
    ) -> None:
        self.cache = Cache(spec, batch_size, 0, dtype, device)
        self.sequences = [self.cache.open() for _ in range(batch_size)]
        self._weights = weights
        self._half_advanced = False

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    @property
    def lengths(self) -> list[int]:
        """Committed tokens of each sequence."""
        return [sequence.length for sequence in self.sequences]

    @property
    def nbytes(self) -> int:
        """Bytes that the committed tokens occupy; room held for later ones is not counted."""
        spec, itemsize = self.cache.spec, self.cache.dtype.itemsize
        return sum(spec.state_bytes(length, itemsize) for length in self.lengths)

    def layers(self, row: int = 0) -> list[dict[str, Tensor]]:
        """Copies of what each block holds for one sequence, by the names in its spec's storage."""
        state = self.select([row])
        layers: list[dict[str, Tensor]] = [{} for _ in state.cache.storage]
        for path, tensor in state.cache.read(state.sequences[0]).items():
            index, name = path.split(".", 1)
            layers[int(index)][name] = tensor
        return layers

    def fork(self) -> "State":
        """A copy that advances on its own."""
        return self.select(range(self.batch_size))

    def select(self, rows: Sequence[int]) -> "State":
        """A new state with copies of these sequences, in this order. A row may repeat."""
        self._check_whole()
        rows = [int(row) for row in rows]
        if not rows or not all(0 <= row < self.batch_size for row in rows):
            raise LongreachError(f"rows must be from 0 to {self.batch_size - 1}, got {rows}")
        cache = self.cache
        state = State(cache.spec, len(rows), cache.dtype, cache.device, self._weights)
        state._make_room([self.lengths[row] for row in rows])
        for target, row in zip(state.sequences, rows, strict=True):
            state.cache.write(target, self.lengths[row], cache.read(self.sequences[row]))
        return state

    def save(self, path: str | Path) -> None:
        """Write a file that `Model.load_state` resumes, in any process with the same weights."""
        self._check_whole()
        weights = self._weights.digest()
        if weights is None:
            raise LongreachError("the model's weights have changed since this state was computed")
        tensors = {
            f"{row}.{name}": tensor.to("cpu", copy=True)
            for row, sequence in enumerate(self.sequences)
            for name, tensor in self.cache.read(sequence).items()
        }
        header = _Header(
            spec=self.cache.spec,
            dtype=str(self.cache.dtype),
            weights=weights,
            contents=digest(tensors),
            lengths=tuple(self.lengths),
        )
        _write(Path(path).expanduser(), header, tensors)

    @classmethod
    def load(
        cls, path: Path, spec: ModelSpec, dtype: torch.dtype, device: torch.device, weights: Weights
    ) -> "State":
        header, tensors = _read(path)
        if header.spec != spec:
            raise LongreachError(f"{path} is the state of another architecture")
        if header.dtype != str(dtype):
            raise LongreachError(f"{path} is the state of a model in {header.dtype}, not {dtype}")
        if header.weights != weights.digest():
            raise LongreachError(f"{path} is the state of a model with other weights")
        shapes = {
            f"{row}.{index}.{name}": (length, *entry.shape)
            if isinstance(entry, Page)
            else entry.shape
            for row, length in enumerate(header.lengths)
            for index, block in enumerate(spec.storage())
            for name, entry in block.items()
        }
        if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
            raise LongreachError(f"the tensors in {path} are not those that this model caches")
        state = cls(spec, len(header.lengths), dtype, device, weights)
        state._make_room(header.lengths)
        for row, length in enumerate(header.lengths):
            own = {name: tensors[f"{row}.{name}"] for name, *_ in state.cache.named_tensors()}
            state.cache.write(state.sequences[row], length, own)
        return state

    def bind(
        self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, weights: Weights
    ) -> None:
        """Continue under this model, unless the committed tokens were computed by another."""
        self._check_whole()
        cache = self.cache
        if (cache.spec, cache.dtype, cache.device) != (spec, dtype, device):
            raise LongreachError("the state was made for another architecture, dtype or device")
        if any(self.lengths) and not self._weights.equal(weights):
            raise LongreachError("the state was computed with other weights; start a new one")
        self._weights = weights

    @contextmanager
    def advancing(
        self, counts: Sequence[int], keep: Sequence[int], wanted: Sequence[int] | None = None
    ) -> Iterator[Step]:
        """Yield the step that feeds `counts` tokens, and count the kept ones once it has run."""
        self._make_room(list(map(min, counts, keep)))
        step = self.cache.step(self.sequences, counts, keep, wanted)
        self._half_advanced = any(keep)
        yield step
        for sequence, kept in zip(self.sequences, keep, strict=True):
            sequence.length += kept
        self._half_advanced = False

    def _check_whole(self) -> None:
        """Layers write their states one by one, so a call that raises leaves only some advanced."""
        if self._half_advanced:
            raise LongreachError(
                "a call failed or was interrupted while it advanced this state; start a new one"
            )

    def _make_room(self, tokens: Sequence[int]) -> None:
        cache = self.cache
        short = sum(map(cache.pages_needed, self.sequences, tokens)) - len(cache.free_pages)
        if short > 0:
            cache.grow(max(short, cache.page_count // 2))


class _Header(Record):
    """`weights` is the digest of the model's tensors, and `contents` that of the file's."""

    version: Literal[1] = 1
    spec: ModelSpec
    dtype: str
    weights: str
    contents: str
    lengths: tuple[NonNegativeInt, ...] = Field(min_length=1)


def _write(path: Path, header: _Header, tensors: Mapping[str, Tensor]) -> None:
    """Replaces `path` only once the new file is whole."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            save_file(dict(tensors), partial, {_KEY: header.model_dump_json()})
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise LongreachError(f"cannot write the state to {path}: {error}") from None


def _read(path: Path) -> tuple[_Header, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {}).get(_KEY, "null"))
            if not isinstance(fields, dict):
                raise LongreachError("it is not a saved state")
            header = _Header.parse(fields)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if digest(tensors) != header.contents:
            raise LongreachError("it is damaged: its checksum does not match")
    except (OSError, SafetensorError, ValueError) as error:
        raise LongreachError(f"cannot read the state in {path}: {error}") from None
    return header, tensors
