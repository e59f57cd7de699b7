"""Published architectures, at any size."""

from typing import Any

from longreach.errors import LongreachError, unknown
from longreach.spec.model import ModelSpec
from longreach.spec.presets import block_diffusion, cheems, sambay  # noqa: F401 (they register)
from longreach.spec.presets.baselines import family_member
from longreach.spec.presets.registry import PRESETS, sized
from longreach.spec.presets.shape import Shape


def preset_names() -> list[str]:
    return sorted(PRESETS)


def preset(name: str, /, size: str | int | None = None, **settings: Any) -> ModelSpec:
    """The spec of a named architecture.

    `size` is `tiny` (about 1M parameters), `small` (about 25M) or a count such as `125m`, which is
    met within 3%. In its place, `depth` alone gives a member of the SambaY paper's scaling family,
    and `depth` with `width` exactly that shape. Other settings are `vocab_size`, `objective`,
    `block_size`, `window`, `rope_base`, `ntk_factor`, `tie_embeddings` and `parameterization`.
    """
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    entry = PRESETS[name]
    chosen = entry.settings.parse({k: v for k, v in settings.items() if v is not None})
    if chosen.depth is None:
        if chosen.width is not None:
            raise LongreachError("a width needs a depth beside it")
        return sized(entry, chosen, entry.default_size if size is None else size)
    if size is not None:
        raise LongreachError("a depth fixes the size; give one or the other")
    if chosen.depth not in entry.depths:
        first = ", ".join(map(str, entry.depths[:3]))
        raise LongreachError(
            f"{name} has depths {first} and so on to {entry.depths[-1]}, not {chosen.depth}"
        )
    if chosen.width is None:
        return family_member(entry, chosen, chosen.depth)
    return entry.draw(Shape(name, chosen, chosen.width, chosen.depth))
