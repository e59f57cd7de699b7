"""A model in 8 bits is the model of its rounded weights, on every path and in every command."""

import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn

import longreach
from longreach import LongreachError, testing
from longreach.network.quantization import quantized
from longreach.spec import preset_names
from longreach.testing import assert_close, pin_choices, random_model
from longreach.train import TrainConfig, train
from tests.hub import SMOL, require
from tests.interop.checkpoints import (
    CASES,
    IDS,
    cached_logits,
    edit_config,
    edit_tensors,
    reference_model,
)
from tests.models import micro_model, micro_spec, without_repeats

SAMPLE = Path(__file__).parents[1] / "samples" / "model-v2"
PATHS = (
    testing.neighbours_do_not_affect_each_other,
    testing.no_token_sees_a_later_block,
    testing.any_chunking_equals_one_pass,
    testing.keeping_nothing_leaves_the_state,
    testing.partial_keep_equals_feeding_the_prefix,
    testing.wanted_rows_equal_the_full_pass,
    testing.a_noised_stream_sees_clean_blocks,
)


def slow_but(usual, names):
    return [pytest.param(n, marks=() if n in usual else pytest.mark.slow) for n in names]


@torch.no_grad()
def rounded(model):
    """A copy in float64 with each matrix rounded by the formula, and no code for 8 bits."""
    model = deepcopy(model)
    for path, module in model.named_modules():
        kept = path.endswith((".keys", ".shared_gate")) or (
            path.endswith(".router")
            and model.spec.blocks[int(path.split(".")[2])].ffn.kind == "routed"
        )
        if isinstance(module, nn.Linear | nn.Embedding) and not kept:
            largest = module.weight.abs().amax(1, keepdim=True)
            module.weight.copy_((module.weight / largest * 127).round() * largest / 127)
    return model.cpu().double()


@pytest.fixture
def saved(tmp_path):
    micro_model("sambay").save(tmp_path / "floats")
    return tmp_path / "floats"


def check_preset(name, folder, device):
    original = random_model(without_repeats(micro_spec(name)))
    original.save(folder)
    model, ids = longreach.load(folder, device, quantize="int8"), torch.arange(24)[None]
    assert model.quantization == "int8" and model.dtype == torch.float32
    assert_close(model(ids), rounded(original)(ids), "logits against float64")
    assert_close(model.loss(ids, seed=0), rounded(original).loss(ids, seed=0), "the loss")
    pin_choices(model, 1e-4)
    for check in PATHS:
        check(model)


@pytest.mark.parametrize(
    "name", slow_but({"sambay", "jamba", "cheems", "doge", "diffusion-hybrid"}, preset_names())
)
def test_a_preset_keeps_the_contract_with_its_rounded_weights(name, tmp_path):
    check_preset(name, tmp_path, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sambay", "jamba", "cheems", "diffusion-mamba"])
def test_so_it_does_on_a_gpu(name, tmp_path):
    check_preset(name, tmp_path, "cuda")


@pytest.mark.parametrize("case", slow_but({"llama biased tied", "nemotron_h"}, CASES))
def test_a_family_is_quantised_as_it_loads_and_comes_back_bit_for_bit(case, tmp_path):
    reference_model(case).save_pretrained(tmp_path / "in", max_shard_size="20KB")
    model = longreach.load(tmp_path / "in", quantize="int8")
    expected = rounded(longreach.load(tmp_path / "in"))(IDS)
    assert_close(model(IDS), expected, "one pass")
    assert_close(cached_logits(model), expected, "cached steps")
    model.save(tmp_path / "out")
    assert torch.equal(longreach.load(tmp_path / "out")(IDS), model(IDS))


def test_the_sample_of_version_2_still_means_the_same():
    expected = torch.tensor(json.loads((SAMPLE / "logits.json").read_text()))
    logits = longreach.load(SAMPLE)(torch.arange(12)[None])[0, -1]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_only_a_quantised_model_has_the_later_version(saved):
    def version():
        return json.loads((saved / "config.json").read_text())["format_version"]

    plain = longreach.load(saved)
    longreach.load(saved, quantize="int8").save(saved)
    assert version() == 2 and longreach.load(saved, quantize="int8").quantization == "int8"
    plain.save(saved)
    assert version() == 1 and longreach.load(saved).quantization is None


def test_another_type_changes_all_but_the_8_bits(saved):
    direct = longreach.load(saved, dtype="bfloat16", quantize="int8")
    moved = longreach.load(saved, quantize="int8").to(torch.bfloat16)
    assert direct.dtype == moved.dtype == torch.bfloat16
    torch.testing.assert_close(direct.state_dict(), moved.state_dict(), atol=0, rtol=0)
    assert direct.new_state().layers()[0]["ssm"].dtype == torch.float32


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, "quantization"), "if and only if"),
        (lambda folder: edit_config(folder, format_version=1), "if and only if"),
        (lambda folder: edit_config(folder, quantization="int4"), "quantization: .*'int8'"),
        (lambda folder: edit_config(folder, "quantization", format_version=1), "missing"),
        (
            lambda folder: edit_tensors(folder, lambda t: {n: t[n].float() for n in t}),
            "embedding.qweight is F32, not I8",
        ),
        (
            lambda folder: edit_tensors(folder, lambda t: t | {"embedding.scale": torch.ones(1)}),
            "embedding.scale has the shape",
        ),
    ],
)
def test_a_folder_that_contradicts_itself_is_refused(damage, cause, tmp_path):
    longreach.load(SAMPLE).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(LongreachError, match=cause):
        longreach.load(tmp_path)


