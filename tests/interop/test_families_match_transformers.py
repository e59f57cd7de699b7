import pytest
import torch
import transformers

import longreach
from longreach.interop import read_spec
from longreach.interop.export import export, plan_export
from tests.interop.checkpoints import (
    CASES,
    IDS,
    assert_same,
    cached_logits,
    edit_config,
    edit_tensors,
    reference_model,
    their_logits,
)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_transformers_logits_and_exports_back(case, tmp_path, caplog):
    theirs = reference_model(case)
    theirs.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    grouped = case in ("mamba2 grouped", "bamba odd")
    model = longreach.load(tmp_path / "in", config={"norm_per_group": False} if grouped else None)
    assert "ignoring" not in caplog.text
    assert model.spec.parameter_count() == theirs.num_parameters()
    expected = their_logits(theirs)
    assert_same(model(IDS), expected)
    assert_same(cached_logits(model), expected)

    plan = plan_export(model.spec)
    assert (plan.format, plan.note) == (case.split()[0], None)
    export(model.network, model.tokenizer, tmp_path / "out", plan, shard_bytes=20_000)
    back, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert_same(their_logits(back), expected)
    assert read_spec(tmp_path / "out") == model.spec


def test_the_gated_norm_spans_each_group_by_default(tmp_path):
    theirs = reference_model("mamba2 grouped")
    theirs.save_pretrained(tmp_path)
    across_groups = their_logits(theirs)
    for block in theirs.backbone.layers:

        def per_group(x, gate, norm=block.mixer.norm):
            groups = (x * torch.nn.functional.silu(gate)).unflatten(-1, (3, -1))
            scale = (groups.square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
            return (groups * scale).flatten(-2) * norm.weight

        block.mixer.norm.forward = per_group
    model = longreach.load(tmp_path)
    assert_same(model(IDS), their_logits(theirs))
    assert (model(IDS) - across_groups).abs().max() > 0.01
    assert plan_export(model.spec).format == "wrapper"
    assert "each group" in plan_export(model.spec, "mamba2").note


def test_dynamic_rope_past_its_context_equals_transformers_decoding(tmp_path):
    theirs = reference_model("llama dynamic", max_position_embeddings=6)
    theirs.save_pretrained(tmp_path)
    cache = transformers.DynamicCache()
    with torch.no_grad():
        steps = [theirs(token, past_key_values=cache).logits for token in IDS.split(1, dim=1)]
    model = longreach.load(tmp_path)
    assert_same(model(IDS), torch.cat(steps, dim=1))
    assert_same(cached_logits(model), torch.cat(steps, dim=1))


def test_older_spellings_of_a_llama_load(tmp_path):
    theirs = reference_model("llama linear", tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path)
    scaling = {"type": "linear", "factor": 2.5}
    edit_config(tmp_path, "rope_parameters", rope_theta=50, rope_scaling=scaling)
    more = {
        "lm_head.weight": theirs.lm_head.weight.detach(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    }
    edit_tensors(tmp_path, lambda tensors: tensors | more)
    assert_same(longreach.load(tmp_path)(IDS), their_logits(theirs))


@pytest.mark.parametrize(
    "case", ["jamba", "granitemoehybrid experts", "nemotron_h experts", "lfm2_moe"]
)
def test_stacked_experts_load_under_transformers_module_names(case, tmp_path):
    theirs = reference_model(case)
    theirs.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda _: {n: t.clone() for n, t in theirs.state_dict().items()})
    assert_same(longreach.load(tmp_path)(IDS), their_logits(theirs))


def test_nemotrons_step_has_no_floor_unless_asked_for(tmp_path, caplog):
    # transformers floors Δ in one pass, but not when it decodes.
    theirs = reference_model("nemotron_h experts", time_step_min=0.05)
    theirs.save_pretrained(tmp_path)
    edit_config(tmp_path, "layers_block_type", hybrid_override_pattern="ME*")
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.layers.0.norm.weight": torch.ones(24)})
    floored = longreach.load(tmp_path, config={"time_step_limit": [0.05, None]})
    assert "left out the multi-token drafter" in caplog.text
    assert_same(floored(IDS), their_logits(theirs))
    theirs.model.layers[0].mixer.time_step_limit = (0.0, torch.inf)
    assert_same(longreach.load(tmp_path)(IDS), their_logits(theirs))
    assert (floored(IDS) - their_logits(theirs)).abs().max() > 0.01
    halved = longreach.load(tmp_path, dtype="bfloat16").network.blocks[1].ffn
    assert torch.equal(
        halved.selection_bias, theirs.model.layers[1].mixer.gate.e_score_correction_bias
    )


def test_the_keys_of_published_lfm2s_outrank_transformers_own(tmp_path):
    theirs = reference_model("lfm2")
    theirs.save_pretrained(tmp_path)
    edit_config(
        tmp_path, "layer_types", "rope_parameters", block_ff_dim=40, intermediate_size=32,
        tie_embedding=True, tie_word_embeddings=False,
    )  # fmt: skip
    assert_same(longreach.load(tmp_path)(IDS), their_logits(theirs))


def test_sdar_is_qwen3_under_a_block_mask(tmp_path):
    theirs = reference_model("qwen3")
    theirs.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="sdar", mask_token_id=57)
    model, ids, blocks = longreach.load(tmp_path), IDS[:, :16] % 58, torch.arange(16) // 4
    ids[:, 13::2] = model.spec.mask_token_id
    mask = torch.zeros(16, 16).masked_fill(blocks[:, None] < blocks, -torch.inf)
    with torch.no_grad():
        expected = theirs(ids, attention_mask=mask.expand(2, 1, 16, 16)).logits
        state = model.new_state(2)
        cached = [model(piece, state=state) for piece in ids.split([8, 4, 4], dim=1)]
    assert_same(model(ids), expected)
    assert_same(torch.cat(cached, dim=1), expected)

    assert plan_export(model.spec).format == "wrapper"
    export(model.network, model.tokenizer, tmp_path / "out", plan_export(model.spec, "sdar"))
    assert read_spec(tmp_path / "out") == model.spec
    back = transformers.Qwen3ForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(their_logits(back), their_logits(theirs))


