"""Training on conversations, against transformers' loss."""

import json

import pytest
import torch
import transformers

from longreach import LongreachError
from longreach.data import prepare
from longreach.objectives import NextToken
from longreach.text import load_tokenizer
from longreach.train import load_config, train
from longreach.train.run import RunFolder, open_run
from longreach.train.sources import training_batches
from tests.hub import SMOL, require
from tests.text.folders import llama_folder, tokenizer_folder
from tests.text.templates import untagged
from tests.train.runs import column, micro_config

TURNS = [["to be?", "or not"], ["the sky", "is blue", "and walk?", "the walk"], ["be", "that is"]]
TALKS = [
    [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    for turns in TURNS
]


def chats(folder, talks=TALKS):
    records = ({"id": f"row-{n}", "messages": talk} for n, talk in enumerate(talks))
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / "chats.jsonl")


def transformers_loss(name):
    """A reply runs from the end of its prompt through the token that ends it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = count = 0
    for talk in TALKS:
        ids = tokenizer.apply_chat_template(talk)["input_ids"]
        labels = [-100] * len(ids)
        for turn in range(1, len(talk), 2):
            prompt = tokenizer.apply_chat_template(talk[:turn], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            end = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = ids[start:end]
        with torch.no_grad():
            loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        scored = len(labels) - labels.count(-100)
        total, count = total + loss * scored, count + scored
    return total / count, count


@pytest.mark.parametrize("name", ["sentencepiece", pytest.param(SMOL, marks=pytest.mark.slow)])
def test_the_first_loss_is_transformers_over_the_assistants_tokens(name, tmp_path):
    if name == SMOL:
        require(SMOL, "model.safetensors")
    else:
        settings = {"chat_template": untagged("headers"), "eos_token": "<|end|>"}
        name = str(llama_folder(tmp_path / "llama", name, **settings))
    expected, count = transformers_loss(name)
    settings = {"init": name, "steps": 1, "batch.rows": 1, "batch.length": 256}
    settings |= {"data.path": chats(tmp_path), "data.validation": chats(tmp_path)}
    settings |= {"optimizer.learning_rate": 1e-20, "system.device": "cpu"}
    result = train(load_config(None, settings), tmp_path / "run")
    assert (result.loss, result.held_out.loss) == pytest.approx((expected, expected), rel=1e-5)
    assert result.held_out.tokens == count


@pytest.mark.parametrize("form", ["all-blocks", "single-frontier"])
def test_diffusion_trains_on_conversations_beside_text_and_reports_long_ones(
    form, text, tmp_path, caplog
):
    paths = [chats(tmp_path, TALKS * 10), str(text)]
    settings = {"data__path": paths, "batch__length": 48, "diffusion__form": form}
    result = train(micro_config(text, "diffusion", steps=2, **settings), tmp_path / "run")
    assert [*result.held_out_by_source] == ["chats.jsonl", text.name]
    assert min(column(tmp_path / "run", "loss")) > 0
    assert "training conversations are longer than a row's 48 tokens" in caplog.text


def test_loss_on_the_assistant_needs_conversations_in_some_source(text, tmp_path):
    mixed = {"steps": 1, "data__loss_on": "assistant", "batch__length": 48}
    with pytest.raises(LongreachError, match="'assistant' would have no effect"):
        train(micro_config(text, data__path=[str(text)] * 2, **mixed), tmp_path / "run")
    config = micro_config(text, data__path=[str(text), chats(tmp_path)], **mixed)
    assert train(config, tmp_path / "run").steps == 1


def test_the_command_samples_a_reply_and_points_to_a_chat(cli, tmp_path):
    shape = "--arch=transformer", "--size=200k", "--set=batch.rows=1", "--steps=1"
    found = cli("train", "--data", chats(tmp_path), "--out", tmp_path / "run", *shape)
    assert " --chat\n" in found.out and "\nAssistant:" in found.out


def test_graphs_get_rows_of_one_size_with_the_same_targets(tmp_path):
    train(micro_config(chats(tmp_path), steps=1, batch__length=80), tmp_path / "run")
    run, found = open_run(RunFolder(tmp_path / "run")), []
    for graphs in (False, True):
        config = run.config.overridden({"system.graphs": graphs})
        batch = training_batches(run._replace(config=config), NextToken())(range(5))
        found.append(NextToken().collate(batch, torch.device("cpu")))
    assert len(found[0].ids) < len(found[1].ids) == 5 * 80
    assert torch.equal(*(inputs.targets[inputs.weights > 0] for inputs in found))


def test_rows_that_reach_no_reply_and_another_template_are_refused(tmp_path):
    with pytest.raises(LongreachError, match="reaches a reply within a row's 8 tokens; raise"):
        train(micro_config(chats(tmp_path), batch__length=8), tmp_path / "run")
    prepare(chats(tmp_path), tmp_path / "c", load_tokenizer(tokenizer_folder(tmp_path / "a")))
    other = tokenizer_folder(tmp_path / "b", chat_template=untagged("headers"))
    with pytest.raises(LongreachError, match="prepared with another chat template"):
        train(micro_config(tmp_path / "c", arch="sambay", tokenizer=str(other)), tmp_path / "run")
