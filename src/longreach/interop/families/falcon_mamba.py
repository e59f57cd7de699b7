"""Falcon-Mamba: Mamba-1 with norms that have no gains on Δ, B and C."""

from typing import ClassVar

from pydantic import PositiveFloat

from longreach.interop.families.mamba import MIXER_KEYS, Mamba1Family
from longreach.spec import Mamba, ModelSpec


class FalconMamba(Mamba1Family):
    model_type = "falcon_mamba"
    architecture = "FalconMambaForCausalLM"
    inert = Mamba1Family.inert + " use_falcon_mambapy"
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "layer_norm_epsilon"},
        Mamba: MIXER_KEYS | {"inner_eps": "mixer_rms_eps"},
    }

    mixer_rms_eps: PositiveFloat = 1e-6

    def mixer(self) -> Mamba:
        return super().mixer().replace(inner_norms=True, inner_gains=False)