def test_the_authors_doge_has_a_gate_a_query_head_and_no_norms(tmp_path):
    # transformers computes that function once every query head has a key-value head of its own.
    theirs = reference_model("doge", num_key_value_heads=4)
    for layer in theirs.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.weight.data.view(2, 2, -1)[:, 1] = projection.weight.view(2, 2, -1)[:, 0]
    theirs.save_pretrained(tmp_path)
    renames = {
        "embed_tokens": "word_embed", "model.norm": "model.final_layernorm", "mlp": "feed_forward",
        "input_layernorm": "pre_layernorm", "post_attention_layernorm": "post_layernorm",
        "input_residual": "pre_residual.weight", "post_attention_residual": "post_residual.weight",
    }  # fmt: skip

    def authors(name, tensor):
        for new, old in renames.items():
            name = name.replace(new, old)
        if "k_proj" in name or "v_proj" in name:
            tensor = tensor.view(2, 2, 6, 24)[:, 0].reshape(12, 24)
        if "dt_proj" in name:
            tensor = tensor.view(4, 2, 2, 6).sum(2).flatten(1)
        return name, tensor

    edit_tensors(tmp_path, lambda tensors: dict(authors(*item) for item in tensors.items()))
    edit_config(
        tmp_path, "attention_bias", "mlp_bias", "rope_parameters", num_key_value_heads=2,
        hidden_bias=False, dynamic_mask_ratio=0.0, keep_window_size=4, rope_theta=10_000.0,
    )  # fmt: skip
    model = longreach.load(tmp_path)
    assert_same(model(IDS), their_logits(theirs))
    assert_same(cached_logits(model), their_logits(theirs))
    assert plan_export(model.spec).format == "wrapper"


def test_doges_experts_match_transformers_layer_run_a_token_at_a_time(tmp_path):
    # Its router mixes tokens when given several, and its block cannot take the layer's result.
    theirs = reference_model("doge", is_moe=True, num_experts=16, num_experts_per_tok=3)
    theirs.save_pretrained(tmp_path)
    for layer in theirs.model.layers:
        layer.mlp.forward = lambda x, one=layer.mlp.forward: torch.cat(
            [one(token[None, None])[0] for token in x.flatten(0, 1)]
        ).view_as(x)
    assert_same(longreach.load(tmp_path)(IDS), their_logits(theirs))


def test_the_stored_type_is_widened_on_a_cpu_unless_asked_for(tmp_path):
    reference_model("llama").bfloat16().save_pretrained(tmp_path)
    assert longreach.load(tmp_path).dtype == torch.float32
    assert longreach.load(tmp_path, dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *("llama yarn", "mamba odd", "jamba", "bamba", "doge keeping", "falcon_mamba"),
        *("granitemoehybrid experts", "nemotron_h latent", "lfm2_moe", "falcon_h1 odd"),
    ],
)
def test_a_checkpoint_loads_straight_to_the_gpu(case, tmp_path):
    theirs = reference_model(case)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    model = longreach.load(tmp_path, device="cuda")
    assert_same(model(IDS).cpu(), their_logits(theirs))
    assert_same(cached_logits(model).cpu(), their_logits(theirs))
