"""Reads the JSON records that describe what is stored in a folder."""

import json
from pathlib import Path
from typing import TypeVar

from longreach.errors import LongreachError
from longreach.spec.schema import Record, dotted

R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path) -> R:
    """The record in `path`. One of a later `version` than `kind` has is refused as such."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LongreachError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    version = data.get("version") if isinstance(data, dict) else None
    known = kind.model_fields.get("version")
    if known and isinstance(version, int) and version > known.default:
        raise LongreachError(
            f"{path} has version {version}, and this Longreach reads {known.default}; upgrade it"
        )
    return kind.parse(data, lambda place: f"{path}: {dotted(place)}".removesuffix(": "))
