"""A model's files, and the tensors that their safetensors headers list."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from longreach.errors import LongreachError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE = "pytorch_model.bin"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_LARGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class Stored:
    """Where a tensor is. `dtype` is safetensors' name, such as BF16."""

    shard: str
    shape: tuple[int, ...]
    dtype: str


class Source(ABC):
    """Files by name. `label` is what messages call the whole."""

    label: str
    names: frozenset[str]

    @abstractmethod
    def path(self, name: str) -> Path:
        """Where one of `names` is on this machine, fetched if need be."""

    def text(self, name: str) -> str:
        if name not in self.names:
            raise LongreachError(f"{self.label} has no {name}")
        try:
            return self.path(name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise LongreachError(f"{self.label}/{name} is not UTF-8 text") from None
        except OSError as error:
            raise LongreachError(f"cannot read {self.label}/{name}: {error.strerror}") from None

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file; empty if the file is absent and not `required`."""
        if not required and name not in self.names:
            return {}
        try:
            data = json.loads(self.text(name), object_hook=_special_float)
        except (json.JSONDecodeError, RecursionError) as error:
            raise LongreachError(f"{self.label}/{name} is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise LongreachError(f"{self.label}/{name} must hold a JSON object")
        return data

    @property
    def has_weights(self) -> bool:
        return WEIGHTS in self.names or INDEX in self.names

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor by name, from the shards' headers alone."""
        found: dict[str, Stored] = {}
        for shard in self._shards():
            for name, stored in self._header(shard).items():
                if name in found:
                    raise LongreachError(
                        f"{self.label}: {name} is in both {found[name].shard} and {shard}"
                    )
                found[name] = stored
        return found

    def _shards(self) -> list[str]:
        if WEIGHTS in self.names:
            return [WEIGHTS]
        if not self.has_weights:
            pickles = sorted(name for name in self.names if name.endswith(_PICKLES))
            why = f"; {pickles[0]} is a pickle, which is never loaded" if pickles else ""
            raise LongreachError(f"{self.label} has no {WEIGHTS} and no {INDEX}{why}")
        places = self.json(INDEX).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise LongreachError(f"{self.label}/{INDEX} has no weight_map")
        shards = sorted(set(map(str, places.values())))
        for shard in shards:
            if shard not in self.names:
                raise LongreachError(f"{self.label} lacks the shard {shard}, which {INDEX} lists")
        return shards

    def _header(self, shard: str) -> dict[str, Stored]:
        path, where = self.path(shard), f"{self.label}/{shard}"
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(9)
            length = int.from_bytes(opening[:8], "little")
            if opening == b"version h":
                raise LongreachError(f"{where} is a Git LFS pointer; run `git lfs pull` there")
            if len(opening) == 9 and (opening[8:] != b"{" or length > _LARGEST_HEADER):
                raise LongreachError(f"{where} is not a safetensors file")
            if size < max(8 + length, 9):
                raise LongreachError(f"{where} is truncated: it ends inside its header")
            file.seek(8)
            header = file.read(length)
        try:
            entries = {k: v for k, v in json.loads(header).items() if k != "__metadata__"}
            whole = 8 + length + max((e["data_offsets"][1] for e in entries.values()), default=0)
            found = {k: Stored(shard, tuple(e["shape"]), e["dtype"]) for k, e in entries.items()}
        except (ValueError, LookupError, TypeError):
            raise LongreachError(f"{where} has a damaged header") from None
        if size != whole:
            fault = "is truncated" if size < whole else "is damaged"
            raise LongreachError(f"{where} {fault}: it has {size:,} bytes, not {whole:,}")
        return found


class Folder(Source):
    def __init__(self, folder: Path) -> None:
        self.folder, self.label = folder, str(folder)
        self.names = frozenset(path.name for path in folder.iterdir() if path.is_file())

    def path(self, name: str) -> Path:
        return self.folder / name


def _special_float(data: dict[str, Any]) -> object:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    if len(data) == 1 and data.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(data["__float__"])
    return data
