"""A state on disk: safetensors with what each sequence has committed, and no page layout."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.state.weights import digest

_KEY = "longreach.state"


class Header(Record):
    """`weights` is the digest of the model's tensors, and `contents` that of the file's."""

    version: Literal[1] = 1
    spec: ModelSpec
    dtype: str
    weights: str
    contents: str
    lengths: tuple[NonNegativeInt, ...] = Field(min_length=1)


def write_state(path: Path, header: Header, tensors: Mapping[str, Tensor]) -> None:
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


def read_state(path: Path) -> tuple[Header, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {}).get(_KEY, "null"))
            if not isinstance(fields, dict):
                raise LongreachError("it is not a saved state")
            header = Header.parse(fields)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if digest(tensors) != header.contents:
            raise LongreachError("it is damaged: its checksum does not match")
    except (OSError, SafetensorError, ValueError) as error:
        raise LongreachError(f"cannot read the state in {path}: {error}") from None
    return header, tensors
