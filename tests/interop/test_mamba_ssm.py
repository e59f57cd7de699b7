"""The layout of state-spaces/mamba-130m and its kin."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import longreach
from longreach import LongreachError
from tests.interop.checkpoints import IDS, assert_same, edit_config, reference_model, their_logits
from tests.text.folders import tokenizer_folder

MIXERS = {
    "mamba": {"d_state": 4, "dt_min": 0.01},
    "mamba2": {"layer": "Mamba2", "d_state": 4, "headdim": 8},
}


def authors_checkpoint(folder, family="mamba"):
    theirs = reference_model(family, vocab_size=288, tie_word_embeddings=True)
    weights = {n.replace("embeddings", "embedding"): t for n, t in theirs.state_dict().items()}
    torch.save(weights, folder / "pytorch_model.bin")
    config = {"d_model": 24, "n_layer": 2, "vocab_size": 277, "pad_vocab_size_multiple": 16}
    config |= {"ssm_cfg": MIXERS[family], "rms_norm": True, "fused_add_norm": True}
    (folder / "config.json").write_text(json.dumps(config))
    return theirs


@pytest.mark.parametrize("family", MIXERS)
def test_the_pickle_is_read_on_request_and_converts(family, cli, tmp_path):
    expected = their_logits(authors_checkpoint(tmp_path, family))
    with pytest.raises(LongreachError, match=r"allow_pickle=True.*EleutherAI/gpt-neox-20b"):
        longreach.load(tmp_path)
    assert_same(longreach.load(tmp_path, allow_pickle=True)(IDS), expected)

    words, out = tmp_path / "words", tmp_path / "out"
    tokenizer_folder(words)
    assert "--allow-pickle --tokenizer" in cli("export", tmp_path, "--out", out).err
    assert cli("export", tmp_path, "--out", out, "--allow-pickle", "--tokenizer", words).code == 0
    assert_same(their_logits(transformers.AutoModelForCausalLM.from_pretrained(out)), expected)
    assert longreach.load(out).tokenizer.size == 280


def test_a_pickle_with_more_than_tensors_is_refused_and_runs_nothing(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    authors_checkpoint(tmp_path)
    path = tmp_path / "pytorch_model.bin"
    whole = path.read_bytes()
    for write, cause in [
        (lambda: torch.save({"weight": Touch()}, path), "more than tensors"),
        (lambda: torch.save({"state_dict": {}}, path), "tensors by name"),
        (lambda: path.write_bytes(whole[: len(whole) // 2]), "damaged"),
    ]:
        write()
        with pytest.raises(LongreachError, match=cause):
            longreach.load(tmp_path, allow_pickle=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_layer_idx": [1]}, "attn_layer_idx"),
        ({"d_intermediate": 64}, "d_intermediate"),
        ({"ssm_cfg": {"layer": "Mamba3"}}, "ssm_cfg.layer"),
        ({"ssm_cfg": {"layer": "Mamba2", "D_has_hdim": True}}, "ssm_cfg.D_has_hdim"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(changes, cause, tmp_path):
    (tmp_path / "config.json").write_text('{"d_model": 64, "n_layer": 2}')
    edit_config(tmp_path, **changes)
    with pytest.raises(LongreachError, match=cause):
        longreach.load(tmp_path)
