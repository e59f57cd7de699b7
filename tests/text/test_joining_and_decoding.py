"""The two rules, against the tokens that the `tokenizers` library gives the joined text."""

import pytest
import tokenizers
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import longreach
from longreach.text import SubwordTokenizer, TextStream, load_tokenizer
from tests.text.folders import KINDS, PROSE, SPECIALS, llama_folder

PARTS = [*PROSE.split(), *"tobe  \n,😀é1", "ing", " the", " is"]
plain = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
marked_up = st.lists(st.sampled_from(PARTS + SPECIALS[1:] * 2), max_size=8).map("".join)
many = settings(max_examples=150)


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return llama_folder(tmp_path_factory.mktemp("llama"), request.param)


@pytest.fixture(scope="module")
def ours(folder):
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def oracle(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@many
@given(context=marked_up, continuation=marked_up)
def test_a_pair_has_the_tokens_of_the_joined_text(ours, oracle, context, continuation):
    own, joined = oracle.encode(context).ids, oracle.encode(context + continuation).ids
    assume(not continuation or joined != own)
    given, rest = ours.encode_pair(context, continuation)
    assert given + rest in (joined, [ours.eos_id, *joined])
    shared = len(joined) - len(rest)
    assert joined[:shared] == own[:shared] and bool(rest) == bool(continuation)
    assert shared == len(own) or joined[shared] != own[shared]


@many
@given(context=marked_up, continuation=marked_up)
def test_text_after_ids_has_the_tokens_of_the_joined_text(ours, oracle, context, continuation):
    own, joined = (oracle.encode(f"to{text}").ids for text in (context, context + continuation))
    after = ours.encode_after(continuation, own)
    if joined[: len(own)] == own:
        assert own + after == joined
    assert ours.decode(own + after) == ours.decode(joined)


@many
@given(context=plain, continuation=marked_up)
def test_text_after_unknown_tokens_gains_no_space(ours, oracle, context, continuation):
    own, joined = (oracle.encode(f"to{text}").ids for text in (context, context + continuation))
    assert ours.decode(own + ours.encode_after(continuation)) == ours.decode(joined)
    if not context.endswith((" ", "\n")) and joined[: len(own)] == own:
        assert own + ours.encode_after(continuation) == joined


@many
@given(text=marked_up, cut=st.integers(0, 20))
def test_decoding_inverts_encoding_whole_or_streamed(ours, oracle, text, cut):
    ids, expected = oracle.encode(f"to{text}").ids, f"to{text}"
    for special in SPECIALS:
        expected = expected.replace(special, "")
    assert ours.decode(ids) == expected
    before = ours.decode_bytes(ids[:cut])
    assert before + ours.decode_bytes(ids[cut:], ids[:cut]) == expected.encode()
    assume("\ufffd" not in ours.decode(ids[:cut]))
    stream = TextStream(ours, ids[:cut])
    assert before.decode() + "".join(stream.push([token]) for token in ids[cut:]) == expected


@many
@given(data=st.data())
def test_any_ids_stream_as_they_decode(ours, oracle, data):
    ids = data.draw(st.lists(st.integers(0, ours.size - 1), max_size=12))
    stream = TextStream(ours)
    text = "".join(stream.push([token]) for token in ids) + stream.flush()
    assert text == ours.decode(ids)
    if "\ufffd" not in text and min(ids, default=4) >= len(SPECIALS):
        assert text == oracle.decode(ids)


@given(text=marked_up)
def test_offsets_locate_each_token_in_the_prompt(ours, text):
    ids, offsets = ours.encode_prompt(text := f"to{text}"), ours.prompt_offsets(text)
    assert offsets == sorted(offsets)
    for token, offset in list(zip(ids, offsets, strict=True))[len(ours.prefix_ids) :]:
        if not (spelled := ours.spelling.text(token)).startswith("bytes:"):
            assert text[offset:].startswith((spelled, spelled.removeprefix(" ")))


def test_a_stop_string_may_spell_special_tokens(ours):
    def shown(text, stop):
        stream = TextStream(ours, stops=[stop])
        whole = "".join(stream.push([token]) for token in ours.encode(text, special=True))
        end = min((whole.index(one) for one in stream.stops if one in whole), default=None)
        return stream.unmarked(whole[:end])

    assert shown("to<|end|>be<|start|>or", "<|start|>") == "tobe"
    assert shown("to<|start|>be\n<|start|>or not", "\n<|start|>or") == "tobe"
    assert shown("to<|start|>be", "<|start") == shown("to<|start|>be", "<|start|>or") == "tobe"


def test_a_stream_spells_the_special_tokens_that_it_is_asked_to(ours):
    ids = ours.encode("to<|start|>be<|end|>", special=True)
    stream = TextStream(
        ours, stops=["<|start|>be<|end|>"], spelled=[ours.specials.ids["<|start|>"]]
    )
    assert (whole := stream.push(ids)).endswith(stream.stops)
    assert stream.unmarked(whole) == "to<|start|>be"


def test_wordpiece_decodes_by_the_same_rule():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"walk": 0, "##ing": 1, "a": 2}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.decoder = tokenizers.decoders.WordPiece()
    assert SubwordTokenizer(backend, None).decode([2, 0, 1]) == "a walking"


def test_a_continuation_without_tokens_is_refused_and_not_certain():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    with pytest.raises(longreach.LongreachError, match="drops the continuation 'b'"):
        SubwordTokenizer(backend, None).encode_pair("a", "b")


def test_likelihoods_and_states_follow_the_joined_text(folder, oracle):
    model = longreach.load(folder)
    for context, rest in (
        ("the sky is", " blue"),
        ("the walk", "1"),
        ("to b", "e"),
        ("to", "</s>"),
    ):
        own, joined = oracle.encode(context).ids, oracle.encode(context + rest).ids
        apart = joined[: len(own)] == own
        assert apart == (rest != "e")
        first = max(n for n in range(len(own) + 1) if own[:n] == joined[:n])
        with torch.no_grad():
            log_probs = model([joined])[0].log_softmax(-1)
        expected = sum(log_probs[at - 1, joined[at]].item() for at in range(first, len(joined)))
        pairs = [(context, rest), (own, rest)][: 1 + apart]
        for result in model.likelihoods(pairs):
            assert result.log_prob == pytest.approx(expected, abs=1e-4)
        if apart:
            model([own], state := model.new_state(), last=0)
            greedy = model.sampling(temperature=0, max_tokens=4, logprobs=0)
            [resumed] = model.complete([rest], greedy, state=state)
            [whole] = model.complete([joined], greedy)
            assert resumed.token_ids == whole.token_ids
            assert resumed.logprobs[0].value == pytest.approx(whole.logprobs[0].value, abs=1e-4)
