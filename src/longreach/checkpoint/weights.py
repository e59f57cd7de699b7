"""Reads a checkpoint's weights a tensor at a time, after every check that needs no memory."""

import logging
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from math import prod

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longreach.checkpoint.folder import read_quantization
from longreach.checkpoint.memory import check_fits
from longreach.checkpoint.pickled import FLOAT_TYPES, Pickled
from longreach.checkpoint.table import Entry, Table, look_up, skipped
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.adapters import FACTORS, merged
from longreach.network.quantization import quantized
from longreach.ops.cuda_graphs import release_cached
from longreach.ops.quantized import quantize
from longreach.source import Source
from longreach.spec.model import ModelSpec

# Experts are picked by small differences between these, which half precision would round away.
_PRECISE = ".ffn.selection_bias"
# For each of our tensors, its entries in one checkpoint. A tied head may be a second one.
Found = dict[str, list[Entry]]


@dataclass(frozen=True)
class Adapters:
    """What a LoRA run trained, under our names: pairs of factors, and some whole tensors."""

    source: Source
    scale: float

    def check(self, shapes: dict[str, torch.Size]) -> None:
        """Every stored tensor must have a place among tensors of these `shapes`."""
        left = {name: stored.shape for name, stored in self.source.tensors.items()}
        for name, shape in shapes.items():
            if left.get(name) == shape:
                del left[name]
            a, b = self._factors(name)
            rank = left.get(a, ())[:1]
            if (left.get(a), left.get(b)) == ((*rank, *shape[1:]), (*shape[:1], *rank)):
                del left[a], left[b]
        if left:
            raise LongreachError(f"{self.source.label}: {_some([*left])} not made for this model")

    def applied(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.source.tensors:
            tensor = _tensor(self.source, name).to(tensor.device, copy=True)
        a, b = self._factors(name)
        if a not in self.source.tensors:
            return tensor
        return merged(tensor, _tensor(self.source, a), _tensor(self.source, b), self.scale)

    def _factors(self, name: str) -> list[str]:
        return [name.removesuffix("weight") + factor for factor in FACTORS]


@dataclass(frozen=True)
class StoredWeights:
    """The tensors of `spec`, which `source` stores under the names of `table`, with any
    `adapters` merged in. `context` is the length that the model states that it suits."""

    source: Source
    spec: ModelSpec
    table: Table
    adapters: tuple[Adapters, ...] = ()
    context: int | None = None

    @property
    def quantization(self) -> str | None:
        """How the stored weights are quantised, if they are."""
        return read_quantization(self.source)

    def stream(self, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Our tensors by name, each in memory of its own, in an order that the files fix.

        A checkpoint that does not match is refused by this call, before anything is read.
        """
        if self.quantization:
            raise LongreachError(
                f"{self.source.label} is quantised, so it cannot be trained or converted; start "
                "from the original, and quantise the result"
            )
        return self._read(self._match()[1], device, dtype)

    def network(
        self, device: torch.device, dtype: torch.dtype | None, quantize: str | None = None
    ) -> Network:
        """Without a `dtype` the stored one is kept, but a CPU gets at least float32."""
        label, count = self.source.label, self.spec.parameter_count()
        least = torch.float32 if device.type == "cpu" else None
        narrow = torch.int8 if quantize or self.quantization else None
        check_fits(label, count, narrow or dtype or least or torch.half, device)
        network, found = self._match()
        if dtype is None:
            dtype = stored_dtype(self.source)
            dtype = torch.promote_types(dtype, least or dtype)
            check_fits(label, count, narrow or dtype, device)
        release_cached(device)
        with torch.inference_mode(False):
            kept = (quantized(network) if quantize else network).state_dict()
            tensors = self._read(found, device, dtype, found.keys() - kept)
            network.load_state_dict(dict(tensors), assign=True)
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
        if self.quantization:
            quantized(network)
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
            if tensor.dtype == torch.int8:
                if stored[name].dtype != "I8":
                    raise LongreachError(f"{mismatch}: {name} is {stored[name].dtype}, not I8")
            elif stored[name].dtype not in FLOAT_TYPES:
                raise LongreachError(
                    f"{label}: {name} is {stored[name].dtype}; quantised weights of other "
                    "libraries are not supported, so quantise the original as it loads"
                )
        for part in sorted(set(filter(None, unused.values()))):
            count = sum(prod(stored[name].shape) for name in unused if unused[name] == part)
            logging.getLogger("longreach").warning(f"{label}: left out {part}, {count:,} weights")
        for adapters in self.adapters:
            adapters.check({name: tensor.shape for name, tensor in network.state_dict().items()})
        return network, found

    def _read(
        self, found: Found, device: torch.device, dtype: torch.dtype, narrowed: Container[str] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """Each of the `narrowed` matrices is quantised before the next tensor is read."""

        def read(entry: Entry) -> Tensor:
            parts = [_tensor(self.source, part) for part in entry.names]
            return entry.load(torch.cat(parts) if len(parts) > 1 else parts[0]).contiguous()

        # Weights made in inference mode could never be trained.
        @torch.inference_mode(False)
        def whole(name: str) -> dict[str, Tensor]:
            first, *copies = found[name]
            tensor = read(first)
            for copy in copies:
                if not torch.equal(read(copy).to(dtype), tensor.to(dtype)):
                    tie = f"config.json ties {copy.names[0]} to {first.names[0]}"
                    raise LongreachError(f"{self.source.label}: {tie}, but they differ")
            for adapters in self.adapters:
                tensor = adapters.applied(name, tensor.to(device))
            if name in narrowed:
                held, path = quantize(tensor, device, dtype), name.removesuffix("weight")
                return {f"{path}qweight": held.values, f"{path}scale": held.scale}
            least = torch.float32 if name.endswith(_PRECISE) else dtype
            kind = torch.promote_types(dtype, least) if tensor.is_floating_point() else tensor.dtype
            return {name: tensor.to(device, kind, copy=len(first.names) == 1)}

        stored = self.source.tensors
        for name in sorted(found, key=lambda name: stored[found[name][0].names[0]].shard):
            yield from whole(name).items()


def _tensor(source: Source, name: str) -> Tensor:
    """Its file is mapped into memory anew, so that the pages of earlier tensors are given back."""
    if isinstance(source, Pickled):
        return source.get_tensor(name)
    shard = source.tensors[name].shard
    try:
        return safe_open(source.path(shard), "pt").get_tensor(name)
    except SafetensorError as error:
        raise LongreachError(f"{source.label}/{shard} is damaged: {error}") from None


def stored_dtype(source: Source) -> torch.dtype:
    """The type of most of the weights."""
    counts: Counter[str] = Counter()
    for stored in source.tensors.values():
        if stored.dtype in FLOAT_TYPES:
            counts[FLOAT_TYPES[stored.dtype]] += prod(stored.shape)
    return getattr(torch, max(counts, key=counts.__getitem__, default="float32"))


def _some(names: list[str]) -> str:
    more = len(names) - 1
    return f"the tensor {names[0]} " + (f"and {more} more are" if more else "is")
