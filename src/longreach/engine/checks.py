"""What an engine refuses before it does any work."""

from collections.abc import Sequence

import numpy as np

from longreach.engine.settings import Sampling
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.spec.model import ModelSpec
from longreach.text import Tokenizer


def sampled_ids(spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
    """Only ids below this are generated: never the mask token, nor one that has no text."""
    known = spec.mask_token_id or spec.vocab_size
    return min(known, tokenizer.size) if tokenizer else known


def check_draft(network: Network, draft: object, limit: int) -> None:
    if draft is None:
        return
    if network.spec.objective != "ar":
        raise LongreachError("speculative decoding is for autoregressive models")
    if draft == "ngram":
        return
    if not isinstance(draft, Network):
        raise LongreachError(f"draft must be 'ngram' or a model, got {draft!r:.60}")
    if draft.spec.objective != "ar" or draft.device != network.device:
        raise LongreachError("a draft model must be autoregressive, and on its target's device")
    if draft.spec.vocab_size < limit:
        raise LongreachError(
            f"the draft model has {draft.spec.vocab_size} token ids, and its target {limit}"
        )


def check_request(
    spec: ModelSpec, max_context: int, prompt: Sequence[int], sampling: Sampling, resumed: int = 0
) -> None:
    _check_prompt(spec, prompt)
    if resumed + len(prompt) + sampling.max_tokens > max_context:
        raise LongreachError(
            f"{resumed + len(prompt):,} prompt tokens and max_tokens {sampling.max_tokens:,} "
            f"exceed the context limit of {max_context:,}"
        )
    if spec.objective == "ar":
        for name in ("steps", "unmasking", "threshold"):
            if getattr(sampling, name) != Sampling.model_fields[name].default:
                raise LongreachError(f"{name} is for diffusion models; this one is autoregressive")
        return
    if sampling.prompt_logprobs is not None:
        raise LongreachError("a diffusion model has no exact log-probabilities for a prompt")
    if (sampling.steps or 1) > spec.block_size:
        raise LongreachError(f"steps is {sampling.steps}, but a block has {spec.block_size} tokens")
    if sampling.unmasking == "threshold" and sampling.steps:
        raise LongreachError("the threshold rule takes as many steps as it needs; leave steps out")
    if sampling.unmasking != "threshold" and sampling.threshold != Sampling().threshold:
        raise LongreachError("threshold needs the unmasking rule 'threshold'")


def _check_prompt(spec: ModelSpec, prompt: Sequence[int]) -> None:
    try:
        ids = np.asarray(prompt)
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise LongreachError(f"a prompt is a list of token ids, got {prompt!r:.60}")
    if not ids.size and spec.objective == "ar":
        raise LongreachError("the prompt is empty; an autoregressive model needs a token to follow")
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        if extreme == spec.mask_token_id:
            raise LongreachError(f"the prompt holds the mask token, {extreme}")
        if not 0 <= extreme < spec.vocab_size:
            raise LongreachError(
                f"token id {extreme} is outside the vocabulary of {spec.vocab_size}"
            )
