"""Published architectures, at any size."""

from typing import Any

from longreach.errors import unknown
from longreach.spec.model import ModelSpec
from longreach.spec.presets import baselines, sambay  # noqa: F401 (they register themselves)
from longreach.spec.presets.registry import PRESETS
from longreach.spec.presets.sizing import sized


def preset_names() -> list[str]:
    return sorted(PRESETS)


def preset(name: str, size: str | int | None = None, **settings: Any) -> ModelSpec:
    """The spec of a named architecture.

    `size` is `tiny` (about 1M parameters), `small` (about 25M) or a count such as `125m`, which is
    met within 3%. Settings include `vocab_size`, `objective`, `block_size` and `window`.
    """
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    entry = PRESETS[name]
    return sized(
        entry, entry.settings.parse(settings), entry.default_size if size is None else size
    )
