import json

import pytest

import longreach
from tests.models import micro_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {name: micro_model(name) for name in ("sambay", "diffusion-hybrid")}
    for name, model in models.items():
        model.save(folder / name)
    return {name: (model, folder / name) for name, model in models.items()}


@pytest.fixture
def generate(cli, saved):
    def run(name, *options):
        return cli("generate", saved[name][1], "--device", "cpu", "--max-tokens", 9, *options)

    return run


@pytest.mark.parametrize(
    ("name", "options", "settings"),
    [
        ("sambay", ["--top-k", 20, "--top-p", 0.8], {"top_k": 20, "top_p": 0.8}),
        ("sambay", ["--temperature", 0, "--draft", "ngram"], {"temperature": 0}),
        ("diffusion-hybrid", ["--steps", 4], {"steps": 4}),
        ("diffusion-hybrid", ["--threshold", 0.01], {"unmasking": "threshold", "threshold": 0.01}),
    ],
)
def test_json_and_plain_output_are_the_librarys_text(generate, saved, name, options, settings):
    model, options = saved[name][0], ["--prompt", "Hi", "--seed", 4, *options]
    [expected] = model.complete(["Hi"], model.sampling(max_tokens=9, seed=4, **settings))
    result = json.loads(generate(name, *options, "--json").out)
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert generate(name, *options).out == expected.text + "\n"


def test_a_prompt_file_a_draft_model_and_log_probabilities(generate, saved, tmp_path):
    (tmp_path / "prompt").write_text("Hi\r\n", encoding="utf-16")
    options = ["--seed", 1, "--json", "--logprobs", 2]
    plain = json.loads(generate("sambay", "--prompt", "Hi\n", *options).out)
    drafted = generate(
        "sambay", "--prompt-file", tmp_path / "prompt", "--draft", saved["sambay"][1], *options
    )
    assert json.loads(drafted.out)["token_ids"] == plain["token_ids"]
    assert [entry["token_id"] for entry in plain["logprobs"]] == plain["token_ids"]


def test_an_ntk_factor_stretches_the_models_rope(generate, saved):
    def first(*options):
        result = generate("diffusion-hybrid", "--seed", 1, "--json", "--logprobs", 0, *options)
        return json.loads(result.out)["logprobs"][0]["value"]

    stretched = longreach.load(saved["diffusion-hybrid"][1], ntk_factor=8)
    [expected] = stretched.complete([""], stretched.sampling(max_tokens=1, seed=1, logprobs=0))
    assert first("--ntk-factor", 8) == expected.logprobs[0].value != first()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--temperature", -1], "--temperature"),
        (["--top-p", 1.5], "--top-p"),
        (["--stop", ""], "--stop"),
        (["--steps", 2], "for diffusion"),
        (["--unmasking", "best"], "--unmasking"),
        (["--system", "Be brief"], "needs --chat"),
        (["--prompt-file", "no-such-file"], "no-such-file"),
    ],
)
def test_a_mistake_gets_one_message(generate, options, message):
    result = generate("sambay", *options)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
