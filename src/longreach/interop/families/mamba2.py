"""Mamba-2, in transformers' layout."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from longreach.errors import LongreachError
from longreach.interop.families.mamba import MIXER_KEYS, MambaFamily
from longreach.interop.family import Depth, required_layer
from longreach.interop.keys import Mamba2Keys, expansion
from longreach.spec import BlockSpec, Mamba2, ModelSpec


class Mamba2Family(MambaFamily, Mamba2Keys):
    model_type = "mamba2"
    architecture = "Mamba2ForCausalLM"
    padded = True
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "layer_norm_epsilon"},
        Mamba2: MIXER_KEYS | {"heads": "num_heads", "head_dim": "head_dim", "groups": "n_groups"},
    }

    vocab_size: int = 32_768
    hidden_size: PositiveInt = 4096
    num_hidden_layers: Depth = 64
    state_size: PositiveInt = 128
    num_heads: PositiveInt = 128
    head_dim: PositiveInt = 64
    n_groups: PositiveInt = 8

    def spec(self) -> ModelSpec:
        if self.num_heads * self.head_dim != self.expand * self.hidden_size:
            raise LongreachError("num_heads × head_dim must equal expand × hidden_size")
        mixer = self.layer(Mamba2, **self.scan_fields(self.n_groups))
        return self.model_spec([BlockSpec(mixer=mixer)] * self.num_hidden_layers)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        layer = required_layer(spec, Mamba2)
        return cls.scan_keys(layer) | {"expand": expansion(layer.scan_width, spec.width)}

    def caveat(self) -> str | None:
        return self.norm_caveat(self.n_groups)
