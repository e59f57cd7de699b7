"""Trains one run from a config, on one device or under torchrun."""

from longreach.train.config import TrainConfig, load_config
from longreach.train.results import Diverged, Observer, Result
from longreach.train.trainer import train

__all__ = ["Diverged", "Observer", "Result", "TrainConfig", "load_config", "train"]
