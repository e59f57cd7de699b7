"""Opens the weights and the tokenizer of a saved model, ours or another library's."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longreach.checkpoint.adapters import with_adapters
from longreach.checkpoint.folder import CONFIG, stated_context
from longreach.checkpoint.pickled import Pickled
from longreach.checkpoint.weights import StoredWeights
from longreach.errors import LongreachError
from longreach.interop.families import identify
from longreach.interop.families.mamba_ssm import MAMBA_TOKENIZER, MambaSsm
from longreach.source import Source, open_source
from longreach.source.folder import PICKLE
from longreach.spec.model import ModelSpec
from longreach.text import (
    TOKENIZER,
    MissingTokenizer,
    SubwordTokenizer,
    Tokenizer,
    byte_tokenizer,
    load_tokenizer,
    read_tokenizer,
)

# Vocabularies that can only be meant for bytes, with some special tokens or padding.
_BYTE_SIZED = range(256, 513)


def open_model(
    source: str | Path | Source,
    *,
    revision: str | None = None,
    tokenizer: str | Path | Tokenizer | None = None,
    config: Mapping[str, Any] | None = None,
    ntk_factor: float | None = None,
    allow_pickle: bool = False,
) -> tuple[StoredWeights, Tokenizer]:
    """A model with its weights still on disk. `longreach.load` describes the arguments."""
    files = source if isinstance(source, Source) else open_source(source, revision)
    spec, table = identify(files, config)
    context = stated_context(files.json(CONFIG) | dict(config or {}))
    if ntk_factor is not None:
        spec, context = spec.with_ntk_factor(ntk_factor), None
    if PICKLE in files.names and not files.has_weights:
        if not allow_pickle:
            raise _pickle_refusal(files)
        files = Pickled(files)
    weights = with_adapters(StoredWeights(files, spec, table, context=context), identify)
    return weights, _choose_tokenizer(tokenizer, files, spec)


def _pickle_refusal(files: Source) -> LongreachError:
    arguments, flags, note = "allow_pickle=True", "--allow-pickle", ""
    if TOKENIZER not in files.names and MambaSsm.describes(files.json(CONFIG)):
        note = ", and there is no tokenizer"
        arguments += f', tokenizer="{MAMBA_TOKENIZER}"'
        flags += f" --tokenizer {MAMBA_TOKENIZER}"
    return LongreachError(
        f"{files.label}: {PICKLE} is a pickle, which is read only on request{note}. Pass "
        f"{arguments} to load(), or convert it once: longreach export {files.label} {flags} "
        "--out DIR"
    )


def _choose_tokenizer(
    given: str | Path | Tokenizer | None, files: Source, spec: ModelSpec
) -> Tokenizer:
    if isinstance(given, str | Path):
        given = byte_tokenizer(spec) if given == "bytes" else load_tokenizer(given)
    elif not isinstance(given, Tokenizer | None):
        raise LongreachError(
            "tokenizer must be a folder, a hub name or a Longreach model's tokenizer, got "
            f"{type(given).__module__}.{type(given).__name__}"
        )
    tokenizer = given or _own_tokenizer(files, spec)
    if isinstance(tokenizer, SubwordTokenizer):
        # Some published tokenizers add a padding token that their model never got.
        ordinary = tokenizer.backend.get_vocab_size(with_added_tokens=False)
        if spec.mask_id and tokenizer.size > spec.mask_id + 1:
            raise LongreachError(
                f"{files.label}: mask_token_id is {spec.mask_id:,}, but the mask must be the last "
                f"of the tokenizer's {tokenizer.size:,} ids"
            )
        if ordinary > spec.vocab_size:
            raise LongreachError(
                f"the tokenizer has {ordinary:,} tokens, but {files.label} has a vocabulary of "
                f"only {spec.vocab_size:,}"
            )
    return tokenizer


def _own_tokenizer(files: Source, spec: ModelSpec) -> Tokenizer:
    if TOKENIZER in files.names:
        return read_tokenizer(files)
    if spec.vocab_size not in _BYTE_SIZED or "tokenizer_config.json" in files.names:
        return MissingTokenizer(files, spec.vocab_size)
    logging.getLogger("longreach").warning(
        "%s has no %s; text will be read as bytes", files.label, TOKENIZER
    )
    return byte_tokenizer(spec)
