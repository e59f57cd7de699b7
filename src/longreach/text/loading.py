"""Reads a tokenizer, with its chat template and generation defaults, from a model's files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from tokenizers import processors

from longreach.errors import LongreachError
from longreach.source import Source, open_source
from longreach.source.folder import Folder
from longreach.text.chat import ChatTemplate
from longreach.text.subword import SubwordTokenizer
from longreach.text.tokenizer import ByteTokenizer, GenerationConfig, Tokenizer

TOKENIZER = "tokenizer.json"
# For a tokenizer.json that comes with no settings.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


def load_tokenizer(source: str | Path, revision: str | None = None) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a hub name."""
    if source == "bytes":
        return ByteTokenizer()
    path = Path(source).expanduser()
    if not path.is_file():
        if path.suffix == ".json":
            raise LongreachError(f"the file {source} does not exist")
        return read_tokenizer(open_source(source, revision))
    folder = Folder(path.parent)
    if path.name != TOKENIZER:
        # The settings beside it belong to some other tokenizer.
        folder.names = frozenset([path.name])
    return read_tokenizer(folder, path.name)


def read_tokenizer(source: Source, name: str = TOKENIZER) -> Tokenizer:
    text = source.text(name)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise LongreachError(
            f"{source.label}/{name} is not a tokenizer in Hugging Face's format: {error}"
        ) from None
    settings = source.json("special_tokens_map.json", required=False)
    settings |= source.json("tokenizer_config.json", required=False)
    generation = _generation(source)
    named = _named_tokens(backend, settings, generation)
    _mark_special(backend, [*named.values(), *_other_specials(settings)])
    if settings.get("add_bos_token") and "bos_token" in named:
        _begin_with(backend, named["bos_token"])
    eos_id = backend.token_to_id(named["eos_token"]) if "eos_token" in named else None
    subword = SubwordTokenizer(backend, eos_id, named)
    subword.template = _template(source, settings)
    tokenizer = _simplest(subword)
    tokenizer.stop_ids |= set(generation.end_ids)
    tokenizer.defaults = generation.defaults
    return tokenizer


class MissingTokenizer(Tokenizer):
    """For a checkpoint that has no tokenizer: ids work, and text gets an error that says why."""

    def __init__(self, source: Source, size: int) -> None:
        generation = _generation(source)
        super().__init__(next(iter(generation.end_ids), None))
        self.size, self._label = size, source.label
        self.stop_ids, self.defaults = frozenset(generation.end_ids), generation.defaults

    def _refuse(self) -> NoReturn:
        raise LongreachError(
            f"{self._label} has no {TOKENIZER}, so it cannot read or write text; put the model's "
            "own there, as written by transformers' `AutoTokenizer.save_pretrained`"
        )

    def encode(self, text: str) -> NoReturn:
        self._refuse()

    def decode(self, ids: Iterable[int]) -> NoReturn:
        self._refuse()

    @property
    def fingerprint(self) -> NoReturn:
        self._refuse()

    def _files(self) -> dict[str, str]:
        return {}


def _generation(source: Source) -> GenerationConfig:
    config = source.json("config.json", required=False)
    ids = {key: config.get(key) for key in ("bos_token_id", "eos_token_id")}
    given = source.json("generation_config.json", required=False)
    return GenerationConfig.read(
        ids | {key: value for key, value in given.items() if value is not None},
        f"{source.label}/{'generation_config.json' if given else 'config.json'}",
    )


def _spelling(token: object) -> str | None:
    """Settings give a token as its text, or as an object with `content`."""
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) and token else None


def _named_tokens(
    backend: tokenizers.Tokenizer, settings: dict[str, Any], generation: GenerationConfig
) -> dict[str, str]:
    """Special tokens by role: the settings', else those that the model's config gives by id."""
    added: dict[int | None, str] = {
        i: token.content for i, token in backend.get_added_tokens_decoder().items()
    }
    ends = [*map(added.get, generation.end_ids), *(t for t in _USUAL_ENDS if t in added.values())]
    named = {
        "bos_token": added.get(generation.bos_token_id),
        "eos_token": next(filter(None, ends), None),
    }
    for role, token in settings.items():
        spelling = _spelling(token)
        if role.endswith("_token") and spelling and backend.token_to_id(spelling) is not None:
            named[role] = spelling
    return {role: token for role, token in named.items() if token}


def _other_specials(settings: dict[str, Any]) -> list[str]:
    lists = [settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    tokens = [token for listed in lists if isinstance(listed, list) for token in listed]
    return [spelling for spelling in map(_spelling, tokens) if spelling]


def _mark_special(backend: tokenizers.Tokenizer, spellings: Iterable[str]) -> None:
    special = {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    backend.add_special_tokens(
        [s for s in spellings if s not in special and backend.token_to_id(s) is not None]
    )


def _begin_with(backend: tokenizers.Tokenizer, token: str) -> None:
    """Move `add_bos_token` of older settings into the tokenizer itself."""
    token_id = backend.token_to_id(token)
    if backend.encode("a").ids[:1] != [token_id]:
        first = processors.TemplateProcessing(single="bos $A", special_tokens=[
            {"id": "bos", "ids": [token_id], "tokens": [token]}
        ])  # fmt: skip
        backend.post_processor = first


def _simplest(tokenizer: SubwordTokenizer) -> Tokenizer:
    """A saved byte tokenizer comes back as one, which is many times faster."""
    # A template may spell the end-of-text token, which only a subword tokenizer reads.
    if tokenizer.size in (256, 257) and tokenizer.template is None:
        plain = ByteTokenizer(end_of_text=tokenizer.size == 257)
        if plain.fingerprint == tokenizer.fingerprint:
            return plain
    return tokenizer


def _template(source: Source, settings: dict[str, Any]) -> ChatTemplate | None:
    if "chat_template.jinja" in source.names:
        return ChatTemplate(source.text("chat_template.jinja"))
    template = settings.get("chat_template")
    if isinstance(template, list):
        by_name = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = by_name.get("default")
    return ChatTemplate(template) if isinstance(template, str) and template else None
