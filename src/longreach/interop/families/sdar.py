"""SDAR: Qwen3's layers under block diffusion, with a mask token that the tokenizer has too."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt

from longreach.errors import LongreachError
from longreach.interop.families.qwen import Qwen3
from longreach.source import Source
from longreach.spec import ModelSpec

_MASK = "<|MASK|>"


class Sdar(Qwen3):
    model_type = "sdar"
    architecture = "SDARForCausalLM"
    inert = "fuse_cross_entropy debug ep_size micro_forward skip_checkpoint use_deepep"

    block_size: PositiveInt = 4
    mask_token_id: PositiveInt = 151_669
    use_sliding_window: Literal[False] = False

    @classmethod
    def read(cls, config: Mapping[str, Any], source: Source) -> Self:
        """Not every published config names the mask token."""
        keys = {key: value for key, value in config.items() if key != "mask_token_id" or value}
        if "mask_token_id" not in keys:
            added = source.json("tokenizer.json", required=False).get("added_tokens")
            for token in added if isinstance(added, list) else ():
                if isinstance(token, dict) and token.get("content") == _MASK:
                    keys["mask_token_id"] = token.get("id")
        return super().read(keys, source)

    def spec(self) -> ModelSpec:
        if self.mask_token_id >= self.vocab_size:
            raise LongreachError(
                f"mask_token_id: {self.mask_token_id} is no id below {self.vocab_size}"
            )
        blocks = {"block_size": self.block_size, "mask_id": self.mask_token_id}
        return super().spec().replace(objective="diffusion", **blocks)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        if spec.mask_token_id is None:
            raise LongreachError("the model is autoregressive")
        blocks = {"block_size": spec.block_size, "mask_token_id": spec.mask_token_id}
        return super().keys_for(spec) | blocks

    def caveat(self) -> str:
        return "transformers runs SDAR only with its authors' code"
