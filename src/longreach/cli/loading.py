"""The model and the draft that a command generates with."""

from collections.abc import Mapping
from functools import partial

from longreach.api.generation import check_draft_tokenizer
from longreach.api.model import Draft, Model, read_model
from longreach.cli.values import given, placement
from longreach.errors import LongreachError
from longreach.interop.loading import open_model

_FOR_DIFFUSION = ("steps", "unmasking", "threshold")
_FOR_AUTOREGRESSION = ("draft", "json_schema", "grammar")


def load_with_draft(
    source: str,
    draft: str | None,
    device: str,
    dtype: str,
    quantize: str | None,
    settings: Mapping[str, object] = {},
    ntk_factor: float | None = None,
) -> tuple[Model, Draft]:
    """A draft or sampling `settings` that the model cannot take are refused before it is read."""
    place, precision = placement(device, dtype)
    read = partial(read_model, device=place, dtype=precision, quantize=quantize)
    weights, tokenizer = open_model(source, ntk_factor=ntk_factor)
    name = weights.source.label
    if weights.spec.objective == "diffusion":
        unsuited, cause = _FOR_AUTOREGRESSION, f"autoregressive models; {name} is a diffusion one"
    else:
        unsuited, cause = _FOR_DIFFUSION, f"diffusion models; {name} is autoregressive"
    if names := given({**settings, "draft": draft}).keys() & unsuited:
        raise LongreachError(f"--{min(names).replace('_', '-')} is for {cause}")
    if draft is None or draft == "ngram":
        return read(weights, tokenizer), "ngram" if draft else None
    draft_weights, draft_tokenizer = open_model(draft)
    if draft_weights.spec.objective == "diffusion":
        raise LongreachError(f"--draft must be autoregressive, and {draft} is a diffusion model")
    check_draft_tokenizer(tokenizer, draft_tokenizer)
    return read(weights, tokenizer), read(draft_weights, draft_tokenizer)
