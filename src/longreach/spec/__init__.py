"""Architectures as data. Nothing here imports torch."""

from longreach.spec.architecture_file import architecture
from longreach.spec.attention import Attention, CrossAttention, DynamicMaskAttention
from longreach.spec.experts import PEER, CrossDomainExperts, RoutedExperts
from longreach.spec.gated_conv import GatedConvolution
from longreach.spec.gated_deltanet import GatedDeltaNet
from longreach.spec.gated_memory import GatedMemory
from longreach.spec.layer import FeedForwardSpec, MixerSpec, Page, Site, Slot
from longreach.spec.learning_rate import default_learning_rate
from longreach.spec.mamba import Mamba, Mamba2, RotarySSD
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec, Parallel
from longreach.spec.mup import Parameterization
from longreach.spec.presets import preset, preset_names
from longreach.spec.rope import Rope

__all__ = [
    "MLP",
    "PEER",
    "Attention",
    "BlockSpec",
    "CrossAttention",
    "CrossDomainExperts",
    "DynamicMaskAttention",
    "FeedForwardSpec",
    "GatedConvolution",
    "GatedDeltaNet",
    "GatedMemory",
    "Mamba",
    "Mamba2",
    "MixerSpec",
    "ModelSpec",
    "Page",
    "Parallel",
    "Parameterization",
    "Rope",
    "RotarySSD",
    "RoutedExperts",
    "Site",
    "Slot",
    "architecture",
    "default_learning_rate",
    "preset",
    "preset_names",
]
