import shutil
import subprocess
import sys

import pytest
import torch

import longreach
from longreach import LongreachError
from longreach.checkpoint.table import Shares
from longreach.interop.families.llama import Llama, llama_table
from tests.interop.checkpoints import IDS, edit_config, edit_tensors, reference_model

Q = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference_model("llama").save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "llama")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "unknown model_type 'gpt2'.*llama, mamba"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type.*longrope"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "longrope"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.*factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "rope_parameters.*low_freq"),
        ({"num_key_value_heads": 3}, "4 query heads do not split over 3"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"intermediate_size": 10**13}, "too large for this machine.*GiB"),
        ({"num_hidden_layers": 3}, "model.layers.2.* and 8 more are missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.* are unexpected"),
        ({"intermediate_size": 41}, r"gate_proj.weight has the shape \(40, 24\).*\(41, 24\)"),
        ({"tie_word_embeddings": True}, "ties lm_head.weight to model.embed_tokens.weight"),
        ({"model_type": "doge", "dynamic_mask_ratio": 0.5}, "dynamic_mask_ratio"),
        ({"model_type": "mamba2", "norm_before_gate": True, "rms_norm": False}, "rms_norm"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"model_type": "granitemoehybrid", "position_embedding_type": "alibi"}, "position_emb"),
        (
            {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}
            | {"num_attention_heads": 64, "head_dim": None},
            "head_dim",
        ),
        ({"model_type": "lfm2", "block_ffn_dim_multiplier": 1e308}, "block_ffn_dim_multiplier"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ({"model_type": "nemotron_h", "n_group": 3}, "8 experts do not split into 3 groups"),
        ({"model_type": "lfm2", "block_use_swiglu": False}, "block_use_swiglu"),
        ({"model_type": "falcon_h1", "ssm_multipliers": [1, 2]}, "ssm_multipliers"),
        ({"model_type": "sdar"}, "mask_token_id: 151669"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(LongreachError, match=cause):
        longreach.load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {n: v for n, v in t.items() if n != Q}, f"{Q} is missing"),
        (lambda t: t | {"stray": torch.ones(1)}, "stray is unexpected"),
        (lambda t: t | {Q: t[Q].reshape(12, 48)}, rf"{Q} has the shape \(12, 48\)"),
        (lambda t: t | {Q: t[Q].to(torch.int8)}, f"{Q} is I8; quantised"),
    ],
)
def test_tensors_are_checked_before_any_is_read(folder, change, cause, monkeypatch):
    edit_tensors(folder, change)
    monkeypatch.setattr("longreach.checkpoint.weights.safe_open", None)
    with pytest.raises(LongreachError, match=cause):
        longreach.load(folder)


def test_a_missing_shard_is_named(tmp_path):
    reference_model("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    shard = min(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(LongreachError, match=f"lacks the shard {shard.name}"):
        longreach.load(tmp_path)


def test_pickles_and_remote_code_are_never_run(folder):
    (folder / "theirs.py").write_text("raise SystemExit('ran')")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "theirs.Model"})
    assert longreach.load(folder).spec.name == "llama"
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LongreachError, match=r"pytorch_model\.bin is a pickle"):
        longreach.load(folder)


def test_a_key_of_no_known_meaning_is_reported(folder, caplog):
    edit_config(folder, logit_cap=30)
    longreach.load(folder)
    assert "ignoring the config keys logit_cap" in caplog.text
    with pytest.raises(LongreachError, match="did you mean 'rms_norm_eps'"):
        longreach.load(folder, config={"rms_eps": 0.1})


def test_a_part_that_is_left_out_is_reported(folder, caplog, monkeypatch):
    table = [*llama_table(Shares((2, 1, 1))), ("eyes.*", None, "the vision encoder")]
    monkeypatch.setattr(Llama, "table", lambda _: table)
    more = {"eyes.a": torch.ones(2, 3), "eyes.b": torch.ones(4)}
    more["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    edit_tensors(folder, lambda tensors: tensors | more)
    longreach.load(folder)
    assert caplog.messages == [f"{folder}: left out the vision encoder, 10 weights"]


def test_without_a_tokenizer_ids_work_and_text_says_why_not(folder, tmp_path):
    model = longreach.load(folder)
    model.save(tmp_path / "saved")
    again = longreach.load(tmp_path / "saved")
    assert torch.equal(again(IDS), model(IDS))
    assert again.tokenizer.stop_ids == {2}
    with pytest.raises(LongreachError, match=r"has no tokenizer\.json"):
        again.generate("hello")


def test_a_spec_is_read_without_weights_or_torch(folder):
    (folder / "model.safetensors").unlink()
    script = (
        "import sys; from longreach.interop import read_spec\n"
        "print(read_spec(sys.argv[1]).width, {'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert printed == "24 set()\n"
