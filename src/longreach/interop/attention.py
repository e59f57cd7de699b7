"""The config keys that size attention's heads and the MLP, which most families share."""

from typing import Any

from pydantic import PositiveInt

from longreach.interop.family import Family
from longreach.spec.attention import Attention
from longreach.spec.dynamic_mask import DynamicMaskAttention


class AttentionFamily(Family):
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def heads(self) -> dict[str, int]:
        """The fields of an attention spec that size its heads."""
        return {
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
        }

    @staticmethod
    def head_keys(layer: Attention | DynamicMaskAttention) -> dict[str, Any]:
        return {
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
        }
