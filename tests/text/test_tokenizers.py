import json
import pickle

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from longreach import LongreachError
from longreach.serve.chats import Chats
from longreach.serve.protocol import MessagesBody
from longreach.text import ByteTokenizer, TextStream, TooManyTokens, byte_tokenizer, load_tokenizer
from tests.models import micro_spec
from tests.text.folders import KINDS, tokenizer_folder


@pytest.fixture(scope="module", params=["bytes", *KINDS])
def tokenizer(request, tmp_path_factory):
    if request.param == "bytes":
        return load_tokenizer("bytes")
    return load_tokenizer(tokenizer_folder(tmp_path_factory.mktemp("t"), request.param))


@given(text=st.text("to be😀é日\n\ufffd</s>", max_size=30))
def test_a_stream_never_splits_a_character(tokenizer, text):
    ids, stream = tokenizer.encode(f"to{text}"), TextStream(tokenizer)
    pieces = [stream.push([token]) for token in ids] + [stream.flush()]
    assert "".join(pieces) == f"to{text}"


def test_a_stream_continues_its_prompt_and_skips_ids_without_text(tokenizer):
    prompt, whole = tokenizer.encode("to 日本"), tokenizer.encode("to 日本 be 😀")
    stream = TextStream(tokenizer, prompt)
    first, *rest = whole[len(prompt) :]
    ids = [tokenizer.size + 5, first, -1, *rest[:-1], tokenizer.eos_id, rest[-1]]
    assert "".join(stream.push([token]) for token in ids[:-1]) == " be "
    assert stream.push(ids[-1:]) == "😀"


@given(st.lists(st.sampled_from([b"\xff", b"\x80", b"\xf0\x9f", "😀".encode()]), min_size=40))
def test_a_stream_of_invalid_bytes_keeps_flowing(parts):
    ids, stream = list(b"\xff" * 40 + b"".join(parts)), TextStream(ByteTokenizer())
    pieces = [stream.push([token]) for token in ids]
    assert "".join(pieces) + stream.flush() == bytes(ids).decode(errors="replace")
    assert len("".join(pieces[:40])) >= 40 - 16


def test_plain_text_never_becomes_a_special_token(tokenizer):
    text = "to </s> <|endoftext|>"
    for copy in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        assert copy.decode(copy.encode(text)) == text
    assert tokenizer.encode_batch([text, ""]) == [tokenizer.encode(text), []]


def test_special_tokens_are_read_on_request(tokenizer):
    end = tokenizer.named["eos_token"]
    texts = [f"to {end}{end} be", end, ""]
    expected = [tokenizer.backend.encode(text, add_special_tokens=False).ids for text in texts]
    assert tokenizer.encode_batch(texts, special=True) == expected
    assert expected[0].count(tokenizer.eos_id) == 2
    assert [tokenizer.spells_special(t) for t in (texts[0], end[:-1], "")] == [True, False, False]


