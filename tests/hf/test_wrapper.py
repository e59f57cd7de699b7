import json
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import longreach
import longreach.hf
from longreach.interop.export import Plan, export
from tests.interop.checkpoints import IDS, assert_same, edit_tensors, reference_model
from tests.models import micro_model

PROMPTS = ["To be, or not", "Ay"]


def wrapped(model, folder):
    export(model.network, model.tokenizer, folder, Plan(None))
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(folder), tokenizer


def test_an_export_finds_the_installed_package_and_survives_saving(cli, tmp_path, monkeypatch):
    model = micro_model("sambay")
    model.save(tmp_path / "saved")
    result = cli("export", tmp_path / "saved", "--out", tmp_path / "out", "--json")
    assert json.loads(result.out)["format"] == "wrapper"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.setattr("sys.path", [*sys.path])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert_same(theirs(IDS).logits, model(IDS))
    theirs.save_pretrained(tmp_path / "again", max_shard_size="100KB")
    assert [path.name for path in (tmp_path / "again").glob("*.py")] == ["modeling_longreach.py"]
    for folder in ("saved", "again"):
        assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / folder)(IDS).logits, model(IDS))
    assert_same(longreach.load(tmp_path / "again")(IDS), model(IDS))


@pytest.mark.parametrize("preset", ["sambay", "diffusion-hybrid"])
def test_generate_and_pipeline_give_our_greedy_text(preset, tmp_path):
    model = micro_model(preset)
    theirs, tokenizer = wrapped(model, tmp_path)
    expected = model.complete(PROMPTS, model.sampling(max_tokens=9, temperature=0))
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    new = theirs.generate(**batch, max_new_tokens=9)[:, batch.input_ids.shape[1] :]
    ended = [[*completion.token_ids, *[tokenizer.eos_token_id] * 9] for completion in expected]
    assert new.tolist() == [row[: new.shape[1]] for row in ended]
    assert new.shape[1] == min(9, 1 + max(len(completion.token_ids) for completion in expected))
    pipeline = transformers.pipeline("text-generation", model=str(tmp_path), device="cpu")
    [result] = pipeline(PROMPTS[0], max_new_tokens=9, do_sample=False, return_full_text=False)
    assert result["generated_text"] == expected[0].text


def test_beam_search_from_the_state_equals_recomputing(tmp_path):
    theirs, tokenizer = wrapped(micro_model("sambay"), tmp_path)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    cached, recomputed = (
        theirs.generate(**batch, max_new_tokens=5, num_beams=3, use_cache=use)
        for use in (True, False)
    )
    assert torch.equal(cached, recomputed)


def test_padding_and_packing_leave_the_loss_as_it_is(tmp_path):
    model = micro_model("sambay")
    theirs, _ = wrapped(model, tmp_path)
    rows = [IDS[0], IDS[1, :7]]
    terms = [
        torch.nn.functional.cross_entropy(model(r[None])[0, :-1], r[1:], reduction="none")
        for r in rows
    ]
    expected = torch.cat(terms).mean()
    for side in ("left", "right"):
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, 0, side)
        torch.testing.assert_close(theirs(ids, attention_mask=ids != 0, labels=ids).loss, expected)
    ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(r)) for r in rows])[None]
    torch.testing.assert_close(theirs(ids, position_ids=positions, labels=ids).loss, expected)


def test_hidden_states_are_those_of_transformers_llama(tmp_path):
    llama = reference_model("llama", num_hidden_layers=3, eos_token_id=None)
    llama.save_pretrained(tmp_path / "llama")
    longreach.load(tmp_path / "llama").save(tmp_path / "ours")
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    mask = torch.arange(19) >= torch.tensor([[0], [5]])
    asked = {"attention_mask": mask.long(), "output_hidden_states": True}
    expected = torch.stack(llama(IDS, **asked).hidden_states)[:, mask]
    for options in ({}, {"labels": IDS}, {"use_cache": True, "logits_to_keep": 1}):
        found = ours(IDS, **asked, **options, return_dict=False)[-1]
        assert_same(torch.stack(found)[:, mask], expected)
    assert ours(IDS, **asked).hidden_states[1].requires_grad and ours(IDS).hidden_states is None
    asked |= {"max_new_tokens": 3, "return_dict_in_generate": True, "do_sample": False}
    found, expected = (model.generate(IDS, **asked).hidden_states[-1] for model in (ours, llama))
    assert_same(torch.stack(found), torch.stack(expected))


def test_a_diffusion_model_gives_hidden_states_or_its_loss(tmp_path):
    model = micro_model("diffusion-hybrid")
    theirs, _ = wrapped(model, tmp_path)
    torch.manual_seed(1)
    torch.testing.assert_close(theirs(IDS, labels=IDS).loss, model.loss(IDS, seed=1))
    theirs.config.output_hidden_states = True
    torch.testing.assert_close([*theirs(IDS).hidden_states[1:-1]], model.hidden_states(IDS)[:-1])
    with pytest.raises(longreach.LongreachError, match="no hidden states"):
        theirs(IDS, labels=IDS)


@pytest.mark.parametrize("preset", ["sambay", "diffusion-hybrid"])
def test_trainer_lowers_the_loss_and_its_checkpoint_loads_here(preset, tmp_path):
    theirs, tokenizer = wrapped(micro_model(preset), tmp_path / "start")
    rows = [tokenizer("abc" * count) for count in (3, 4, 5, 6)] * 2
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=5, learning_rate=1e-2, per_device_train_batch_size=2,
        gradient_accumulation_steps=2, gradient_checkpointing=True, use_cpu=True,
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(theirs, arguments, collator, rows, rows, tokenizer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 1
    ours = longreach.load(tmp_path / "run" / "checkpoint-5")
    assert_same(ours(IDS), theirs(IDS).logits)
    assert ours.tokenizer.encode("abc") == [97, 98, 99]


def test_a_missing_tensor_is_an_error_and_not_a_random_weight(tmp_path):
    micro_model("mamba2").save(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if n != "norm.weight"})
    with pytest.raises(longreach.LongreachError, match=r"norm\.weight"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
