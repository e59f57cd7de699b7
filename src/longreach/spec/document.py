"""YAML files whose entries remember their lines, so that an error can name its place."""

from pathlib import Path
from typing import Any

import yaml

from longreach.errors import LongreachError
from longreach.spec.schema import Place, dotted


class Section(dict[Any, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self, line: int | None = None) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[Any, int | None] = {}

    def put(self, key: object, value: object, line: int | None) -> None:
        self[key], self.lines[key] = value, line

    def overlaid(self, other: dict[Any, Any]) -> "Section":
        """A copy with `other`'s entries in place of its own."""
        merged = Section(self.line)
        for source in (self, other):
            for key, value in source.items():
                merged.put(key, value, getattr(source, "lines", {}).get(key))
        return merged


class Listing(list[Any]):
    """A list that knows the line of each item."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[int, int | None] = {}


class _Loader(yaml.SafeLoader):
    def section(self, node: yaml.MappingNode) -> Section:
        written = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        seen = set()
        for key in written:
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} is given twice", key.start_mark
                )
            seen.add(key.value)
        section = Section(node.start_mark.line + 1)
        section.update(self.construct_mapping(node, deep=True))
        section.lines = {self.construct_object(k): k.start_mark.line + 1 for k, _ in node.value}
        return section

    def listing(self, node: yaml.SequenceNode) -> Listing:
        listing = Listing()
        listing.extend(self.construct_sequence(node, deep=True))
        listing.lines = {at: item.start_mark.line + 1 for at, item in enumerate(node.value)}
        return listing


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.section)
_Loader.add_constructor("tag:yaml.org,2002:seq", _Loader.listing)


def read_document(path: Path) -> Section:
    """The mapping in a YAML file. A key that is given twice is an error."""
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise LongreachError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LongreachError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise LongreachError(f"{path} is not text in UTF-8 or UTF-16: {error.reason}") from None
    except (ValueError, RecursionError) as error:
        raise LongreachError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(document, Section):
        raise LongreachError(f"{path} must hold a mapping of keys to values")
    return document


def locate(path: Path, document: Section, place: Place) -> str:
    """`file:line: place`, with the line of the deepest entry on the way to `place`."""
    line: int | None = None
    entry: Any = document
    for key in place:
        if not isinstance(entry, Section | Listing) or key not in entry.lines:
            break
        line, entry = entry.lines[key] or line, entry[key]  # type: ignore[index]
    return ": ".join(filter(None, [f"{path}:{line}" if line else str(path), dotted(place)]))
