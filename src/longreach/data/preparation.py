"""Tokenises a source into a corpus, with a named tokenizer or a BPE learnt from the text."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from longreach.data.corpus import Corpus, CorpusWriter
from longreach.data.documents import Passage, Reading, read_items, refuse_idle_field
from longreach.data.fields import Dialogue
from longreach.data.stored import new_folder
from longreach.errors import LongreachError
from longreach.text import (
    BadConversation,
    ByteTokenizer,
    SubwordTokenizer,
    Tokenizer,
    encode_conversations,
    load_tokenizer,
)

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
    max_documents: int | None = None,
    progress: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Write the corpus of `source` to `folder`, which appears whole or not at all.

    With `max_tokens`, reading stops after the passage or conversation that reaches that count.
    """
    reading = Reading(**{name: getattr(reading, name, None) for name in Reading.model_fields})
    refuse_idle_field(source, reading)
    with new_folder(folder) as partial:
        writer = CorpusWriter(partial, tokenizer)
        items = _first(read_items(source, reading), max_documents)
        items = _only_conversations(source, items) if reading.loss_on == "assistant" else items
        _write(source, items, writer, tokenizer, reading, max_tokens, progress)
        writer.finish(str(source), reading.model_dump(mode="json", exclude_none=True))
    return Corpus(folder)


def fingerprint_of(
    source: str, tokenizer: Tokenizer, reading: Reading, max_tokens: int | None
) -> str:
    """That of the corpus which `prepare` would write."""
    writer = CorpusWriter(None, tokenizer)
    _write(source, read_items(source, reading), writer, tokenizer, reading, max_tokens)
    return writer.fingerprint


def _only_conversations(
    source: str | Path, items: Iterable[Passage | Dialogue]
) -> Iterator[Dialogue]:
    for item in items:
        if not isinstance(item, Dialogue):
            raise no_replies(source)
        yield item


def no_replies(source: str | Path) -> LongreachError:
    return LongreachError(
        f"data.loss_on (--loss-on) 'assistant' would have no effect: {source} is text, all of "
        "which is scored even if it is templated; give conversations as messages"
    )


def _first(
    items: Iterable[Passage | Dialogue], documents: int | None
) -> Iterator[Passage | Dialogue]:
    count = 0
    for item in items:
        yield item
        if (count := count + (isinstance(item, Dialogue) or item.last)) == documents:
            return


def _write(
    source: str | Path,
    items: Iterable[Passage | Dialogue],
    writer: CorpusWriter,
    tokenizer: Tokenizer,
    reading: Reading,
    max_tokens: int | None = None,
    progress: Callable[[int], None] = lambda tokens: None,
) -> None:
    limit, skipped = max_tokens or math.inf, 0
    passages = _PassageEncoder(source, tokenizer, reading.special_tokens)
    for group in _groups(items):
        if isinstance(group[0], Dialogue):
            for ids, scored, size in _conversations(group, tokenizer, reading):
                if not scored[1:].any():
                    skipped += 1
                elif writer.tokens < limit:
                    writer.add_conversation(ids, scored, size)
        else:
            for (text, last), ids in zip(group, passages(group), strict=True):
                if writer.tokens < limit:
                    writer.add(ids, len(text.encode()), last or writer.tokens + len(ids) >= limit)
        writer.flush()
        progress(writer.tokens)
        if writer.tokens >= limit:
            _log.warning("%s: stopped reading at %s tokens", source, f"{writer.tokens:,}")
            break
    if not writer.tokens:
        raise LongreachError(
            f"{source}: none of its {skipped:,} conversations has a reply to learn"
        )
    if skipped:
        _log.warning("%s: skipped %d conversations that have no reply to learn", source, skipped)


