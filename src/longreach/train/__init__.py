"""Trains one run from a config, on one device or under torchrun."""

from typing import TYPE_CHECKING, Any

from longreach.train.config import TrainConfig, load_config
from longreach.train.run import Diverged, Observer, Result

if TYPE_CHECKING:
    from longreach.train.trainer import train

__all__ = ["Diverged", "Observer", "Result", "TrainConfig", "load_config", "train"]


def __getattr__(name: str) -> Any:
    """torch's distributed packages take seconds to import, and reading a run needs none of them."""
    if name != "train":
        raise AttributeError(f"module 'longreach.train' has no attribute {name!r}")
    from longreach.train.trainer import train

    return train
