"""YAML files whose entries remember their lines, so that an error can name its place."""

from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from longreach.errors import LongreachError
from longreach.spec.schema import Place, dotted

# With its aliases written out, a document may have this many characters more than its text.
_MOST_REPEATED = 250_000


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


class BoundedLoader(yaml.SafeLoader):
    """Refuses aliases within aliases that would multiply a few lines into gigabytes."""

    def construct_document(self, node: yaml.Node) -> Any:
        most, entered = 2 * node.end_mark.index + _MOST_REPEATED, set()

        @cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.ScalarNode):
                return 1 + len(node.value)
            if node in entered:
                raise yaml.MarkedYAMLError(None, None, "an alias is inside itself", node.start_mark)
            entered.add(node)
            parts = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            if (total := 1 + sum(map(size, parts))) > most:
                problem = f"its aliases repeat more than {_MOST_REPEATED:,} characters"
                raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
            return total

        size(node)
        return super().construct_document(node)


class _Loader(BoundedLoader):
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