@pytest.mark.parametrize("name", ["int4", "", True, 8])
def test_an_unknown_quantization_is_refused_before_anything_is_read(name):
    with pytest.raises(LongreachError, match=r"unknown quantization .*int8"):
        longreach.load("no/such/folder", quantize=name)


def test_a_model_fits_by_its_size_in_8_bits(saved, monkeypatch):
    room = 3 * longreach.load(saved).spec.parameter_count() // 2
    monkeypatch.setattr("longreach.checkpoint.memory.free_bytes", lambda device: room)
    with pytest.raises(LongreachError, match="quantised to int8 it would fit"):
        longreach.load(saved)
    assert longreach.load(saved, quantize="int8").quantization == "int8"


PEAK = """
import sys, longreach
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
longreach.load(sys.argv[1], quantize="int8")
before = peak()
longreach.load(sys.argv[2], quantize="int8")
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_floats_are_never_all_held(saved, tmp_path):
    spec = longreach.preset("transformer", "125m")
    longreach.Model(spec).save(tmp_path / "large")
    grown = subprocess.check_output([sys.executable, "-c", PEAK, saved, tmp_path / "large"])
    assert int(grown) < 2 * spec.parameter_count()


def test_every_way_to_train_is_refused(cli, tmp_path):
    model, text = longreach.load(SAMPLE), tmp_path / "text.txt"
    text.write_text("abc " * 1000)
    config = TrainConfig.parse({"data": str(text)})
    for attempt in (
        lambda: model.loss(torch.arange(8)[None]).backward(),
        lambda: model.hidden_states(torch.arange(8)[None])[0].sum().backward(),
        lambda: model.parameter_groups(1e-3, 0.1),
        lambda: train(config, tmp_path / "run", model=model),
    ):
        with pytest.raises(LongreachError, match="a quantised model cannot be trained"):
            attempt()
    for command in (
        ("train", "--init", SAMPLE),
        ("train", "--init", SAMPLE, "--set", "lora.rank=2"),
        ("convert", SAMPLE, "--to", "hybrid"),
    ):
        result = cli(*command, "--data", text, "--out", tmp_path / "run")
        assert result.code == 2 and "is quantised, so it cannot be trained" in result.err
    assert not (tmp_path / "run").exists()


def test_a_state_belongs_to_the_rounded_weights(saved, tmp_path):
    model, ids = longreach.load(saved, quantize="int8"), torch.arange(9)[None]
    model(ids, state := model.new_state())
    state.save(tmp_path / "state")
    model.save(tmp_path / "int8")
    again = longreach.load(tmp_path / "int8")
    assert torch.equal(again(ids, again.load_state(tmp_path / "state")), model(ids, state))
    with pytest.raises(LongreachError, match="other weights"):
        longreach.load(saved).load_state(tmp_path / "state")


def test_the_engine_and_its_drafts_write_what_one_pass_prefers(saved):
    model = longreach.load(saved, quantize="int8")
    sampling = longreach.Sampling(max_tokens=20, temperature=0, ignore_eos=True)
    (plain,) = model.complete([[5, 6, 7]], sampling)
    logits = model(torch.tensor([[5, 6, 7, *plain.token_ids]]))[0, 2:-1, : model.tokenizer.size]
    assert logits.argmax(1).tolist() == list(plain.token_ids)
    for draft in "ngram", model, longreach.load(saved):
        assert model.complete([[5, 6, 7]], sampling, draft=draft)[0].token_ids == plain.token_ids


def test_a_lora_run_is_merged_and_then_quantised():
    run, ids = SAMPLE.parent / "run-v2", torch.arange(9)[None]
    expected = rounded(longreach.load(run))(ids)
    assert_close(longreach.load(run, quantize="int8")(ids), expected, "the logits")


def test_a_hook_on_a_quantised_projection_acts():
    model, ids = micro_model("jamba"), torch.arange(9)[None]
    exact = rounded(model)
    quantized(model.network)
    for own in model, exact:
        for path, module in own.named_modules():
            if path.endswith("in_proj"):
                module.register_forward_hook(lambda module, inputs, output: 0.5 * output)
    assert_close(model(ids, model.new_state(), last=1), exact(ids, last=1), "the logits")


def test_export_saves_it_and_inspect_shows_its_size(cli, saved, tmp_path):
    def size(*arguments):
        return json.loads(cli("inspect", *arguments, "--dtype=fp32", "--json").out)["weight_bytes"]

    out = tmp_path / "int8"
    assert cli("export", saved, "--quantize", "int8", "--out", out).code == 0
    held = [sum(w.nbytes for w in longreach.load(f).parameters()) for f in (saved, out, out)]
    assert [size(saved), size(out), size(saved, "--quantize", "int8")] == held
    assert held[1] < 0.4 * held[0] and "in int8 and bfloat16" in cli("inspect", out).out
    generate = (
        "generate",
        "--prompt",
        "a",
        "--max-tokens",
        9,
        "--logprobs",
        0,
        "--seed",
        0,
        "--json",
    )
    results = [cli(*generate, *a).out for a in ([out], [saved, "--quantize", "int8"], [saved])]
    first, second, third = (json.loads(result)["logprobs"] for result in results)
    assert first == second != third


def test_transformers_is_never_given_8_bits(cli, saved, tmp_path):
    from longreach.hf import LongreachForCausalLM

    for arguments, cause in (
        ([SAMPLE], "is quantised, and transformers cannot open that"),
        ([saved, "--quantize", "int8", "--format", "wrapper"], "cannot hold --quantize int8"),
    ):
        result = cli("export", *arguments, "--out", tmp_path / "out")
        assert result.code == 2 and cause in result.err and not (tmp_path / "out").exists()
    with pytest.raises(LongreachError, match="transformers cannot open a quantised model"):
        LongreachForCausalLM.from_pretrained(SAMPLE)


def test_kl_measures_the_rounding_against_a_teacher_in_floats(cli, saved, tmp_path):
    (text := tmp_path / "text.txt").write_text("abc " * 20)
    command = "eval", saved, "--task", "kl", "--teacher", saved, "--data", text, "--json"
    assert 1e-7 < json.loads(cli(*command, "--quantize", "int8").out)["kl"] < 0.01


def test_every_command_with_a_dtype_takes_quantize(cli):
    benches = [f"bench {name}" for name in ("decode", "generate", "serve", "kernels", "experts")]
    for command in ["generate", "serve", "eval", "export", "inspect", "doctor", *benches]:
        result = cli(*command.split(), "--quantize", "int4")
        assert result.code == 2 and "unknown quantization 'int4'" in result.err, command


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_smollm2_stays_close_to_fp32_and_keeps_the_contract():
    require(SMOL, "model.safetensors")
    plain, model = longreach.load(SMOL), longreach.load(SMOL, quantize="int8")
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = torch.tensor([plain.tokenizer.encode(text)[:512]])
    p, q = (own(ids)[0].log_softmax(1) for own in (plain, model))
    assert (p.exp() * (p - q)).sum(1).mean() < 0.01
    for check in PATHS:
        check(model)
