"""All that a layer of your own needs. docs/custom-architectures.md walks through one.

A spec class says what the layer costs and caches, and `@implements` ties a module to it.
"""

from longreach.layers import Context, Layer, implements
from longreach.layers.recurrent import ShortConvolution
from longreach.ops.backend import upcast
from longreach.ops.recurrence import LinearRecurrence, Recurrence
from longreach.ops.split import split
from longreach.spec.layer import FeedForwardSpec, MixerSpec, Page, RecurrentSpec, Site, Slot
from longreach.state.step import Sequences

precise = upcast  # Its released name.

__all__ = [
    "Context",
    "FeedForwardSpec",
    "Layer",
    "LinearRecurrence",
    "MixerSpec",
    "Page",
    "Recurrence",
    "RecurrentSpec",
    "Sequences",
    "ShortConvolution",
    "Site",
    "Slot",
    "implements",
    "precise",
    "split",
    "upcast",
]
