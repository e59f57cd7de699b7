"""Reads a checkpoint's weights a tensor at a time, after every check that needs no memory."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import prod

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longreach.checkpoint.memory import check_fits
from longreach.checkpoint.table import Entry, Table, look_up, skipped
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.source import Source
from longreach.spec.model import ModelSpec

_FLOAT_TYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# Experts are picked by small differences between these, which half precision would round away.
_PRECISE = ".ffn.selection_bias"
# For each of our tensors, its entries in one checkpoint. A tied head may be a second one.
Found = dict[str, list[Entry]]


@dataclass(frozen=True)
class Weights:
    """The tensors of `spec`, which `source` stores under the names of `table`."""

    source: Source
    spec: ModelSpec
    table: Table

    def stream(self, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Our tensors by name, each in memory of its own, in an order that the files fix.

        A checkpoint that does not match is refused by this call, before anything is read.
        """
        return self._read(self._match()[1], device, dtype)

    def network(self, device: torch.device, dtype: torch.dtype | None) -> Network:
        """Without a `dtype` the stored one is kept, but a CPU gets at least float32."""
        label, count = self.source.label, self.spec.parameter_count()
        least = torch.float32 if device.type == "cpu" else None
        check_fits(label, count, dtype or least or torch.half, device)
        network, found = self._match()
        if dtype is None:
            dtype = stored_dtype(self.source)
            dtype = torch.promote_types(dtype, least or dtype)
            check_fits(label, count, dtype, device)
        with torch.inference_mode(False):
            network.load_state_dict(dict(self._read(found, device, dtype)), assign=True)
        return network

    def _match(self) -> tuple[Network, Found]:
        """A network without memory, and where its tensors are. Only headers are read."""
        stored, label = self.source.tensors, self.source.label
        mismatch = f"{label} does not match its config.json"
        # Even a network without memory takes time to build, and an absurd one too long.
        if self.spec.parameter_count() > 100 * sum(prod(s.shape) for s in stored.values()):
            raise LongreachError(f"{mismatch}: nearly all of its weights are missing")
        with torch.device("meta"):
            network = Network(self.spec)
        found: Found = {}
        wanted: dict[str, Tensor] = {}
        for name, tensor in network.state_dict().items():
            entries = look_up(self.table, self.spec, name)
            found[name] = [e for e in entries if stored.keys() & e.names] or entries[:1]
            for entry in found[name]:
                wanted |= entry.export(tensor)
        missing = [name for name in wanted if name not in stored]
        unused = {name: skipped(self.table, name) for name in stored if name not in wanted}
        extra = [name for name, part in unused.items() if part is None]
        faults = [f"{_some(missing)} missing"] if missing else []
        faults += [f"{_some(extra)} unexpected"] if extra else []
        if faults:
            raise LongreachError(f"{mismatch}: {'; '.join(faults)}")
        for name, tensor in wanted.items():
            if stored[name].shape != tensor.shape:
                raise LongreachError(
                    f"{label}: {name} has the shape {stored[name].shape}, but config.json "
                    f"implies {tuple(tensor.shape)}"
                )
            if stored[name].dtype not in _FLOAT_TYPES:
                raise LongreachError(
                    f"{label}: {name} is {stored[name].dtype}; quantised weights are not supported"
                )
        for part in sorted(set(filter(None, unused.values()))):
            count = sum(prod(stored[name].shape) for name in unused if unused[name] == part)
            logging.getLogger("longreach").warning(f"{label}: left out {part}, {count:,} weights")
        return network, found

    def _read(
        self, found: Found, device: torch.device, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        """Only the shards that hold the current tensor are mapped into memory."""
        stored = self.source.tensors

        def shards_of(name: str) -> list[str]:
            return sorted({stored[part].shard for entry in found[name] for part in entry.names})

        # Weights made in inference mode could never be trained.
        @torch.inference_mode(False)
        def read(entry: Entry, dtype: torch.dtype) -> Tensor:
            parts = [files[stored[part].shard].get_tensor(part) for part in entry.names]
            whole = torch.cat(parts) if len(parts) > 1 else parts[0]
            return entry.load(whole).contiguous().to(device, dtype, copy=len(parts) == 1)

        for shards, names in groupby(sorted(found, key=shards_of), shards_of):
            files = {shard: self._open(shard) for shard in shards}
            for name in names:
                first, *copies = found[name]
                least = torch.float32 if name.endswith(_PRECISE) else dtype
                tensor = read(first, torch.promote_types(dtype, least))
                for copy in copies:
                    if not torch.equal(read(copy, tensor.dtype), tensor):
                        tie = f"config.json ties {copy.names[0]} to {first.names[0]}"
                        raise LongreachError(f"{self.source.label}: {tie}, but they differ")
                yield name, tensor

    def _open(self, shard: str) -> safe_open:
        try:
            return safe_open(self.source.path(shard), "pt")
        except SafetensorError as error:
            raise LongreachError(f"{self.source.label}/{shard} is damaged: {error}") from None


def stored_dtype(source: Source) -> torch.dtype:
    """The type of most of the weights."""
    counts: Counter[str] = Counter()
    for stored in source.tensors.values():
        if stored.dtype in _FLOAT_TYPES:
            counts[_FLOAT_TYPES[stored.dtype]] += prod(stored.shape)
    return getattr(torch, max(counts, key=counts.__getitem__, default="float32"))


def _some(names: list[str]) -> str:
    more = len(names) - 1
    return f"the tensor {names[0]} " + (f"and {more} more are" if more else "is")
