"""transformers' `generate` for block diffusion, whose loop is Longreach's engine."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from longreach.api.generation import collect
from longreach.engine import Engine, Sampling
from longreach.errors import LongreachError
from longreach.network import Network

_DEFAULT_NEW_TOKENS = 20  # As in transformers.
# Settings that would change the output, and are refused unless they are off or at their neutral 1.
_UNSUPPORTED = """
    bad_words_ids begin_suppress_tokens encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id max_time min_length
    no_repeat_ngram_size return_dict_in_generate sequence_bias stop_strings suppress_tokens
    token_healing top_h watermarking_config
"""
_UNSUPPORTED_FACTORS = "encoder_repetition_penalty guidance_scale num_beams typical_p"


def generate_by_blocks(
    network: Network,
    defaults: GenerationConfig,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The prompts followed by their continuations. `kwargs` are those of a `GenerationConfig`,
    and `steps`, `unmasking` and `threshold`."""
    ids = input_ids if inputs is None else inputs
    if ids is None:
        raise LongreachError("generate needs input_ids")
    config = deepcopy(generation_config or defaults)
    own = config.update(**kwargs)
    for names, neutral in (_UNSUPPORTED, 0), (_UNSUPPORTED_FACTORS, 1):
        for name in names.split():
            if getattr(config, name) not in (None, neutral, []):
                raise LongreachError(f"a diffusion model cannot generate with {name}")
    end = config.eos_token_id if config.eos_token_id is not None else defaults.eos_token_id
    ends = [end] if isinstance(end, int) else end or []
    room = config.max_length - ids.shape[1] if config.max_length else _DEFAULT_NEW_TOKENS
    settings = {"max_tokens": config.max_new_tokens or room, "temperature": 0}
    settings |= {
        "repetition_penalty": config.repetition_penalty,
        "min_tokens": config.min_new_tokens,
    }
    if config.do_sample:
        settings |= {n: getattr(config, n) for n in ("temperature", "top_k", "top_p", "min_p")}
    sampling = Sampling.parse({k: v for k, v in (settings | own).items() if v is not None})
    # The engine leaves a stop token out, so the first of them stands for whichever came.
    sampling = sampling.replace(stop_token_ids=ends)

    mask = torch.ones_like(ids) if attention_mask is None else attention_mask
    ids, mask = (t.repeat_interleave(config.num_return_sequences or 1, 0) for t in (ids, mask))
    longest = ids.shape[1] + sampling.max_tokens
    engine = Engine(network, max_batch=len(ids), max_context=longest, snapshots=0)
    for row, present in zip(ids, mask.bool(), strict=True):
        engine.submit(row[present].tolist(), sampling)
    rows = [
        ids.new_tensor(done.token_ids + ends[:1] * (done.finish == "stop"))
        for done in collect(engine.drain(), len(ids))
    ]
    padding = next(i for i in (config.pad_token_id, *ends, 0) if i is not None)
    return torch.cat([ids, torch.nn.utils.rnn.pad_sequence(rows, True, padding)], dim=1)
