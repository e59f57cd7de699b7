"""Qwen3.5 and Qwen3-Next against transformers, on checkpoints that it saved."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import longreach
from longreach.interop import read_spec
from longreach.interop.export import export, plan_export
from tests.interop.checkpoints import (
    IDS,
    assert_same,
    cached_logits,
    edit_config,
    edit_tensors,
    their_logits,
)
from tests.models import micro_model
from tests.text.folders import tokenizer_folder

DENSE = {
    "vocab_size": 61, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5,
    "linear_value_head_dim": 7, "layer_types": ["linear_attention", "full_attention"],
}  # fmt: skip
SPARSE = DENSE | {
    "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 10,
}  # fmt: skip
ODD = {
    "attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1,
    "linear_conv_kernel_dim": 3, "linear_num_key_heads": 3, "num_key_value_heads": 1,
    "num_hidden_layers": 3, "layer_types": ["full_attention", *["linear_attention"] * 2],
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 32,
    },
}  # fmt: skip
CASES = {
    "qwen3_5_text": DENSE,
    "qwen3_5_text odd": DENSE | ODD,
    "qwen3_5_moe_text": SPARSE,
    "qwen3_next": SPARSE,
    "qwen3_next odd": SPARSE | ODD | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_next every other": SPARSE | {"decoder_sparse_step": 2, "partial_rotary_factor": 1.0},
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 24, "num_position_embeddings": 4}


@torch.no_grad()
def perturbed(model):
    """With no weight at zero or one, and decays slow enough for a state to matter."""
    for name, weight in model.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        weight.add_(spread * torch.randn_like(weight))
        if name.endswith(("dt_bias", "A_log")):
            weight.uniform_(-3, -1)
    return model.eval()


def text_model(case, **changes):
    config = transformers.AutoConfig.for_model(case.split()[0], **CASES[case] | changes)
    return perturbed(transformers.AutoModelForCausalLM.from_config(config))


def exported(model, folder):
    export(model.network, model.tokenizer, folder, plan_export(model.spec))
    back, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return back


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_transformers_logits_and_exports_back(case, tmp_path, caplog):
    theirs = text_model(case)
    theirs.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    model, expected = longreach.load(tmp_path / "in"), their_logits(theirs)
    assert "ignoring" not in caplog.text and "left out" not in caplog.text
    assert model.spec.parameter_count() == theirs.num_parameters()
    assert_same(model(IDS), expected)
    assert_same(cached_logits(model), expected)

    back = exported(model, tmp_path / "out")
    assert type(back) is type(theirs)
    assert_same(their_logits(back), expected)
    assert read_spec(tmp_path / "out") == model.spec


@pytest.mark.parametrize(("family", "keys"), [("qwen3_5", DENSE), ("qwen3_5_moe", SPARSE)])
def test_a_multimodal_checkpoint_loads_as_its_text_model(family, keys, tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
    published = {
        "attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
        "rope_parameters": rope | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.375},
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(
        family,
        text_config=keys | published,
        vision_config=VISION,
        tie_word_embeddings=keys == DENSE,
    )
    theirs = perturbed(transformers.AutoModelForImageTextToText.from_config(config))
    theirs.save_pretrained(tmp_path / "in", save_original_format=False)  # Experts stay stacked.
    edit_tensors(tmp_path / "in", lambda tensors: tensors | {"mtp.fc.weight": torch.ones(24, 48)})
    model, expected = longreach.load(tmp_path / "in"), their_logits(theirs)
    assert "left out the vision encoder" in caplog.text and "ignoring" not in caplog.text
    assert "left out the multi-token drafter, 1,152 weights" in caplog.text
    assert_same(cached_logits(model), expected)
    assert_same(their_logits(exported(model, tmp_path / "out")), expected)


def test_a_multimodal_checkpoint_stops_at_its_text_models_end_token(tmp_path):
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=DENSE | {"vocab_size": 288, "eos_token_id": 3}, vision_config=VISION
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    (tokenizer_folder(tmp_path) / "generation_config.json").unlink()
    assert longreach.load(tmp_path).tokenizer.stop_ids == {1, 3}


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"rope_theta": 70.0}, "ignoring rope_theta = 70.0"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters.rope_theta = 50.0"),
    ],
)
def test_a_rope_base_that_another_key_overrules_gets_a_warning(changes, notice, tmp_path, caplog):
    keys = DENSE | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}} | changes
    (tmp_path / "config.json").write_text(json.dumps(keys | {"model_type": "qwen3_5_text"}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters
    assert read_spec(tmp_path).blocks[1].mixer.rope.base == theirs["rope_theta"]
    assert notice in caplog.text


def test_two_rotary_fractions_are_refused(tmp_path):
    keys = {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.25}}
    (tmp_path / "config.json").write_text(json.dumps(keys | {"model_type": "qwen3_next"}))
    with pytest.raises(longreach.LongreachError, match=r"0\.5, but 0\.25 in rope_parameters"):
        read_spec(tmp_path)


def test_qwen3_nexts_published_spelling_loads(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 70.0, "partial_rotary_factor": 0.5}
    theirs = text_model("qwen3_next", rope_parameters=rope)
    theirs.save_pretrained(tmp_path)
    edit_config(
        tmp_path, "layer_types", "rope_parameters", full_attention_interval=2, rope_theta=70,
        partial_rotary_factor=0.5, rope_scaling=None, use_sliding_window=False,
    )  # fmt: skip
    assert_same(longreach.load(tmp_path)(IDS), their_logits(theirs))


def test_the_preset_exports_as_qwen3_5_and_agrees_over_several_chunks(tmp_path):
    model = micro_model("gated-deltanet", parameterization="mup++")
    model.network.norm.weight.data /= 8  # Logits of order one, as the other cases have.
    back, ids = exported(model, tmp_path / "out"), torch.randint(257, (1, 150))
    assert back.config.model_type == "qwen3_5_text"
    assert_same(their_logits(back, ids), model(ids))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("Añil 12\n") == [*"Añil 12\n".encode()]


def test_bf16_gains_survive_a_round_trip_through_fp32(tmp_path):
    text_model("qwen3_5_text").bfloat16().save_pretrained(tmp_path / "in")
    exported(longreach.load(tmp_path / "in"), tmp_path / "out")
    before, after = (load_file(tmp_path / side / "model.safetensors") for side in ("in", "out"))
    assert len(before) == len(after)
    for name, tensor in before.items():
        assert torch.equal(after[name.replace("language_model.", "")].bfloat16(), tensor)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 2),
        ("qwen3_5", "layer_types", ["full_attention"]),
        ("qwen3_5", "linear_num_key_heads", 4),
        ("qwen3_5", "linear_key_head_dim", 512),
        ("qwen3_5", "rope_parameters", "yarn"),
        ("qwen3_5", "quantization_config", {"quant_method": "fp8"}),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(family, key, value, tmp_path):
    config = {"model_type": family, "text_config": DENSE | {key: value}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(longreach.LongreachError, match=f"config.json: {key}"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    "case", ["qwen3_5_text", *(pytest.param(c, marks=pytest.mark.slow) for c in list(CASES)[2:4])]
)
def test_a_checkpoint_is_tuned_generates_and_is_taken_away(case, cli, tmp_path):
    start, run, text = (tmp_path / name for name in ("start", "run", "text.txt"))
    text_model(case, vocab_size=288).save_pretrained(start)
    tokenizer_folder(start)
    text.write_text("to be or not to be " * 100)
    trained = cli(
        "train", "--init", start, "--data", text, "--out", run, "--steps", 6, "--device", "cpu",
        "--no-sample", "--set", "batch.rows=2", "--set", "batch.length=16",
        "--set", "optimizer.learning_rate=0.02",
    )  # fmt: skip
    assert trained.code == 0, trained.err
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").open()]
    assert losses[-1] < losses[0] - 1
    model = longreach.load(run)
    theirs = exported(model, tmp_path / "out")
    ours = model.complete([IDS[0].tolist()], model.sampling(max_tokens=12, temperature=0))[0]
    ids = torch.cat([IDS[0], torch.tensor(ours.token_ids)])[None]
    assert their_logits(theirs, ids)[0, 18:-1].argmax(1).tolist() == list(ours.token_ids)
