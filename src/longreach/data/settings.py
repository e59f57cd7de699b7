"""The `data` section of a run's config: its sources, and how each is read."""

from os.path import abspath, expanduser
from pathlib import PurePath
from typing import Any, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from longreach.data.documents import PYTHON_DOCS, Reading, is_named_source
from longreach.errors import LongreachError
from longreach.spec.schema import MisplacedError


class TextSource(Reading):
    """One source of text. What it leaves as None is taken from the section."""

    path: str
    validation: str | None = None
    held_out: float | None = Field(None, ge=0, le=0.5)
    max_tokens: PositiveInt | None = None


class Data(Reading):
    """`weights` are the sources' shares of the rows, by default in proportion to their sizes."""

    path: str | tuple[str | TextSource, ...] = PYTHON_DOCS
    weights: tuple[PositiveFloat, ...] | None = None
    validation: str | None = None
    held_out: float = Field(0.05, ge=0, le=0.5)
    max_tokens: PositiveInt | None = None

    @field_validator("path", mode="before")
    @classmethod
    def _entries(cls, path: Any) -> Any:
        if not isinstance(path, list | tuple):
            return path
        if not path:
            raise LongreachError("the list of sources is empty")
        entries = []
        for index, entry in enumerate(path):
            try:
                entries.append(entry if isinstance(entry, str) else TextSource.parse(entry))
            except LongreachError as error:
                raise MisplacedError([index], error) from None
        return entries[0] if len(entries) == 1 and isinstance(entries[0], str) else tuple(entries)

    @field_serializer("path")
    def _given_values(self, path: str | tuple[str | TextSource, ...]) -> Any:
        if isinstance(path, str):
            return path
        return [
            e if isinstance(e, str) else e.model_dump(mode="json", exclude_none=True) for e in path
        ]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        count = len(self.sources)
        if self.weights is not None and len(self.weights) != count:
            raise MisplacedError(["weights"], f"{len(self.weights)} weights for {count} sources")
        if count > 1 and self.validation is not None:
            raise MisplacedError(
                ["validation"],
                "with several sources, give it in the entry of the one that it tests",
            )
        return self

    @property
    def sources(self) -> list[TextSource]:
        """Each source with all of its settings."""
        shared = self.model_dump(exclude={"path", "weights"})
        entries = self._given_values((self.path,) if isinstance(self.path, str) else self.path)
        return [TextSource(**shared | ({"path": e} if isinstance(e, str) else e)) for e in entries]

    @property
    def names(self) -> list[str]:
        """What reports call the sources: the shortest ends of their paths that tell them apart."""
        paths = [PurePath(source.path).parts for source in self.sources]
        for count in range(1, max(map(len, paths)) + 1):
            names = [str(PurePath(*parts[-count:])) for parts in paths]
            if len(set(names)) == len(names) and not any(name[0] == "*" for name in names):
                return names
        return [f"{n}:{PurePath(*parts[-1:])}" for n, parts in enumerate(paths, 1)]


def absolute(place: Any) -> Any:
    """A dumped `data.path` or `data.validation` that leads to the same from any directory."""
    if isinstance(place, list):
        return [absolute(entry) for entry in place]
    if isinstance(place, dict):
        return place | {key: absolute(place[key]) for key in ("path", "validation") if key in place}
    return place if is_named_source(place) else abspath(expanduser(place))
