"""Opens a saved model, ours or another library's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from longreach.api.model import Model
from longreach.interop.loading import load_network
from longreach.text import Tokenizer


def load(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    *,
    revision: str | None = None,
    tokenizer: str | Path | Tokenizer | None = None,
    config: Mapping[str, Any] | None = None,
    ntk_factor: float | None = None,
) -> Model:
    """The model in a run folder, a saved model's folder or a hub repository.

    `dtype` defaults to the stored type, and on a CPU to at least float32. `revision` is a branch,
    tag or commit, and may also be written `name@revision`. `tokenizer` replaces the model's own,
    and `config` some keys of its config.json. `ntk_factor` stretches RoPE's context.
    """
    network, chosen = load_network(
        source,
        device,
        dtype,
        revision=revision,
        tokenizer=tokenizer,
        config=config,
        ntk_factor=ntk_factor,
    )
    return Model(network, chosen).eval()
