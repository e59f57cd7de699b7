"""transformers' Mambas on a CPU, at the work that `bench.cpu` times for ours."""

from statistics import median

import torch
from torch import Tensor

from longreach.bench.peers import transformers_model
from longreach.bench.timing import seconds
from longreach.spec import ModelSpec

_DECODED_TOKENS = 8
_CPU = torch.device("cpu")


def peer_speeds(spec: ModelSpec, prompt: Tensor, document: Tensor) -> dict[str, float]:
    """Tokens a second for each kind of work, given ids (1, length) to prefill and to train on.

    At the default shapes a pass takes up to minutes, so prefill and training are timed once, with
    no warm-up.
    """
    model, cache = transformers_model(spec).eval(), None

    @torch.no_grad()
    def feed(ids: Tensor) -> None:
        nonlocal cache
        output = model(ids, cache_params=cache, use_cache=True, logits_to_keep=1)
        cache = output.cache_params
        output.logits.argmax(-1)

    prefill = seconds(lambda: feed(prompt), _CPU)
    decode = median(seconds(lambda: feed(prompt[:, :1]), _CPU) for _ in range(_DECODED_TOKENS))

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(document, labels=document, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    train = seconds(step, _CPU)
    return {
        "prefill": prompt.numel() / prefill,
        "decode": 1 / decode,
        "train": document.numel() / train,
    }
