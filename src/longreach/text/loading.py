"""Reads a tokenizer, with its chat template and generation defaults, from a model's files."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from tokenizers import processors

from longreach.errors import LongreachError
from longreach.source import Source, open_source
from longreach.source.folder import Folder
from longreach.text.defaults import GenerationConfig
from longreach.text.subword import SubwordTokenizer
from longreach.text.template import ChatTemplate
from longreach.text.tokenizer import ByteTokenizer, Tokenizer

TOKENIZER = "tokenizer.json"
# For a tokenizer.json that comes with no settings.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(source: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a hub name."""
    if source == "bytes":
        return ByteTokenizer()
    path = Path(source).expanduser()
    if not path.is_file():
        if path.suffix == ".json":
            raise LongreachError(f"the file {source} does not exist")
        return read_tokenizer(open_source(source))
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
    _add_listed(backend, source, settings)
    _add_named(backend, source, settings)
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

    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> NoReturn:
        self._refuse()

    @property
    def backend(self) -> NoReturn:  # type: ignore[override]
        self._refuse()

    def _files(self) -> dict[str, str]:
        return {}


def _generation(source: Source) -> GenerationConfig:
    config = source.json("config.json", required=False)
    # A multimodal checkpoint has its ids among its text model's settings.
    text = nested if isinstance(nested := config.get("text_config"), dict) else {}
    stated = text | {key: value for key, value in config.items() if value is not None}
    ids = {key: stated.get(key) for key in ("bos_token_id", "eos_token_id")}
    given = source.json("generation_config.json", required=False)
    return GenerationConfig.read(
        ids | {key: value for key, value in given.items() if value is not None},
        f"{source.label}/{'generation_config.json' if given else 'config.json'}",
    )


def _spelling(token: object) -> str | None:
    """Settings give a token as its text, or as an object with `content`."""
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) and token else None


def _add_listed(backend: tokenizers.Tokenizer, source: Source, settings: dict[str, Any]) -> None:
    """Added tokens that tokenizer.json lacks or flags otherwise, as transformers adds them."""
    name, listed = "tokenizer_config.json", settings.get("added_tokens_decoder")
    if listed is None:
        name, special = "added_tokens.json", _all_specials(settings)
        listed = {
            index: {"content": text, "special": text in special, "normalized": text not in special}
            for text, index in source.json(name, required=False).items()
            if backend.token_to_id(text) is None
        }
    try:
        tokens = {
            int(index): tokenizers.AddedToken(
                token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token}
            )
            for index, token in listed.items()
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise LongreachError(f"{source.label}/{name} has a damaged list of added tokens") from None
    known = backend.get_added_tokens_decoder()
    new = {i: tokens[i] for i in sorted(tokens) if i not in known or known[i] != tokens[i]}
    backend.add_tokens(list(new.values()))
    for index, token in new.items():
        if (actual := backend.token_to_id(token.content)) != index:
            logging.getLogger("longreach").warning(
                "%s/%s lists %r as token %d, but it is %s, as in transformers",
                *(source.label, name, token.content, index, actual),
            )
            break


def _add_named(backend: tokenizers.Tokenizer, source: Source, settings: dict[str, Any]) -> None:
    """Special tokens that the settings only name, as far as the model has ids for them."""
    room = source.json("config.json", required=False).get("vocab_size")
    for spelling in _all_specials(settings):
        new = backend.token_to_id(spelling) is None
        if new and isinstance(room, int) and backend.get_vocab_size() < room:
            backend.add_special_tokens([spelling])


def _all_specials(settings: dict[str, Any]) -> list[str]:
    named = (_spelling(settings.get(role)) for role in _ROLES)
    return [*filter(None, named), *_other_specials(settings)]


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
    """An added token keeps its other flags."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    known = [added.get(s, s) for s in spellings if backend.token_to_id(s) is not None]
    backend.add_special_tokens([token for token in known if not getattr(token, "special", False)])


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
    template, for_tools = settings.get("chat_template"), None
    if isinstance(template, list):
        by_name = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template, for_tools = by_name.get("default"), by_name.get("tool_use")
    if not (isinstance(template, str) and template):
        return None
    return ChatTemplate(template, for_tools if isinstance(for_tools, str) else None)
