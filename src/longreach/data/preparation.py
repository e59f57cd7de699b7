"""Tokenises a source into a corpus, with a named tokenizer or a BPE learnt from the text."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from longreach.data.corpus import Corpus, CorpusWriter
from longreach.data.documents import Passage, Reading, read_passages
from longreach.data.stored import new_folder
from longreach.errors import LongreachError
from longreach.text import ByteTokenizer, SubwordTokenizer, Tokenizer, load_tokenizer

END_OF_TEXT = "<|endoftext|>"
_FEWEST_TOKENS = 257  # Every byte, and the end of a text.
_LEARNT_CHARACTERS = 10**9
_GROUP_CHARACTERS = 1 << 21
_GROUP_PASSAGES = 1 << 13
_LEAD_CHARACTERS = 64

_log = logging.getLogger("longreach")


def prepare(
    source: str | Path,
    folder: Path,
    tokenizer: Tokenizer,
    reading: Reading | None = None,
    *,
    max_tokens: int | None = None,
    progress: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Write the corpus of `source` to `folder`, which appears whole or not at all.

    With `max_tokens`, reading stops after the passage that reaches that count.
    """
    with new_folder(folder) as partial:
        writer = CorpusWriter(partial, tokenizer)
        for group in _tokenised(read_passages(source, reading), tokenizer):
            for passage, ids in group:
                full = max_tokens is not None and writer.tokens + len(ids) >= max_tokens
                writer.add(ids, len(passage.text.encode()), passage.last or full)
                if full:
                    break
            writer.flush()
            progress(writer.tokens)
            if full:
                _log.warning("%s: stopped reading at %s tokens", source, f"{writer.tokens:,}")
                break
        writer.finish(str(source))
    return Corpus(folder)


def _tokenised(
    passages: Iterable[Passage], tokenizer: Tokenizer
) -> Iterator[list[tuple[Passage, np.ndarray]]]:
    """Groups of passages with their ids. A subword tokenizer spreads a group over all cores."""

    def encoded() -> list[tuple[Passage, np.ndarray]]:
        return list(zip(group, _encode(leads, [p.text for p in group], tokenizer), strict=True))

    group: list[Passage] = []
    leads: list[str] = []
    lead, size = "", 0
    for passage in passages:
        group.append(passage)
        leads.append(lead)
        lead = "" if passage.last else passage.text[-_LEAD_CHARACTERS:]
        size += len(passage.text)
        if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_PASSAGES:
            yield encoded()
            group, leads, size = [], [], 0
    if group:
        yield encoded()


def _encode(leads: list[str], texts: list[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The ids of each text, as encoded after its lead: the end of the passage before it.

    Some tokenizers mark the start of a text, and a passage from mid-document must not get the mark.
    """
    if isinstance(tokenizer, ByteTokenizer):
        yield from (np.frombuffer(text.encode(), np.uint8) for text in texts)
        return
    joined = tokenizer.encode_batch([lead + text for lead, text in zip(leads, texts, strict=True)])
    for lead, text, ids in zip(leads, texts, joined, strict=True):
        before = tokenizer.encode(lead) if lead else []
        apart = ids[: len(before)] == before
        own = ids[len(before) :] if apart else tokenizer.encode_after(text, special=False)
        yield np.array(own, np.uint32)


def tokenizer_for(
    name: str,
    source: str | Path,
    reading: Reading | None = None,
    others: Sequence[tuple[str, Reading]] = (),
) -> Tokenizer:
    """`bpe:N` learns N tokens from `source` and `others`; other names go to `load_tokenizer`."""
    if name.partition(":")[0] == "bpe" and not Path(name).exists():
        size = name.partition(":")[2]
        if not size.isdecimal() or not _FEWEST_TOKENS <= int(size) <= 1 << 24:
            raise LongreachError(
                f"tokenizer {name!r} needs a size from {_FEWEST_TOKENS} up, as in bpe:8192"
            )
        return _learn_bpe(int(size), [(str(source), reading or Reading()), *others])
    tokenizer = load_tokenizer(name)
    if tokenizer.eos_id is None and isinstance(tokenizer, SubwordTokenizer):
        _log.warning("%s names no end-of-text token, so %s ends documents", name, END_OF_TEXT)
        return _with_end_of_text(tokenizer.backend)
    return tokenizer


def _learn_bpe(size: int, sources: Sequence[tuple[str, Reading]]) -> Tokenizer:
    """A byte-level BPE of at most `size` tokens, which encodes any text without loss."""

    def sample() -> Iterator[str]:
        for source, reading in sources:
            seen = 0
            for text, _ in read_passages(source, reading):
                yield text
                if (seen := seen + len(text)) >= _LEARNT_CHARACTERS // len(sources):
                    _log.warning("%s: the BPE saw the first %s characters", source, f"{seen:,}")
                    break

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
        _log.warning("the text gives only %d of %d tokens", backend.get_vocab_size(), size)
    return _with_end_of_text(backend)


def _with_end_of_text(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([END_OF_TEXT])
    return SubwordTokenizer(backend, backend.token_to_id(END_OF_TEXT))
