"""A saved model that holds only what LoRA trained, and names the model that has the rest.

Its config.json and tokenizer are any model's. model.safetensors has the adapters' factors, and any
tensors that were trained whole. adapters.json has their scale, and the base with its checksum.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat

from longreach.checkpoint.folder import ADAPTERS, checksum
from longreach.checkpoint.table import Table
from longreach.checkpoint.weights import Adapters, StoredWeights
from longreach.errors import LongreachError
from longreach.source import Source, open_source
from longreach.source.folder import Folder
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record, dotted

Identify = Callable[[Source], tuple[ModelSpec, Table]]


class AdapterManifest(Record):
    """`base` is a hub name, an absolute path, or a path that starts at this folder with `..`."""

    format: Literal["longreach-adapters"] = "longreach-adapters"
    version: Literal[1] = 1
    base: str
    base_checksum: str
    scale: PositiveFloat


def weights_checksum(source: Source) -> str:
    """Covers the files of the weights and, through its manifest, the base of a LoRA model."""
    names = {stored.shard for stored in source.tensors.values()} | ({ADAPTERS} & source.names)
    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(checksum, map(source.path, sorted(names)))
    return hashlib.sha256("".join(sums).encode()).hexdigest()


def address(source: Source) -> str:
    """A name that leads to the same files later, and from any working directory."""
    if isinstance(source, Folder):
        return str(source.folder.resolve())
    commit = source.path("config.json").parent.name
    return f"{source.label.partition('@')[0]}@{commit}"


def open_base(manifest: AdapterManifest, folder: Path, remedy: str) -> Source:
    """The base of the adapters in `folder`, once it is known to be the one they were trained on."""
    relative = manifest.base.startswith("..")
    name = folder.resolve().joinpath(manifest.base).resolve() if relative else manifest.base
    try:
        base = open_source(name)
        if weights_checksum(base) != manifest.base_checksum:
            raise LongreachError("its weights have changed since")
    except LongreachError as error:
        raise LongreachError(
            f"the adapters in {folder} were trained on {name}, but {error}; {remedy}"
        ) from None
    return base


def with_adapters(weights: StoredWeights, identify: Identify) -> StoredWeights:
    """`weights` or, if they are adapters, their base's with them merged in."""
    own, where = weights.source, f"{weights.source.label}/{ADAPTERS}"
    if ADAPTERS not in own.names:
        return weights
    manifest = AdapterManifest.parse(own.json(ADAPTERS), lambda place: f"{where}: {dotted(place)}")
    remedy = f"if the original is elsewhere, write its place as the base in {where}"
    files = open_base(manifest, own.path(ADAPTERS).parent, remedy)
    base = with_adapters(StoredWeights(files, weights.spec, identify(files)[1]), identify)
    adapters = (*base.adapters, Adapters(own, manifest.scale))
    return replace(base, adapters=adapters, context=weights.context)
