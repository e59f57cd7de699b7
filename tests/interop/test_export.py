import json

import pytest
import torch
import transformers

import longreach
from longreach.interop.export import _plain_spec, _plain_weights, export, plan_export
from longreach.spec import MLP, Attention, CrossAttention, Mamba2, ModelSpec, Rope, RoutedExperts
from longreach.spec.model import Parallel
from longreach.testing import random_model
from tests.interop.checkpoints import IDS, assert_same, their_logits
from tests.models import micro_model

MUP = {"parameterization": "mup++", "tie_embeddings": False}


@pytest.mark.parametrize(
    ("preset", "settings", "family"),
    [
        ("transformer", {}, "llama"),
        ("transformer", MUP | {"ntk_factor": 3}, "llama"),
        ("mamba", MUP, "mamba"),
        ("mamba2", MUP, "mamba2"),
        ("jamba", MUP | {"experts": 3}, "jamba"),
        ("doge", MUP, "doge"),
    ],
)
def test_a_preset_becomes_its_transformers_family(preset, settings, family, cli, tmp_path):
    model = micro_model(preset, **settings)
    model.save(tmp_path / "run" / "model")
    result = cli("export", tmp_path / "run", "--out", tmp_path / "out", "--json")
    assert json.loads(result.out)["format"] == family
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(theirs).__module__.startswith(f"transformers.models.{family}.")
    assert_same(their_logits(theirs), model(IDS))
    text = "Añil 😀\n"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == [
        *text.encode()
    ]
    assert theirs.generation_config.eos_token_id == [256]


def test_an_export_keeps_the_stored_type_and_overwrites_nothing(cli, tmp_path):
    micro_model("transformer").bfloat16().save(tmp_path / "in")
    assert cli("export", tmp_path / "in", "--out", tmp_path / "out").code == 0
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    )
    for taken in ("in", "out"):
        refused = cli("export", tmp_path / "in", "--out", tmp_path / taken)
        assert refused.code == 2
        assert "already exists" in refused.err
    assert longreach.load(tmp_path / "in").spec.name == "transformer"


def test_a_family_that_cannot_hold_the_model_says_where(cli, tmp_path):
    micro_model("transformer-ls").save(tmp_path / "in")
    refused = cli("export", tmp_path / "in", "--out", tmp_path / "out", "--format", "llama")
    assert refused.code == 2
    assert "blocks[0].mixer.window = 6" in refused.err
    assert (
        "did you mean 'llama'"
        in cli("export", tmp_path / "in", "--out", tmp_path / "out", "--format", "lama").err
    )
    assert not (tmp_path / "out").exists()


_ATTENTION = Attention(heads=2, kv_heads=2, head_dim=8, rope=Rope())
_BLOCK = {"mixer": _ATTENTION, "ffn": MLP(hidden=8)}


@pytest.mark.parametrize(
    ("block", "fields", "cause"),
    [
        ({"mixer": None}, {}, r"blocks\[1\].mixer = None"),
        ({"ffn": None}, {}, r"blocks\[1\].ffn = None"),
        ({"mixer": Parallel(mixers=[_ATTENTION] * 2)}, {}, "mixer.kind = parallel"),
        ({"ffn": MLP(hidden=8, activation="relu2")}, {}, "ffn.activation = relu2"),
        ({"mixer": _ATTENTION.replace(qk_norm=True)}, {}, "mixer.qk_norm = True"),
        ({"mixer": _ATTENTION.replace(output_gate=True)}, {}, "mixer.output_gate = True"),
        ({"mixer": _ATTENTION.replace(scale=0.5)}, {}, "mixer.scale = 0.5"),
        ({}, {"logit_multiplier": 0.5}, "logit_multiplier = 0.5"),
        ({}, {"residual_multiplier": 0.5, "parameterization": "mup++"}, "residual_multiplier"),
    ],
)
def test_a_field_that_a_family_does_not_know_is_refused_by_name(block, fields, cause):
    blocks = [_BLOCK, _BLOCK | block]
    spec = ModelSpec.parse({"vocab_size": 61, "width": 16, "blocks": blocks} | fields)
    with pytest.raises(longreach.LongreachError, match=f"not a llama: it cannot express .*{cause}"):
        plan_export(spec, "llama")
    assert plan_export(spec).format == ("granitemoehybrid" if fields else "wrapper")


def test_what_transformers_hybrids_cannot_do_is_said():
    mamba = {"kind": "mamba2", "heads": 4, "head_dim": 8}
    blocks = [{"mixer": mamba}, {"ffn": MLP(hidden=8, activation="relu2")}]
    tied = ModelSpec.parse({"vocab_size": 61, "width": 16, "blocks": blocks})
    assert plan_export(tied).format == "wrapper"
    assert "never ties its head" in plan_export(tied).note
    plan = plan_export(tied.replace(tie_embeddings=False))
    assert plan.format == "nemotron_h"
    assert "use_cache=False" in plan.note


def test_folded_multipliers_reach_every_layer_and_spare_an_explicit_scale():
    mixer = Parallel(mixers=[_ATTENTION, Mamba2(heads=2, head_dim=8, state=4, bias=True)])
    ffn = RoutedExperts(experts=3, top_k=2, hidden=8, shared=8)
    blocks = [{"mixer": mixer, "ffn": ffn}, {"ffn": MLP(hidden=8, bias=True)}]
    shared = _ATTENTION.replace(scale=0.9, export_kv="kv")
    gated = _ATTENTION.replace(output_gate=True)
    mixers = [shared, CrossAttention(heads=2, kv="kv"), gated, gated.replace(qk_norm=True)]
    blocks += [{"mixer": mixer} for mixer in mixers]
    model = random_model(ModelSpec.parse({"vocab_size": 61, "width": 64, "blocks": blocks} | MUP))
    plain = longreach.Model(_plain_spec(model.spec), model.tokenizer).to(model.dtype)
    plain.network.load_state_dict(_plain_weights(model.network))
    assert_same(plain(IDS), model(IDS))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "block",
    [
        {"mixer": Mamba2(heads=5, head_dim=8, state=4, bias=True)},
        {
            "mixer": Attention(
                heads=6, kv_heads=3, head_dim=8, rope=Rope(), bias=True, out_bias=True
            ),
            "ffn": MLP(hidden=8),
        },
    ],
)
def test_a_shape_that_transformers_refuses_gets_heads_of_zeros(block, tied, tmp_path):
    fields = {"vocab_size": 61, "width": 32, "norm_eps": 0.05, "tie_embeddings": tied}
    model = random_model(ModelSpec.parse(fields | {"blocks": [block] * 2}))
    plan = plan_export(model.spec)
    assert "heads of zeros" in plan.note
    export(model.network, model.tokenizer, tmp_path, plan)
    assert_same(
        their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), model(IDS)
    )


@pytest.mark.parametrize("size", ["tiny", "small", "125m", "350m", "1.3b"])
def test_the_baselines_have_a_family_at_every_size(size):
    presets = ["transformer", "mamba", "mamba2", "jamba", "doge"]
    formats = [plan_export(longreach.preset(name, size=size)).format for name in presets]
    assert formats == ["llama", *presets[1:]]
