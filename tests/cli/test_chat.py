import io
import json

import pytest

from longreach.text import load_tokenizer
from tests.models import micro_model
from tests.text.folders import tokenizer_folder

GREEDY = ("--chat", "--temperature", 0, "--max-tokens", 6)


@pytest.fixture
def model(tmp_path):
    model = micro_model("sambay-2", vocab_size=280)
    model.tokenizer = load_tokenizer(tokenizer_folder(tmp_path / "words"))
    model.save(tmp_path / "model")
    return model


def test_each_turn_equals_a_fresh_run_but_reuses_the_state(model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("or not\r\n\n<|end|> to be\n"))
    result = cli("generate", tmp_path, *GREEDY, "--system", "be", "--prompt", "to be", "--json")
    printed = json.loads(result.out)
    messages, encode = printed["messages"], model.tokenizer.encode_chat
    assert [m["content"] for m in messages[1::2]] == ["to be", "or not", "<|end|> to be"]
    prompts = [encode(messages[:end]) for end in (2, 4, 6)]
    fresh = model.complete(prompts, model.sampling(temperature=0, max_tokens=6))
    assert [turn["token_ids"] for turn in printed["turns"]] == [c.token_ids for c in fresh]
    for turn, earlier in zip(printed["turns"][1:], prompts, strict=False):
        assert turn["cached_tokens"] >= len(earlier) - 1


def test_clear_forgets_and_exit_ends(model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("to be\n"))
    once = cli("generate", tmp_path, *GREEDY).out
    monkeypatch.setattr("sys.stdin", io.StringIO("to be\n/clear\nto be\n/exit\nnot read\n"))
    assert cli("generate", tmp_path, *GREEDY).out == 2 * once != ""


def test_a_model_without_a_template_says_so(cli, tmp_path):
    micro_model("transformer").save(tmp_path)
    result = cli("generate", tmp_path, *GREEDY, "--prompt", "Hello")
    assert (result.code, "no chat template" in result.err) == (0, True)
    assert "there is no message" in cli("generate", tmp_path, *GREEDY).err
