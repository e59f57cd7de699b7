"""An architecture from what a user types: a preset's name, or the path of a YAML file."""

from pathlib import Path
from typing import Any

from longreach.spec.architecture_file import read_architecture
from longreach.spec.model import ModelSpec
from longreach.spec.presets import preset


def is_architecture_file(source: str | Path) -> bool:
    return Path(source).suffix.lower() in (".yaml", ".yml")


def architecture(
    source: str | Path, /, size: str | int | None = None, **settings: Any
) -> ModelSpec:
    """The spec of a preset or of a YAML file, with `size` and `settings` as `preset` takes them."""
    if not is_architecture_file(source):
        return preset(str(source), size, **settings)
    chosen = {key: value for key, value in settings.items() if value is not None}
    return read_architecture(Path(source).expanduser(), size, chosen)
