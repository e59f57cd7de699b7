"""Fills a network from safetensors shards, after every check that needs no memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from math import prod

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longreach.checkpoint.layout import FLOAT_TYPES, Layout, Shape
from longreach.checkpoint.memory import check_fits
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.source import Source
from longreach.spec.model import ModelSpec


def empty_network(spec: ModelSpec) -> Network:
    """A network whose tensors have shapes but no memory."""
    with torch.device("meta"):
        return Network(spec)


def tensor_shapes(network: Network) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}


def read_network(
    source: Source,
    spec: ModelSpec,
    layout_of: Callable[[ModelSpec], Layout] | None,
    device: torch.device,
    dtype: torch.dtype | None,
) -> Network:
    """Without `layout_of` the names are our own. Without a `dtype` the stored one is kept, but a
    CPU gets at least float32."""
    # The narrowest type comes first: an absurd config must be refused before its layout is built.
    check_fits(source.label, spec.parameter_count(), dtype or _widened(torch.half, device), device)
    network = empty_network(spec)
    shapes = tensor_shapes(network)
    layout = layout_of(spec) if layout_of else _own_layout(shapes)
    pieces, copies = layout.match(shapes, source.tensors, source.label)
    if dtype is None:
        dtype = _widened(stored_dtype(source), device)
        check_fits(source.label, spec.parameter_count(), dtype, device)

    # Weights made in inference mode could never be trained.
    with torch.inference_mode(False):
        weights = {n: torch.empty(shape, dtype=dtype, device=device) for n, shape in shapes.items()}
        for name, tensor in _read(source, pieces):
            weights[pieces[name].target].view(-1)[pieces[name].span].copy_(tensor.view(-1))
        for name, tensor in _read(source, copies):
            if not torch.equal(tensor.to(device, dtype), weights[copies[name].target]):
                first = next(n for n, p in pieces.items() if p.target == copies[name].target)
                raise LongreachError(
                    f"{source.label}: config.json ties {name} to {first}, but they differ"
                )
        network.load_state_dict(weights, assign=True)
    return network


def _own_layout(names: Iterable[str]) -> Layout:
    """The transformers wrapper saves our names under `network.`."""
    return Layout({name: [{name: None}, {f"network.{name}": None}] for name in names})


def _read(source: Source, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """The tensors, with one shard mapped into memory at a time."""

    def shard_of(name: str) -> str:
        return source.tensors[name].shard

    for shard, group in groupby(sorted(names, key=shard_of), shard_of):
        try:
            with safe_open(source.path(shard), "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in group)
        except SafetensorError as error:
            raise LongreachError(f"{source.label}/{shard} is damaged: {error}") from None


def stored_dtype(source: Source) -> torch.dtype:
    """The type of most of the weights."""
    counts: Counter[str] = Counter()
    for stored in source.tensors.values():
        if stored.dtype in FLOAT_TYPES:
            counts[FLOAT_TYPES[stored.dtype]] += prod(stored.shape)
    return getattr(torch, max(counts, key=counts.__getitem__, default="float32"))


def _widened(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if device.type == "cpu" else dtype
