"""Opens a saved model, ours or another library's."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from longreach.api.model import Model
from longreach.checkpoint.weights import read_network
from longreach.errors import LongreachError
from longreach.interop.registry import identify
from longreach.ops.placement import resolve_device, resolve_dtype
from longreach.source import Source, open_source
from longreach.spec.model import ModelSpec
from longreach.text import SubwordTokenizer, Tokenizer, byte_tokenizer, load_tokenizer
from longreach.text.files import TOKENIZER, MissingTokenizer, read_tokenizer

# Vocabularies that can only be meant for bytes, with some special tokens or padding.
_BYTE_SIZED = range(256, 513)


def load(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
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
    device = resolve_device(device)
    dtype = None if dtype is None else resolve_dtype(dtype, device)
    files = open_source(source, revision)
    spec, layout_of = identify(files, config)
    if ntk_factor is not None:
        spec = spec.with_ntk_factor(ntk_factor)
    if isinstance(tokenizer, str | Path):
        tokenizer = byte_tokenizer(spec) if tokenizer == "bytes" else load_tokenizer(tokenizer)
    tokenizer = tokenizer or _own_tokenizer(files, spec)
    if isinstance(tokenizer, SubwordTokenizer):
        # Some published tokenizers add a padding token that their model never got.
        ordinary = tokenizer.backend.get_vocab_size(with_added_tokens=False)
        if ordinary > spec.vocab_size:
            raise LongreachError(
                f"the tokenizer has {ordinary:,} tokens, but {files.label} has a vocabulary of "
                f"only {spec.vocab_size:,}"
            )
    return Model(read_network(files, spec, layout_of, device, dtype), tokenizer).eval()


def _own_tokenizer(files: Source, spec: ModelSpec) -> Tokenizer:
    if TOKENIZER in files.names:
        return read_tokenizer(files)
    if spec.vocab_size not in _BYTE_SIZED or "tokenizer_config.json" in files.names:
        return MissingTokenizer(files, spec.vocab_size)
    logging.getLogger("longreach").warning(
        "%s has no %s; text will be read as bytes", files.label, TOKENIZER
    )
    return byte_tokenizer(spec)
