"""The table of presets, and the search for the shape at which one has a given size."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.presets.shape import Settings, Shape

Drawing = Callable[[Shape], ModelSpec]

NAMED_SIZES = {"tiny": 10**6, "small": 25 * 10**6}
TOLERANCE = 0.03

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_WIDTHS = [
    *range(16, 64, 8),
    *range(64, 192, 16),
    *range(192, 384, 32),
    *range(384, 1024, 64),
    *range(1024, 65536, 128),
]
_FILLS = [percent / 100 for percent in range(50, 161)]


@dataclass(frozen=True)
class Preset:
    """A function from a shape to a spec, and the shapes that suit it.

    Depths go from `min_depth` in steps of `period`. At a given size, the depth is about `deepen`
    times a transformer's. `published` maps a parameter count to the exact model known by that
    size. `settings` may add keys of the preset's own. An `aspect_ratio` is for the scaling family,
    where the SambaY paper's is not the one that its rule gives.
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
    aspect_ratio: int | None = None

    @property
    def depths(self) -> range:
        return range(self.min_depth, self.max_depth + 1, self.period)


PRESETS: dict[str, Preset] = {}


def register(*presets: Preset) -> None:
    PRESETS.update((preset.name, preset) for preset in presets)


def parse_size(size: str | int) -> int:
    """A parameter count from `tiny`, `small`, `125m`, `1.3b` or a plain number."""
    text = str(size).strip().lower()
    if text in NAMED_SIZES:
        return NAMED_SIZES[text]
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d{1,2})?)([kmbt]?)", text.replace("_", ""))
    count = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < count <= 2 * 10**12:
        raise LongreachError(
            f"size {size!r} is not tiny, small or a parameter count up to 2t, such as 125m or 1.3b"
        )
    return count


def sized(preset: Preset, settings: Settings, size: str | int) -> ModelSpec:
    """The preset within 3% of `size`.

    A count includes the embeddings. So does a named size, unless they would take more than half of
    it: `tiny` then means a million parameters beside a large vocabulary's.
    """
    target = parse_size(size)
    if target in preset.published:
        return preset.published[target](preset.name, settings)
    if str(size).strip().lower() in NAMED_SIZES:
        spec = _fit(preset, settings, target, lambda s: s.parameter_count() - s.embedding_count)
        if 2 * spec.embedding_count > target:
            return spec
    spec = _fit(preset, settings, target, ModelSpec.parameter_count)
    if abs(spec.parameter_count() / target - 1) > TOLERANCE:
        raise LongreachError(
            f"{preset.name} cannot have {target:,} parameters with a vocabulary of "
            f"{spec.vocab_size:,}; the nearest shape has {spec.parameter_count():,}, "
            f"which you can give as the size"
        )
    return spec


def _fit(
    preset: Preset, settings: Settings, target: int, count: Callable[[ModelSpec], int]
) -> ModelSpec:
    """Depth follows the count, width comes next, and hidden widths make up the remainder."""

    @cache
    def draw(depth: int, width: int, fill: float) -> ModelSpec:
        return preset.draw(Shape(preset.name, settings, width, depth, fill))

    def miss(spec: ModelSpec) -> float:
        return abs(count(spec) / target - 1)

    def around(values: Sequence[float], at: Callable[[float], ModelSpec]) -> list[float]:
        above = bisect_left(values, target, key=lambda value: count(at(value)))
        return sorted(values[max(above - 1, 0) : above + 1], key=lambda value: miss(at(value)))

    def candidates(depth: int) -> list[ModelSpec]:
        def filled(width: int) -> ModelSpec:
            return draw(depth, width, around(_FILLS, lambda fill: draw(depth, width, fill))[0])

        return [filled(int(w)) for w in around(_WIDTHS, lambda w: draw(depth, int(w), 1.0))]

    ideal = 6 * preset.deepen * (target / 1e6) ** 0.2
    tried: list[ModelSpec] = []
    for depth in sorted(preset.depths, key=lambda depth: abs(depth - ideal))[:6]:
        for spec in candidates(depth):
            if miss(spec) <= TOLERANCE / 3:
                return spec
            tried.append(spec)
    return min(tried, key=miss)
