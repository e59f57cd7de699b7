import json

import pytest
import transformers

import longreach
from tests.interop.checkpoints import IDS, assert_same, edit_config, reference_model, their_logits
from tests.serve.servers import running
from tests.text.folders import tokenizer_folder

QUICK = ["llama", "mamba2", "jamba", "doge", "nemotron_h latent", "falcon_h1 multiplied"]
SLOW = ["mamba", "bamba", "qwen2", "qwen3", "granitemoehybrid experts", "falcon_mamba"]
SLOW += ["lfm2", "lfm2_moe"]


def tuned(cli, start, run):
    (text := start / "text.txt").write_text("to be or not to be " * 100)
    settings = ["batch.rows=2", "batch.length=16", "optimizer.learning_rate=0.02"]
    options = [word for setting in settings for word in ("--set", setting)]
    trained = cli(
        "train", "--init", start, "--data", text, "--out", run, "--steps", 6, "--device", "cpu",
        "--no-sample", *options,
    )  # fmt: skip
    assert trained.code == 0, trained.err
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").open()]


def served_text(model):
    with running(model, max_batch=1, max_context=64) as served:
        reply = served.client.completions.create(
            model="m", prompt="to be or", max_tokens=5, temperature=0
        )
    return reply.choices[0].text


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)])
def test_a_checkpoint_is_brought_tuned_served_and_taken_away(case, cli, tmp_path):
    start, run, out = (tmp_path / name for name in ("start", "run", "out"))
    reference_model(case, vocab_size=288).save_pretrained(start)
    tokenizer_folder(start)
    losses = tuned(cli, start, run)
    assert losses[-1] < losses[0] - 1

    assert json.loads(cli("export", run, "--out", out, "--json").out)["format"] == case.split()[0]
    theirs, model = transformers.AutoModelForCausalLM.from_pretrained(out), longreach.load(run)
    assert_same(their_logits(theirs), model(IDS))
    ours, words = (transformers.AutoTokenizer.from_pretrained(f) for f in (start, out))
    assert ours.chat_template == words.chat_template is not None
    prompt = words("to be or", return_tensors="pt").input_ids
    answer = theirs.generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :]
    assert served_text(model) == words.decode(answer, skip_special_tokens=True) != ""


def test_sdar_finds_its_mask_in_the_tokenizer_and_is_tuned_and_served(cli, tmp_path):
    start, run = tmp_path / "start", tmp_path / "run"
    reference_model("qwen3", vocab_size=288).save_pretrained(start)
    tokenizer_folder(start)
    words = transformers.AutoTokenizer.from_pretrained(start)
    words.add_special_tokens({"mask_token": "<|MASK|>"})
    words.save_pretrained(start)
    edit_config(start, model_type="sdar")
    losses = tuned(cli, start, run)
    assert losses[-1] < losses[0] - 1
    model = longreach.load(run)
    assert model.spec.mask_token_id == words.mask_token_id < 287
    assert set(served_text(model).split()) <= {"to", "be", "or", "not"}
    with pytest.raises(longreach.LongreachError, match="mask must be the last"):
        longreach.load(start, config={"mask_token_id": 100})
