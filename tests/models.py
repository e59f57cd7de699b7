"""Models small enough to test in a fraction of a second."""

from longreach.spec.presets.registry import PRESETS
from longreach.spec.presets.shape import Shape
from longreach.testing import random_model


def micro_spec(name, **settings):
    """The preset at width 32 and its least depth, with a window of 6 and diffusion blocks of 4."""
    preset = PRESETS[name]
    chosen = preset.settings.parse({"window": 6} | settings)
    if chosen.objective == "diffusion" and "block_size" not in settings:
        chosen = chosen.replace(block_size=4)
    return preset.draw(Shape(name, chosen, width=32, depth=preset.min_depth))


def micro_model(name, seed=0, **settings):
    return random_model(micro_spec(name, **settings), seed)


def without_repeats(spec):
    """The same stack, less the blocks between its first two and its last that repeat one below."""
    *blocks, top = spec.blocks
    kept = [block for at, block in enumerate(blocks) if at < 2 or block not in blocks[:at]]
    return spec.replace(blocks=[*kept, top])
