"""The table of presets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from longreach.spec.model import ModelSpec
from longreach.spec.presets.shape import Settings, Shape

Drawing = Callable[[Shape], ModelSpec]


@dataclass(frozen=True)
class Preset:
    """A function from a shape to a spec, and the shapes that suit it.

    Depths go from `min_depth` in steps of `period`. At a given size, the depth is about `deepen`
    times a transformer's. `published` maps a parameter count to the exact model known by that
    size. `settings` may add keys of the preset's own.
    """

    name: str
    draw: Drawing
    period: int = 1
    min_depth: int = 2
    max_depth: int = 1024
    deepen: float = 1.0
    settings: type[Settings] = Settings
    published: Mapping[int, Callable[[str, Settings], ModelSpec]] = field(default_factory=dict)
    default_size: str = "tiny"

    @property
    def depths(self) -> range:
        return range(self.min_depth, self.max_depth + 1, self.period)


PRESETS: dict[str, Preset] = {}


def register(*presets: Preset) -> None:
    PRESETS.update((preset.name, preset) for preset in presets)
