"""Tiny random checkpoints that transformers saves, in odd configurations."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

_ATTENTION = {"intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
_BASES = {
    "llama": _ATTENTION,
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 6, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 8},
    "jamba": _ATTENTION
    | {"mamba_d_state": 4, "num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": _ATTENTION
    | {"hidden_size": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "doge": _ATTENTION,
    "qwen2": _ATTENTION,
    "granitemoehybrid": _ATTENTION | _MAMBA2 | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": _ATTENTION | _MAMBA2 | {"mamba_d_ssm": 20},
    "falcon_mamba": {"state_size": 4},
    "nemotron_h": _ATTENTION
    | {"head_dim": 10, "mamba_num_heads": 4, "mamba_head_dim": 5}
    | {"ssm_state_size": 4, "n_groups": 2, "chunk_size": 8, "time_step_min": 1e-12}
    | {"moe_intermediate_size": 12, "moe_shared_expert_intermediate_size": 9},
    "lfm2": _ATTENTION | {"block_multiple_of": 8},
    "lfm2_moe": _ATTENTION
    | {"num_experts": 5, "moe_intermediate_size": 12}
    | {"layer_types": ["conv", "full_attention"]},
    "qwen3": _ATTENTION | {"head_dim": 10},
}


def _rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **keys}, "head_dim": 16}


_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
CASES = {
    "llama": {},
    "llama biased tied": {
        "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 10,
        "num_key_value_heads": 1, "rms_norm_eps": 0.1,
    },
    "llama linear": _rope("linear", factor=2.5),
    "llama dynamic": _rope("dynamic", factor=4.0),
    "llama llama3": _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH),
    "llama yarn": _rope("yarn", **_STRETCH),
    "llama yarn tuned": _rope(
        "yarn", beta_fast=3, beta_slow=0.5, truncate=False, mscale=2, mscale_all_dim=1, **_STRETCH
    ),
    "mamba": {},
    "mamba odd": {
        "expand": 3, "conv_kernel": 2, "use_bias": True, "use_conv_bias": False, "state_size": 5,
        "time_step_rank": 3, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1,
    },
    "mamba2": {},
    "mamba2 grouped": {"n_groups": 3, "conv_kernel": 3, "tie_word_embeddings": True},
    "mamba2 limited": {
        "time_step_limit": (0.01, 0.03), "use_bias": True, "use_conv_bias": False,
        "layer_norm_epsilon": 0.1,
    },
    "jamba": {},
    "jamba odd": {
        "num_hidden_layers": 4, "attn_layer_period": 3, "attn_layer_offset": 0, "num_experts": 4,
        "expert_layer_period": 3, "expert_layer_offset": 2, "num_experts_per_tok": 3,
        "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_dt_rank": 5, "mamba_expand": 1,
        "rms_norm_eps": 0.1, "tie_word_embeddings": True,
    },
    "jamba dense": {"num_experts": 1},
    "bamba": {"attn_layer_indices": [1]},
    "bamba odd": {
        "attn_layer_indices": [0], "mamba_n_groups": 2, "attention_bias": True, "mlp_bias": True,
        "mamba_proj_bias": True, "time_step_limit": (0.5, 1.2), "tie_word_embeddings": True,
        **_rope("linear", factor=2.0, partial_rotary_factor=0.75),
    },
    "doge": {},
    "doge keeping": {
        "keep_window_size": 6, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1,
        "tie_word_embeddings": True,
    },
    "doge sliding": {"sliding_window": 5, "num_key_value_heads": 4, **_rope("dynamic", factor=4.0)},
    "qwen2": {"sliding_window": 3, "max_window_layers": 0},
    "qwen2 sliding": {
        "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1,
        "tie_word_embeddings": True, "rms_norm_eps": 0.1, **_rope("yarn", **_STRETCH),
    },
    "granitemoehybrid": {
        "num_local_experts": 0, "shared_intermediate_size": 20, "tie_word_embeddings": True,
        "embedding_multiplier": 1.5, "residual_multiplier": 0.22, "logits_scaling": 1.9,
        "attention_multiplier": 0.3, "position_embedding_type": "nope",
    },
    "granitemoehybrid experts": {
        "num_local_experts": 5, "num_experts_per_tok": 3, "shared_intermediate_size": 9,
        "position_embedding_type": "rope", "attention_bias": True, "mamba_n_groups": 2,
        "mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": (0.002, 0.02),
        "mamba_expand": 1, "rms_norm_eps": 0.1, **_rope("linear", factor=2.0),
    },
    "nemotron_h": {"hybrid_override_pattern": "M-*-"},
    "nemotron_h experts": {"hybrid_override_pattern": "ME*", "routed_scaling_factor": 2.5},
    "nemotron_h latent": {
        "hybrid_override_pattern": "E*MM-", "n_routed_experts": 12, "num_experts_per_tok": 4,
        "n_group": 4, "topk_group": 2, "norm_topk_prob": False, "moe_latent_size": 8,
        "mlp_bias": True, "use_bias": True, "attention_bias": True, "use_conv_bias": False,
        "conv_kernel": 3, "layer_norm_epsilon": 0.1,
    },
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2 odd": {
        "layer_types": ["full_attention", "conv"], "conv_bias": True, "conv_L_cache": 5,
        "block_ffn_dim_multiplier": 1.3, "tie_word_embeddings": False, "norm_eps": 0.1,
        **_rope("yarn", **_STRETCH),
    },
    "lfm2_moe": {"num_dense_layers": 1, "num_experts_per_tok": 2, "routed_scaling_factor": 1.7},
    "lfm2_moe odd": {"num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False},
    "falcon_h1": {
        "tie_word_embeddings": True, "embedding_multiplier": 0.7, "projectors_bias": True,
    },
    "falcon_h1 multiplied": {
        "mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2,
        "lm_head_multiplier": 0.6, "key_multiplier": 0.4, "attention_in_multiplier": 1.3,
        "attention_out_multiplier": 0.8, "ssm_in_multiplier": 1.2, "ssm_out_multiplier": 0.5,
        "ssm_multipliers": [0.3, 0.5, 0.7, 1.1, 1.4], "mlp_multipliers": [0.45, 1.6],
        "attention_bias": True, "mlp_bias": True, "mamba_proj_bias": True, "projectors_bias": True,
    },
    "falcon_h1 odd": {
        "mamba_rms_norm": True, "mamba_d_ssm": None, "mamba_n_groups": 2, "mamba_proj_bias": True,
        "time_step_limit": (0.002, 0.02), "rms_norm_eps": 0.1, **_rope("linear", factor=2.0),
    },
    "falcon_mamba": {},
    "falcon_mamba odd": {
        "mixer_rms_eps": 0.1, "expand": 16, "intermediate_size": 40, "use_bias": True,
        "tie_word_embeddings": False,
    },
    "qwen3": {},
    "qwen3 odd": {
        "use_sliding_window": True, "sliding_window": 4, "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"], "rms_norm_eps": 0.1,
        "num_attention_heads": 5, "num_key_value_heads": 1, "tie_word_embeddings": True,
    },
}  # fmt: skip

# Distinct tokens, because transformers breaks ties between Doge's gates arbitrarily.
IDS = torch.stack([torch.arange(1, 20) * step % 61 for step in (7, 11)])


def reference_model(case, **changes):
    """transformers' model, with no weight left at zero or one."""
    family = case.split()[0]
    keys = {"vocab_size": 61, "hidden_size": 24, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        family, **keys | _BASES[family] | CASES[case] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.state_dict(keep_vars=True).items():
            if name.endswith("dt_bias") and family != "bamba":
                weight.copy_(torch.linspace(-9, 0, len(weight)))  # Some heads forget very slowly.
            spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
            weight.add_(spread * torch.randn_like(weight))
    return model.eval()


@torch.no_grad()
def their_logits(model, ids=IDS):
    return model(ids, use_cache=False).logits


@torch.no_grad()
def cached_logits(model, ids=IDS):
    """Our logits from a prefill, single steps and a further chunk."""
    state = model.new_state(len(ids))
    pieces = ids.split([7, 1, 1, ids.shape[1] - 9], dim=1)
    return torch.cat([model(piece, state=state) for piece in pieces], dim=1)


def assert_same(actual, expected):
    assert expected.std() > 0.1
    torch.testing.assert_close(actual.to(expected.dtype), expected, atol=1e-4, rtol=0)


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)
