"""A saved model's config.json, as transformers' config."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from longreach.checkpoint.folder import FORMAT_VERSION, MODEL_TYPE, native_spec, stored_quantization
from longreach.errors import LongreachError
from longreach.interop.export import AUTO_MAP, POINTER_MODULE, POINTER_SOURCE
from longreach.spec.model import ModelSpec


class LongreachConfig(PreTrainedConfig):
    """`spec` is a `ModelSpec` or its JSON. The usual sizes are copies, for tools that read them."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ["past_key_values"]  # noqa: RUF012

    def __init__(
        self, spec: ModelSpec | dict[str, Any], format_version: int = FORMAT_VERSION, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.spec = spec.model_dump(mode="json") if isinstance(spec, ModelSpec) else spec
        self.format_version, self.auto_map = format_version, dict(AUTO_MAP)
        if stored_quantization(vars(self), "config.json"):
            raise LongreachError(
                "transformers cannot open a quantised model; use longreach.load, or the original"
            )
        parsed = self.model_spec()
        self.vocab_size, self.hidden_size = parsed.vocab_size, parsed.width
        self.num_hidden_layers = parsed.depth

    def model_spec(self) -> ModelSpec:
        return native_spec(vars(self), "config.json")

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        (Path(save_directory) / f"{POINTER_MODULE}.py").write_text(POINTER_SOURCE)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "") -> None:
        """Does nothing, or transformers would copy this module into checkpoints, to go stale."""
