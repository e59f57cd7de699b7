"""The `mamba_*` config keys of the families that mix Mamba with attention."""

from typing import Any

from pydantic import PositiveInt

from longreach.interop.attention import AttentionFamily
from longreach.interop.mamba import Taps, expansion
from longreach.interop.names import Names
from longreach.spec.mamba import Mamba, Mamba2


class HybridFamily(AttentionFamily):
    names = Names(final_norm="final_layernorm", ffn_norm="pre_ff_layernorm", ffn="feed_forward")

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 14_336
    num_key_value_heads: PositiveInt | None = 8
    mamba_d_state: PositiveInt = 16
    mamba_d_conv: Taps = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    @property
    def inner(self) -> int:
        return self.mamba_expand * self.hidden_size

    @property
    def mamba_fields(self) -> dict[str, Any]:
        return {
            "state": self.mamba_d_state,
            "conv": self.mamba_d_conv,
            "conv_bias": self.mamba_conv_bias,
            "bias": self.mamba_proj_bias,
        }

    @staticmethod
    def mamba_keys(layer: Mamba | Mamba2, width: int) -> dict[str, Any]:
        return {
            "mamba_d_state": layer.state,
            "mamba_d_conv": layer.conv,
            "mamba_expand": expansion(layer.scan_width, width),
            "mamba_conv_bias": layer.conv_bias,
            "mamba_proj_bias": layer.bias,
        }