def _groups(items: Iterable[Passage | Dialogue]) -> Iterator[list[Any]]:
    """As much as a subword tokenizer spreads over all cores at once."""
    group, size = [], 0
    for item in items:
        group.append(item)
        size += len(item.text)
        if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_PASSAGES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _conversations(
    group: list[Dialogue], tokenizer: Tokenizer, reading: Reading
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """The ids of each, whether the loss counts them, and the bytes of its text."""
    special, everything = bool(reading.special_tokens), reading.loss_on == "all"
    conversations = [dialogue.conversation for dialogue in group]
    try:
        encoded = encode_conversations(
            tokenizer, conversations, special=special, everything=everything
        )
    except BadConversation as error:
        raise LongreachError(f"{group[error.index].place}: {error}") from None
    for dialogue, (ids, scored) in zip(group, encoded, strict=True):
        if tokenizer.template is None and tokenizer.eos_id is not None:
            # Nothing in a transcript ends the last reply.
            ids, scored = [*ids, tokenizer.eos_id], np.append(scored, scored[-1])
        if not everything:
            scored = _taught(dialogue, scored)
        yield np.array(ids, np.uint32), scored, max(len(dialogue.text.encode()), 1)


def _taught(dialogue: Dialogue, assistant: np.ndarray) -> np.ndarray:
    """The assistant's tokens, without the replies that are empty or have the weight 0."""
    if all(dialogue.taught) or not any(dialogue.taught):
        return assistant & any(dialogue.taught)
    replies = (np.diff(assistant, prepend=False) & assistant).cumsum()
    if replies[-1] != len(dialogue.taught):
        raise LongreachError(
            f"{dialogue.place}: some replies are empty or have the weight 0, and the chat template "
            "does not write each as one stretch of tokens that could be left out"
        )
    return assistant & np.array(dialogue.taught)[replies - 1]


class _PassageEncoder:
    """Encodes a source's passages in turn. With `special` open, a special token gets a notice."""

    def __init__(self, source: str | Path, tokenizer: Tokenizer, special: bool | None) -> None:
        self._source, self._tokenizer, self._special = source, tokenizer, special
        self._lead = ""

    def __call__(self, group: list[Passage]) -> Iterator[np.ndarray]:
        tokenizer, leads = self._tokenizer, []
        for text, last in group:
            leads.append(self._lead)
            self._lead = "" if last else text[-_LEAD_CHARACTERS:]
            if self._special is None and (found := tokenizer.specials.pattern.search(text)):
                self._special = False
                _log.warning(
                    "%s: %r is read as plain text; if the text is already templated, set "
                    "data.special_tokens=true (--special-tokens in prepare)",
                    self._source,
                    found[0],
                )
        encoded = _encode(leads, [text for text, _ in group], tokenizer, bool(self._special))
        prefix = list(tokenizer.prefix_ids)
        for lead, (_, last), ids in zip(leads, group, encoded, strict=True):
            # Every document gets these two anyway.
            if self._special and not lead and ids[: len(prefix)].tolist() == prefix:
                ids = ids[len(prefix) :]
            if self._special and last and ids[-1:].tolist() == [tokenizer.eos_id]:
                ids = ids[:-1]
            yield ids


def _encode(
    leads: list[str], texts: list[str], tokenizer: Tokenizer, special: bool
) -> Iterator[np.ndarray]:
    """The ids of each text, as encoded after its lead: the end of the passage before it.

    Some tokenizers mark the start of a text, and a passage from mid-document must not get the mark.
    """
    if isinstance(tokenizer, ByteTokenizer) and not special:
        yield from (np.frombuffer(text.encode(), np.uint8) for text in texts)
        return
    joined = tokenizer.encode_batch(
        [lead + text for lead, text in zip(leads, texts, strict=True)], special=special
    )
    for lead, text, ids in zip(leads, texts, joined, strict=True):
        before = tokenizer.encode(lead, special=special) if lead else []
        apart = ids[: len(before)] == before
        own = ids[len(before) :] if apart else tokenizer.encode_after(text, special=special)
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
        return _with_end_of_text(tokenizer)
    return tokenizer


def _learn_bpe(size: int, sources: Sequence[tuple[str, Reading]]) -> Tokenizer:
    """A byte-level BPE of at most `size` tokens, which encodes any text without loss."""

    def sample() -> Iterator[str]:
        for source, reading in sources:
            seen = 0
            for item in read_items(source, reading):
                yield item.text
                if (seen := seen + len(item.text)) >= _LEARNT_CHARACTERS // len(sources):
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
    return SubwordTokenizer(backend, backend.token_to_id(END_OF_TEXT))


def _with_end_of_text(tokenizer: SubwordTokenizer) -> Tokenizer:
    backend = tokenizer.backend
    backend.add_special_tokens([END_OF_TEXT])
    ended = SubwordTokenizer(backend, backend.token_to_id(END_OF_TEXT), tokenizer.named)
    ended.template, ended.defaults = tokenizer.template, tokenizer.defaults
    ended.stop_ids |= tokenizer.stop_ids
    return ended
