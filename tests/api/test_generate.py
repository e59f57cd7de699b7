import weakref
from copy import deepcopy

import pytest
import torch

from longreach import LongreachError, Sampling
from longreach.engine import Engine
from longreach.testing import random_model
from tests.engine.oracle import greedy
from tests.models import micro_model


@pytest.fixture(scope="module", params=["sambay", "diffusion-hybrid"])
def model(request):
    return micro_model(request.param)


def test_text_in_gives_the_new_text_out(model):
    tokens, _ = greedy(model, b"Hello", 7, steps=2)
    assert model.generate("Hello", max_tokens=7, temperature=0) == model.tokenizer.decode(tokens)


def test_batches_and_streams_give_each_prompts_own_text(model):
    prompts, settings = ["", "é", "a longer prompt"], {"max_tokens": 8, "seed": 5, "top_p": 0.9}
    alone = [model.generate(prompt, **settings) for prompt in prompts]
    assert model.generate(prompts, **settings) == alone
    assert "".join(model.generate(prompts[1], stream=True, **settings)) == alone[1]
    pieces = list(model.generate(prompts, stream=True, **settings))
    assert ["".join(text for at, text in pieces if at == n) for n in range(3)] == alone
    assert model.generate([]) == []


def test_the_seed_decides_the_text_and_defaults_to_torchs(model):
    def text(**settings):
        return model.generate("a", max_tokens=6, **settings)

    assert text(seed=-1) == text(seed=-1) != text(seed=2**70)
    torch.manual_seed(3)
    first, second = text(), text()
    torch.manual_seed(3)
    assert first == text() != second


def test_stop_strings_belong_to_their_own_request(model):
    sampling = Sampling(max_tokens=16, seed=1)
    [whole] = model.complete(["a"], sampling)
    stop = next(letter for letter in whole.text[3:] if letter.isascii())
    stopped, other = model.complete(["a", "a"], [sampling.replace(stop=stop), sampling])
    assert (stopped.text, stopped.finish) == (whole.text.partition(stop)[0], "stop")
    assert other == whole


def test_a_model_keeps_its_engine_while_that_cannot_change_a_result(monkeypatch):
    model, built = micro_model("mamba2"), []

    class Counted(Engine):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            built.append(weakref.ref(self))

    def builds(prompts=("Once",), **options):
        sampling, before = Sampling(max_tokens=10, seed=0, logprobs=0), len(built)
        got = model.complete(prompts, sampling, **options)
        count = len(built) - before
        assert got == deepcopy(model).complete(prompts, sampling, **options)
        return count

    monkeypatch.setattr("longreach.api.kept_engine.Engine", Counted)
    assert [builds(), builds(), builds(["Once more"]), builds(chunk_tokens=2)] == [1, 0, 0, 1]
    assert [builds(["a" * 70] * 2), builds(["a" * 70, "b"]), builds(["a" * 250, "b"])] == [1, 0, 1]
    queues = ["a"] * 3, ["longer"] * 3, ["a"] * 5
    assert [builds(prompts, max_batch=2) for prompts in queues] == [1, 0, 0]
    builds()
    model.network.embedding.weight.data.mul_(2)
    assert [builds(), builds()] == [1, 0]
    with model.network.blocks[0].register_forward_hook(lambda *_: None):
        assert [builds(), builds()] == [1, 1]
    for release in (model.release_engine, model.cpu):
        model.generate("a", max_tokens=1)
        assert built[-1]()
        release()
        assert not built[-1]()


def test_two_streams_of_one_model_do_not_mix():
    model, settings = micro_model("mamba2"), {"max_tokens": 6, "seed": 0, "ignore_eos": True}
    expected = [model.generate(text, **settings) for text in "ab"]
    first, second = (model.generate(text, stream=True, **settings) for text in "ab")
    opening, whole = next(first), "".join(second)
    assert [opening + "".join(first), whole] == expected


def test_the_checkpoints_settings_fill_in_for_those_not_given():
    model = micro_model("mamba2")
    model.tokenizer.defaults = {"temperature": 0.0, "top_k": 5, "repetition_penalty": 1.1}
    expected = Sampling(temperature=0, top_k=7, repetition_penalty=1.1)
    assert model.sampling(top_k=7, temperature=None) == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"stop": ""}, "stop"),
        ("a", {"max_token": 3}, "did you mean 'max_tokens'"),
        ("a", {"max_tokens": 10**12}, "fewer tokens"),
        ("\ud800", {}, "surrogate"),
        ([1, 2], {}, "list of texts"),
        (None, {}, "list of texts"),
    ],
)
def test_bad_input_is_refused_at_the_call_even_for_a_stream(model, prompt, settings, message):
    with pytest.raises(LongreachError, match=message):
        model.generate(prompt, stream=True, **settings)


def test_prompts_continue_a_saved_state_and_leave_it_as_it_was(model, tmp_path):
    document, questions, settings = (
        "word " * 16,
        ["Who?", "And then?"],
        {"max_tokens": 7, "seed": 2},
    )
    state = model.new_state()
    model([model.tokenizer.encode(document)], state, last=0)
    state.save(tmp_path / "state")
    state = model.load_state(tmp_path / "state")
    expected = model.generate([document + question for question in questions], **settings)
    assert model.generate(questions, state=state, snapshots=4, max_batch=1, **settings) == expected
    assert state.lengths == [80]

    stream = model.generate("a", state=state, stream=True)
    model([[1] * 4], state)
    with pytest.raises(LongreachError, match="advanced"):
        next(stream)
    with pytest.raises(LongreachError, match="one sequence"):
        model.generate("a", state=model.new_state(2))
    with pytest.raises(LongreachError, match="other weights"):
        random_model(model.spec, seed=1).generate("a", state=state)
