"""The tokenizer that a corpus is prepared with: a named one, or a BPE learnt from the text."""

import logging
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from longreach.data.documents import Reading, read_passages
from longreach.errors import LongreachError
from longreach.text import SubwordTokenizer, Tokenizer, load_tokenizer

END_OF_TEXT = "<|endoftext|>"
_FEWEST_TOKENS = 257  # Every byte, and the end of a text.
_LEARNT_CHARACTERS = 10**9

_log = logging.getLogger("longreach")


def tokenizer_for(name: str, source: str | Path, reading: Reading | None = None) -> Tokenizer:
    """`bpe:N` learns N tokens from `source`; any other name is as for `load_tokenizer`."""
    if name.partition(":")[0] == "bpe" and not Path(name).exists():
        size = name.partition(":")[2]
        if not size.isdecimal() or not _FEWEST_TOKENS <= int(size) <= 1 << 24:
            raise LongreachError(
                f"tokenizer {name!r} needs a size from {_FEWEST_TOKENS} up, as in bpe:8192"
            )
        return learn_bpe(int(size), source, reading)
    tokenizer = load_tokenizer(name)
    if tokenizer.eos_id is None and isinstance(tokenizer, SubwordTokenizer):
        _log.warning("%s names no end-of-text token, so %s ends documents", name, END_OF_TEXT)
        return _with_end_of_text(tokenizer.backend)
    return tokenizer


def learn_bpe(size: int, source: str | Path, reading: Reading | None = None) -> Tokenizer:
    """A byte-level BPE of at most `size` tokens, which encodes any text without loss."""

    def sample() -> Iterator[str]:
        seen = 0
        for text, _ in read_passages(source, reading):
            yield text
            if (seen := seen + len(text)) >= _LEARNT_CHARACTERS:
                _log.warning("learnt the BPE from the first %s characters", f"{seen:,}")
                return

    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample(), trainer)
    if backend.get_vocab_size() < size:
        _log.warning("%s gives only %d of %d tokens", source, backend.get_vocab_size(), size)
    return _with_end_of_text(backend)


def _with_end_of_text(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([END_OF_TEXT])
    return SubwordTokenizer(backend, backend.token_to_id(END_OF_TEXT))