@given(unit=st.text("to be1,😀\n", min_size=1, max_size=5), count=st.integers(1, 2000))
def test_a_limit_refuses_exactly_the_texts_that_exceed_it(tokenizer, unit, count):
    ids = tokenizer.encode_prompt(text := unit * count)
    assert tokenizer.encode_prompt(text, limit=len(ids)) == ids
    for limit in (len(ids) - 1, len(ids) // 3, len(ids) // 9):
        with pytest.raises(TooManyTokens) as refusal:
            tokenizer.encode_prompt(text, limit=limit)
        assert limit < refusal.value.tokens <= len(ids)


@pytest.mark.parametrize("size", [600_000, 15 * 2**20])
def test_the_work_of_a_refusal_depends_on_the_limit(size, tmp_path, monkeypatch):
    long = {"280": {"content": "=" * 80, "normalized": False}}
    tokenizer = load_tokenizer(tokenizer_folder(tmp_path, added_tokens_decoder=long))
    read, encode = [], tokenizer.encode_batch
    monkeypatch.setattr(tokenizer, "encode_rendered", None)
    monkeypatch.setattr(
        tokenizer, "encode_batch", lambda texts, special: encode(read.extend(texts) or texts)
    )

    def chat(messages):
        Chats(tokenizer, False, False).prompt(MessagesBody.model_construct(messages=messages), 8192)

    for text in ("1," * (size // 2), "<|end|>" * (size // 7)):
        read.clear()
        with pytest.raises(TooManyTokens):
            tokenizer.encode_prompt(text, limit=8192)
        with pytest.raises(TooManyTokens):
            chat([{"role": "user", "content": text}])
        assert sum(map(len, read)) < 100_000
    with pytest.raises(TooManyTokens):
        chat([{"role": "user", "content": ""}] * size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "names"])
def test_tokens_that_only_the_settings_add_get_transformers_ids(kind, place, tmp_path):
    size = KINDS[kind]().get_vocab_size()
    settings = {"eos_token": "<|eot|>", "additional_special_tokens": ["<|turn|>"]}
    if place == "added_tokens_decoder":
        flags = {"special": True, "normalized": False}
        settings[place] = {
            size + 1: flags | {"content": "<|turn|>"},
            size: flags | {"content": "<|eot|>", "rstrip": True},
            size + 2: {"content": "<call>", "special": False, "normalized": False},
            3: flags | {"content": "<|end|>", "lstrip": True},
        }
    folder = tokenizer_folder(tmp_path / "a", kind, **settings)
    if place == "added_tokens.json":
        (folder / place).write_text(json.dumps({"<|eot|>": size, "<|turn|>": size + 1}))
    text = "<|turn|>to <call> be <|end|><|eot|>  or"
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": size + 3}))
    load_tokenizer(folder).save(tmp_path / "b")
    for ours in map(load_tokenizer, (folder, tmp_path / "b")):
        assert ours.encode(text, special=True) == theirs.encode(text, add_special_tokens=False)
        assert ours.stop_ids == {theirs.eos_token_id} == {size}


def test_a_lone_surrogate_is_named(tokenizer):
    text = "ab\ud83d"
    for encode, given_ in (
        (tokenizer.encode, text),
        (tokenizer.encode_prompt, text),
        (tokenizer.encode_batch, ["fine", text]),
        (tokenizer.encode_chat, [{"role": "user", "content": text}]),
    ):
        with pytest.raises(LongreachError, match=r"lone surrogate U\+D83D"):
            encode(given_)


def test_saving_keeps_everything_and_transformers_agrees(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    again = load_tokenizer(tmp_path / "tokenizer.json")
    assert type(again) is type(tokenizer)
    for name in ("fingerprint", "size", "eos_id", "prefix_ids", "stop_ids", "template"):
        assert getattr(again, name) == getattr(tokenizer, name)
    text = "".join(map(chr, range(300))) + " to be 😀"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) == again.encode_prompt(
        text
    )


def test_a_prompt_has_its_first_token_once_and_is_never_empty(tmp_path):
    marked = load_tokenizer(tokenizer_folder(tmp_path / "a", "sentencepiece"))
    assert marked.encode_prompt("<s></s>") == marked.encode_prompt("</s>") == [0, 1]
    assert marked.encode_prompt("") == [0]
    plain = load_tokenizer(tokenizer_folder(tmp_path / "b"))
    assert plain.encode_prompt("") == [plain.eos_id]
    older = load_tokenizer(tokenizer_folder(tmp_path / "c", add_bos_token=True))
    older.save(tmp_path / "d")
    assert load_tokenizer(tmp_path / "d").encode_prompt("to") == [0, *plain.encode("to")]
    assert len({marked.fingerprint, plain.fingerprint, older.fingerprint}) == 3


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 0}, {"temperature": 0.6}),
        ({"do_sample": False, "max_new_tokens": 9}, {"temperature": 0, "max_tokens": 9}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0}),
    ],
)
def test_generation_defaults_come_along(generation, defaults, tmp_path):
    folder = tokenizer_folder(tmp_path / "a", generation=generation | {"eos_token_id": [3]})
    load_tokenizer(folder).save(tmp_path / "b")
    transformers.GenerationConfig.from_pretrained(tmp_path / "b").validate(strict=True)
    for tokenizer in map(load_tokenizer, (folder, tmp_path / "b")):
        assert (tokenizer.defaults, tokenizer.stop_ids) == (defaults, {1, 3})


def test_bytes_have_an_end_only_where_the_vocabulary_has_room():
    assert byte_tokenizer(micro_spec("mamba", vocab_size=512)).eos_id == 256
    assert byte_tokenizer(micro_spec("mamba", vocab_size=256)).eos_id is None
    assert byte_tokenizer(micro_spec("mamba", vocab_size=257, objective="diffusion")).size == 256
    with pytest.raises(LongreachError, match="prompt is empty"):
        ByteTokenizer(end_of_text=False).encode_prompt("")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("tokenizer.json", "{}", "not a tokenizer"),
        ("tokenizer_config.json", "{", "not valid JSON"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"9": 1}}', "damaged list"),
        ("generation_config.json", '{"top_p": 3}', "generation_config.json: top_p"),
    ],
)
def test_a_faulty_file_is_named(name, contents, cause, tmp_path):
    (tokenizer_folder(tmp_path) / name).write_text(contents)
    with pytest.raises(LongreachError, match=cause):
        load_tokenizer(tmp_path)
