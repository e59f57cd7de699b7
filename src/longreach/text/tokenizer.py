"""What every tokenizer offers, and the one that reads bytes."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import tokenizers

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.text.chat import PLAIN_STOPS, Chat
from longreach.text.defaults import generation_config
from longreach.text.special import SpecialTokens
from longreach.text.stream import Spelling, byte_letters
from longreach.text.template import ChatTemplate, Rendering, Span

# What a continuation is put after to find its tokens: the first that no token joins to it.
_LEADS = ("\U0010fffd", "0", ".", "a", "\n")
_LEAD_TOKENS = 8


class TooManyTokens(LongreachError):
    """A text is over its `limit`, and has at least `tokens`."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens, self.limit = max(tokens, limit + 1), limit

    def __str__(self) -> str:
        return f"the text has at least {self.tokens:,} tokens, over the limit of {self.limit:,}"


class Tokenizer(ABC):
    """Has ids below `size`. A model's vocabulary may be larger, as with a mask token.

    A document begins with `prefix_ids` and ends with `eos_id`. Any of `stop_ids` ends a
    generation, and `defaults` has the sampling settings that the checkpoint recommends.
    `named` spells special tokens by role, as in {"bos_token": "<s>"}. No token stands for more
    than `longest_token` characters.
    """

    size: int
    eos_id: int | None
    stop_ids: frozenset[int]
    defaults: dict[str, Any]
    backend: tokenizers.Tokenizer

    def __init__(self, eos_id: int | None) -> None:
        self.eos_id = eos_id
        self.bos_id: int | None = None
        self.named: dict[str, str] = {}
        self.prefix_ids: tuple[int, ...] = ()
        self.stop_ids = frozenset(() if eos_id is None else [eos_id])
        self.defaults = {}
        self.template: ChatTemplate | None = None
        self.longest_token = 1

    @cached_property
    def specials(self) -> SpecialTokens:
        return SpecialTokens(self.backend)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of `specials.plain` would forget its switch.
        return {k: v for k, v in vars(self).items() if k not in ("specials", "spelling")}

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> list[list[int]]: ...

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """The ids of plain text, with none added.

        Spellings of special tokens stay text, and with `special` are those tokens.
        """
        return self.encode_batch([text], special=special)[0]

    def spells_special(self, text: str) -> bool:
        """Whether `text` holds a special token's spelling. It costs far less than encoding."""
        return self.specials.pattern.search(text) is not None

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens and ids that the tokenizer lacks."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int], after: Sequence[int] = ()) -> bytes:
        """What `ids` add to the text of the tokens `after` which they stand."""
        return self.spelling.join(map(int, ids), self.spelling.opens_after(after))[0]

    def encode_prompt(self, text: str, *, limit: int | None = None) -> list[int]:
        """The ids that a generation continues: `prefix_ids` once, then the text.

        The prompt is the caller's own, so a special token spelled in it is that token. An empty
        prompt is the start of a document. More than `limit` tokens raise `TooManyTokens`, at a
        cost that depends on the limit and not on the text.
        """
        self._refuse_overlong(text, limit)
        ids = self.encode_opening(text) or [self._start_id]
        if limit is not None and len(ids) > limit:
            raise TooManyTokens(len(ids), limit)
        return ids

    def encode_opening(self, text: str) -> list[int]:
        """As `encode_prompt`, but nothing stands in for an empty text."""
        ids = self.encode(text, special=True)
        begun = tuple(ids[: len(self.prefix_ids)]) == self.prefix_ids
        return ids if begun else [*self.prefix_ids, *ids]

    def prompt_offsets(self, text: str) -> list[int]:
        """Where in `text` each of `encode_prompt`'s ids starts, in characters."""
        ids = self.encode_prompt(text)
        [encoding] = self.backend.encode_batch([text], add_special_tokens=False)
        # Some tokenizers leave a token's leading spaces out of its span, but never its end.
        ends = [0, *(end for _, end in encoding.offsets)]
        starts = [min(start, end) for (start, _), end in zip(encoding.offsets, ends, strict=False)]
        return [0] * (len(ids) - len(starts)) + starts

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The tokens of the joined text, parted by `split_joined`. The first part is a prompt."""
        own, joined = map(self.encode_opening, (context, context + continuation))
        given, rest = split_joined(own, joined, continuation)
        return given or [self._start_id], rest

    def encode_after(
        self, text: str, before: Sequence[int] = (), *, special: bool = True
    ) -> list[int]:
        """The ids of `text` in mid-document, after tokens that cannot change.

        They are those of the joined text, if `before` is known and no token spans the join.
        Otherwise a token starts at the join. Either way, nothing marks the start of a text.
        """
        last, names = [int(token) for token in before[-_LEAD_TOKENS:]], self.specials.names
        lead = "".join(
            "".join(map(names.__getitem__, run)) if named else self.decode(run)
            for named, run in groupby(last, names.__contains__)
            if special or not named
        )
        others = _LEADS if self.spelling.marks_start else ("",)
        for start in (lead, *others) if lead else others:
            own, joined = self.encode_batch([start, start + text], special=special)
            if joined[: len(own)] == own:
                return joined[len(own) :]
        raise LongreachError(f"this tokenizer cannot start a token at {text!r:.40} in mid-text")

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        reply: bool = True,
        *,
        special: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The ids of a conversation, then with `reply` the opening of the assistant's turn.

        `variables` are `tools`, `add_generation_prompt`, `continue_final_message`, and the
        template's own, bare or in `chat_template_kwargs`. One that would have no effect is refused.
        Special tokens spelled inside a message stay text, unless `special`. Without a template the
        conversation is a transcript; see `chat_stops`.
        """
        rendering = self.render(Chat.of(messages, reply, variables), special=special)
        return self.encode_rendered([rendering], special=special)[0][0]

    def render(self, chat: Chat, *, special: bool = False, limit: int | None = None) -> Rendering:
        enough = None if limit is None else limit * self.longest_token
        rendering = chat.render(self.template, self.named, enough)
        self._refuse_overlong(rendering.text, limit)
        if self.template and not special:
            rendering = chat.render_quoting(self.template, self.named, self.specials) or rendering
            if rendering.quoted:
                self._refuse_overlong(rendering.text, limit)
        utf8(rendering.text)
        return rendering

    def encode_rendered(
        self, renderings: Sequence[Rendering], *, special: bool = False
    ) -> list[tuple[list[int], list[Span]]]:
        """Each conversation's ids, and their places in its text."""
        if self.template and not special:
            return self.specials.encode_quoting(renderings)
        reader = self.backend if special else self.specials.plain
        encodings = reader.encode_batch([r.text for r in renderings], add_special_tokens=False)
        prefix = () if self.template else self.prefix_ids
        return [([*prefix, *e.ids], [(0, 0)] * len(prefix) + e.offsets) for e in encodings]

    @property
    def chat_stops(self) -> tuple[str, ...]:
        """Strings that end a reply, beside `stop_ids`."""
        return PLAIN_STOPS if self.template is None else ()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that turn every document into the same ids."""
        parts = json.loads(self.backend.to_str())
        rules = [parts[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        described = json.dumps([rules, self.prefix_ids, self.eos_id], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def save(self, folder: str | Path) -> None:
        """Write the files that `load_tokenizer` and transformers read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        generation = generation_config(self.defaults, self.bos_id, self.stop_ids)
        files = self._files() | {"generation_config.json": json.dumps(generation, indent=1)}
        for name, text in files.items():
            (folder / name).write_text(text + "\n", encoding="utf-8")

    def _files(self) -> dict[str, str]:
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self.named,
        }
        if self.template and self.template.tool_source:
            sources = {"default": self.template.source, "tool_use": self.template.tool_source}
            settings["chat_template"] = [{"name": k, "template": v} for k, v in sources.items()]
        elif self.template:
            settings["chat_template"] = self.template.source
        return {
            "tokenizer.json": self.backend.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=1),
        }

    @property
    def _start_id(self) -> int:
        start = self.bos_id if self.eos_id is None else self.eos_id
        if start is None:
            raise LongreachError("the prompt is empty, and no token of this model starts a text")
        return start

    def _refuse_overlong(self, text: str, limit: int | None) -> None:
        """Lets through only what costs a few times `limit` tokens to encode."""
        if limit is None or not isinstance(text, str) or len(text) <= 8 * limit:
            return
        # Characters that a tokenizer would drop count too.
        if len(text) > limit * self.longest_token:
            raise TooManyTokens(len(text) // self.longest_token, limit)
        utf8(text)
        # A piece has 256 tokens or more and a cut adds a few, so cuts never double the count.
        size, count = 256 * self.longest_token, 0
        for start in range(0, len(text), size):
            count += len(self.encode(text[start : start + size], special=True))
            if count > 2 * limit:
                raise TooManyTokens(count // 2, limit)


def split_joined(
    context: list[int], joined: list[int], continuation: str
) -> tuple[list[int], list[int]]:
    """The joined text's tokens, parted at the first that the context alone does not have.

    So a token that spans the join belongs to the continuation.
    """
    shared = shared_length(context, joined)
    if continuation and shared == len(joined):
        raise LongreachError(f"the tokenizer drops the continuation {continuation!r:.60}")
    return joined[:shared], joined[shared:]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their common start."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and with `end_of_text` the id 256 for the end of a document."""

    END = "<|endoftext|>"

    def __init__(self, end_of_text: bool = True) -> None:
        super().__init__(256 if end_of_text else None)
        self.size = 256 + end_of_text
        if end_of_text:
            self.named = {"eos_token": self.END, "pad_token": self.END}
            self.longest_token = len(self.END)

    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
        if not special or self.eos_id is None:
            return [list(utf8(text)) for text in texts]
        parted = (utf8(text).split(self.END.encode()) for text in texts)
        return [list(chain(*((*part, 256) for part in parts)))[:-1] for parts in parted]

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:  # type: ignore[override]
        """The same ids in Hugging Face's format: byte-level BPE with no merges."""
        vocabulary = {letter: byte for byte, letter in enumerate(byte_letters())}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )
        backend.decoder = tokenizers.decoders.ByteLevel()
        if self.eos_id is not None:
            backend.add_special_tokens([self.END])
        return backend


def byte_tokenizer(spec: ModelSpec) -> ByteTokenizer:
    """The byte tokenizer, with an end-of-text id if the vocabulary has room for one."""
    return ByteTokenizer(end_of_text=spec.output_vocab_size > 256)


def utf8(text: str) -> bytes:
    """The bytes of `text`, or a clear error if it is no valid text."""
    if not isinstance(text, str):
        raise LongreachError(f"expected text, got {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise LongreachError(
            f"the text is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}, left by a cut emoji or by bytes that are not UTF-8"
        ) from None
