"""What every tokenizer offers, the one that reads bytes, and the defaults saved beside them."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.text.chat import PLAIN_STOPS, ChatTemplate, checked_messages, plain_transcript


class Tokenizer(ABC):
    """Has ids below `size`. A model's vocabulary may be larger, as with a mask token.

    A document begins with `prefix_ids` and ends with `eos_id`. Any of `stop_ids` ends a
    generation, and `defaults` has the sampling settings that the checkpoint recommends.
    `named` spells special tokens by role, as in {"bos_token": "<s>"}.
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

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of plain text: spellings of special tokens stay text, and none is added."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens and ids that the tokenizer lacks."""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that a generation continues: `prefix_ids` once, then the text.

        The prompt is the caller's own, so a special token spelled in it is that token. An empty
        prompt is the start of a document.
        """
        ids = self._encode_marked_up(text)
        if tuple(ids[: len(self.prefix_ids)]) != self.prefix_ids:
            ids = [*self.prefix_ids, *ids]
        if ids:
            return ids
        start = self.bos_id if self.eos_id is None else self.eos_id
        if start is None:
            raise LongreachError("the prompt is empty, and no token of this model starts a text")
        return [start]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], reply: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of a conversation, then with `reply` the opening of the assistant's turn.

        Special tokens spelled inside a message stay text. `variables`, such as `tools`, go to the
        template. Without a template the conversation is a plain transcript; see `chat_stops`.
        """
        checked = checked_messages(messages)
        if self.template is None:
            return [*self.prefix_ids, *self.encode(plain_transcript(checked, reply))]
        return self._encode_templated(self.template, {"messages": checked, **variables}, reply)

    def reply_text(self, text: str, ids: Sequence[int]) -> str:
        """The start of a reply as a message: a space that only joins it to the template is cut."""
        own = self.template is not None and self.decode(ids).startswith(" ")
        return text if own else text.removeprefix(" ")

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
        generation = _generation_config(self.defaults, self.bos_id, self.stop_ids)
        files = self._files() | {"generation_config.json": json.dumps(generation, indent=1)}
        for name, text in files.items():
            (folder / name).write_text(text + "\n", encoding="utf-8")

    def _files(self) -> dict[str, str]:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self.named,
            **({"chat_template": self.template.source} if self.template else {}),
        }
        return {
            "tokenizer.json": self.backend.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=1),
        }

    def _encode_marked_up(self, text: str) -> list[int]:
        return self.encode(text)

    def _encode_templated(
        self, template: ChatTemplate, variables: dict[str, Any], reply: bool
    ) -> list[int]:
        return self.encode(template.render(variables, reply))


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and with `end_of_text` the id 256 for the end of a document."""

    END = "<|endoftext|>"

    def __init__(self, end_of_text: bool = True) -> None:
        super().__init__(256 if end_of_text else None)
        self.size = 256 + end_of_text
        if end_of_text:
            self.named = {"eos_token": self.END, "pad_token": self.END}

    def encode(self, text: str) -> list[int]:
        return list(utf8(text))

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if 0 <= i < 256).decode(errors="replace")

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:  # type: ignore[override]
        """The same ids in Hugging Face's format: byte-level BPE with no merges."""
        # That format spells printable bytes as themselves, and the others from U+0100 on.
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        others = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
        vocabulary = {chr(i) if chr(i) in alphabet else next(others): i for i in range(256)}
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


class GenerationConfig(Record):
    """generation_config.json: the sampling that a checkpoint recommends, and its end ids."""

    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: PositiveFloat | None = None
    max_new_tokens: PositiveInt | None = None
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None

    @classmethod
    def read(cls, data: Mapping[str, Any], where: str) -> "GenerationConfig":
        """The keys of `data` that Longreach uses; the rest are for other decoding methods."""
        used = {key: value for key, value in data.items() if key in cls.model_fields}
        return cls.parse(used, lambda place: f"{where}: {place[0]}")

    @property
    def end_ids(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []

    @property
    def defaults(self) -> dict[str, Any]:
        """Keyword arguments for `Model.generate`: only those that the file sets."""
        sampling = {
            "temperature": self.temperature,
            "top_k": self.top_k if (self.top_k or 0) > 0 else None,
            "top_p": self.top_p,
            "min_p": self.min_p,
        }
        greedy = self.do_sample is False or self.temperature == 0
        settings = {
            **({"temperature": 0.0} if greedy else sampling),
            "repetition_penalty": None if self.repetition_penalty == 1 else self.repetition_penalty,
            "max_tokens": self.max_new_tokens,
        }
        return {name: value for name, value in settings.items() if value is not None}


def _generation_config(
    defaults: Mapping[str, Any], bos_id: int | None, stop_ids: Collection[int]
) -> dict[str, Any]:
    """The file's contents, from which `GenerationConfig` reads the same values back."""
    config = {"max_new_tokens" if k == "max_tokens" else k: v for k, v in defaults.items()}
    if config.get("temperature") == 0:
        del config["temperature"]
        config["do_sample"] = False
    elif config.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        config["do_sample"] = True
    return config | {"bos_token_id": bos_id, "eos_token_id": sorted(stop_ids) or None}
