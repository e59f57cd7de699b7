import json

import pytest
import transformers

import longreach
from tests.interop.checkpoints import IDS, assert_same, reference_model, their_logits
from tests.text.folders import tokenizer_folder


@pytest.mark.parametrize("family", ["llama", "mamba", "mamba2", "jamba", "bamba", "doge"])
def test_a_checkpoint_is_brought_tuned_and_taken_away(family, cli, tmp_path):
    start, run, out, text = (tmp_path / name for name in ("start", "run", "out", "text.txt"))
    reference_model(family, vocab_size=288).save_pretrained(start)
    tokenizer_folder(start)
    text.write_text("to be or not to be " * 100)
    settings = ["batch.rows=2", "batch.length=16", "optimizer.learning_rate=0.02"]
    options = [word for setting in settings for word in ("--set", setting)]
    trained = cli(
        "train", "--init", start, "--data", text, "--out", run, "--steps", 6, "--device", "cpu",
        "--no-sample", *options,
    )  # fmt: skip
    assert trained.code == 0, trained.err
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").open()]
    assert losses[-1] < losses[0] - 1

    assert json.loads(cli("export", run, "--out", out, "--json").out)["format"] == family
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(their_logits(theirs), longreach.load(run)(IDS))
    templates = [transformers.AutoTokenizer.from_pretrained(f).chat_template for f in (start, out)]
    assert templates[0] == templates[1] is not None
