"""Frozen, strictly keyed records, and readable errors for data that does not fit them."""

import re
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from longreach.errors import LongreachError, unknown

Place = Sequence[str | int]
_EXPONENTIAL = re.compile(r"[+-]?\d+(\.\d*)?[eE][+-]?\d{1,3}")


class MisplacedError(LongreachError):
    """A validator's complaint about something below the record that it validates."""

    def __init__(self, place: Place, message: object) -> None:
        super().__init__(str(message))
        self.place = tuple(place)


def dotted(place: Place) -> str:
    """`("blocks", 2, "mixer")` as `blocks[2].mixer`."""
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")


def _is_number(annotation: Any) -> bool:
    """Whether a field takes numbers and perhaps None, but nothing else."""
    if get_origin(annotation) is Annotated:
        return _is_number(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return all(_is_number(member) for member in get_args(annotation) if member is not NoneType)
    return annotation in (int, float)


def _with_numbers(value: Any, annotation: Any) -> Any:
    """YAML 1.1 reads `1e3` as text, which pydantic would take for a float but not for a count."""
    if isinstance(value, str):
        return float(value) if _EXPONENTIAL.fullmatch(value) and _is_number(annotation) else value
    if isinstance(value, list) and get_origin(annotation) is tuple:
        kind = get_args(annotation)[0]
        return [_with_numbers(item, kind) for item in value] if _is_number(kind) else value
    return value


class Record(BaseModel):
    """Base of every spec and config: immutable, finite, and with no unknown keys.

    A record with a `version` field refuses data whose version is above that field's default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_slips(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        cls.refuse_newer(data)
        fields = cls.model_fields
        for key, value in data.items():
            if key not in fields:
                raise MisplacedError([str(key)], unknown("key", key, fields))
            # Left to pydantic, `window: yes` would be a window of one token.
            if isinstance(value, bool) and _is_number(fields[key].annotation):
                raise MisplacedError([key], f"needs a number, got {str(value).lower()}")
        return {key: _with_numbers(v, fields[key].annotation) for key, v in data.items()}

    @classmethod
    def refuse_newer(cls, data: dict[Any, Any]) -> None:
        """Call this before checking keys, since a newer format may have some that we lack."""
        if "version" in cls.model_fields:
            stated, known = data.get("version"), cls.model_fields["version"].default
            if isinstance(stated, int) and isinstance(known, int) and stated > known:
                raise MisplacedError(
                    ["version"], f"{stated} is newer than this Longreach reads; upgrade Longreach"
                )

    @classmethod
    def parse(cls, data: object, locate: Callable[[Place], str] = dotted) -> Self:
        """Validate `data`. A fault raises one `LongreachError` that opens with `locate(place)`."""
        try:
            return cls.model_validate(data)
        except ValidationError as failure:
            first = failure.errors()[0]
            cause = first.get("ctx", {}).get("error")
            if cause is not None:
                message = str(cause)
            elif first["type"] == "missing":
                message = "a value is required"
            else:
                message = f"{first['msg'][0].lower()}{first['msg'][1:]}, got {first['input']!r:.60}"
            where = locate((*first["loc"], *getattr(cause, "place", ())))
            raise LongreachError(f"{where}: {message}" if where else message) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return self.parse({**dict(self), **changes})
