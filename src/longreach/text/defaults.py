"""The sampling that a checkpoint recommends, as generation_config.json holds it."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.spec.schema import Record


class GenerationConfig(Record):
    """generation_config.json: the sampling that a checkpoint recommends, and its end ids."""

    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: PositiveFloat | None = None
    max_new_tokens: PositiveInt | None = None
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None

    @classmethod
    def read(cls, data: Mapping[str, Any], where: str) -> "GenerationConfig":
        """The keys of `data` that Longreach uses; the rest are for other decoding methods."""
        used = {key: value for key, value in data.items() if key in cls.model_fields}
        return cls.parse(used, lambda place: f"{where}: {place[0]}")

    @property
    def end_ids(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []

    @property
    def defaults(self) -> dict[str, Any]:
        """Keyword arguments for `Model.generate`: only those that the file sets."""
        sampling = {
            "temperature": self.temperature,
            "top_k": self.top_k if (self.top_k or 0) > 0 else None,
            "top_p": self.top_p,
            "min_p": self.min_p,
        }
        greedy = self.do_sample is False or self.temperature == 0
        settings = {
            **({"temperature": 0.0} if greedy else sampling),
            "repetition_penalty": None if self.repetition_penalty == 1 else self.repetition_penalty,
            "max_tokens": self.max_new_tokens,
        }
        return {name: value for name, value in settings.items() if value is not None}


def generation_config(
    defaults: Mapping[str, Any], bos_id: int | None, stop_ids: Collection[int]
) -> dict[str, Any]:
    """The file's contents, from which `GenerationConfig` reads the same values back."""
    config = {"max_new_tokens" if k == "max_tokens" else k: v for k, v in defaults.items()}
    if config.get("temperature") == 0:
        del config["temperature"]
        config["do_sample"] = False
    elif config.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        config["do_sample"] = True
    return config | {"bos_token_id": bos_id, "eos_token_id": sorted(stop_ids) or None}
