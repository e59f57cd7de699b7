import io
import json

import pytest
import torch
import transformers

import longreach
from longreach.text import load_tokenizer
from tests.hub import SMOL, require

pytestmark = pytest.mark.hub


def test_smollm2_gives_transformers_logits_and_chat_replies(cli, monkeypatch):
    require(SMOL, "model.safetensors")
    monkeypatch.setattr("sys.stdin", io.StringIO("What is the capital of France?\nAnd of Spain?\n"))
    options = ["--chat", "--temperature", 0, "--max-tokens", 10, "--device", "cpu", "--json"]
    printed = json.loads(cli("generate", SMOL, *options).out)
    assert "Paris" in printed["turns"][0]["text"]

    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    template = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template
    for end, turn in zip((1, 3), printed["turns"], strict=True):
        prompt = template(
            printed["messages"][:end], add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**prompt, max_new_tokens=10, do_sample=False)
        reply = ids[0, prompt.input_ids.shape[1] :].tolist()
        assert turn["token_ids"] == [token for token in reply if token != 2]
    with torch.no_grad():
        actual, expected = longreach.load(SMOL)(ids), theirs(ids).logits
    assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


def test_gpt2s_tokenizer_finds_its_end_of_text_in_the_config():
    require("openai-community/gpt2", "tokenizer.json")
    tokenizer = load_tokenizer("openai-community/gpt2")
    assert (tokenizer.size, tokenizer.eos_id) == (50_257, 50_256)
    assert tokenizer.encode_prompt("Hello world") == [15_496, 995]
