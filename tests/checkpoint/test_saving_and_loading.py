import json
from pathlib import Path

import pytest
import torch

import longreach
from longreach import LongreachError
from longreach.interop.export import Plan, export
from longreach.spec import preset_names
from longreach.text import load_tokenizer
from tests.models import micro_model
from tests.text.folders import tokenizer_folder

SAMPLE = Path(__file__).parents[1] / "samples" / "model-v1"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    micro_model("transformer").save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_comes_back_bit_for_bit(preset, tmp_path):
    model = micro_model(preset, vocab_size=260)
    model.save(tmp_path)
    again = longreach.load(tmp_path)
    assert again.spec == model.spec
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in again.parameters())
    assert not [*again.buffers()]


def test_a_model_of_format_1_still_opens_and_computes_the_same():
    model = longreach.load(SAMPLE)
    expected = torch.tensor(json.loads((SAMPLE / "logits.json").read_text()))
    torch.testing.assert_close(model(torch.arange(12)[None])[0, -1], expected, atol=1e-4, rtol=0)


def test_a_save_replaces_an_earlier_one_and_leaves_other_files(saved):
    (saved / "notes.txt").write_text("mine")
    (saved / "chat_template.jinja").write_text("of the earlier model")
    (saved / "added_tokens.json").write_text('{"<earlier>": 256}')
    other = micro_model("mamba2", vocab_size=256)
    other.save(saved)
    again = longreach.load(saved.parent)
    assert (again.spec, again.tokenizer.eos_id, again.tokenizer.template) == (
        other.spec,
        None,
        None,
    )
    assert again.tokenizer.fingerprint == other.tokenizer.fingerprint
    assert (saved / "notes.txt").read_text() == "mine"
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1


def test_a_save_replaces_the_shards_of_an_earlier_one(tmp_path):
    model = micro_model("sambay")
    export(model.network, model.tokenizer, tmp_path, Plan(None), shard_bytes=50_000)
    assert len([*tmp_path.glob("*.safetensors")]) > 1
    model.save(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors*")] == ["model.safetensors"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_save_never_replaces_someone_elses_file(name, tmp_path):
    (tmp_path / name).write_text('{"model_type": "llama"}')
    before = contents(tmp_path)
    with pytest.raises(LongreachError, match=f"its {name} is not part of a Longreach model"):
        micro_model("transformer").save(tmp_path)
    assert contents(tmp_path) == before


def test_a_failed_save_leaves_what_was_there(saved, monkeypatch):
    def disk_full(path, *tensors):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("longreach.checkpoint.folder.write_tensors", disk_full)
    before = contents(saved)
    for folder in (saved, saved.parent / "new"):
        with pytest.raises(LongreachError, match="No space left"):
            micro_model("mamba2").save(folder)
    assert contents(saved) == before
    assert [*saved.parent.iterdir()] == [saved]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated: it has"),
        ("model.safetensors", lambda data: data[:40], "truncated: it ends inside its header"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: data + b"0", "damaged"),
        ("model.safetensors", lambda data: data.replace(b"shape", b"shapx"), "damaged header"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "Git LFS pointer"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: data.replace(b'_version": 1', b'_version": 2'), "upgrade"),
        ("config.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "upgrade"),
        ("config.json", lambda data: data.replace(b'"width": 32', b'"width": 48'), "has the shape"),
        ("config.json", lambda data: data.replace(b'"norm_eps"', b'"eps"'), "spec.eps: unknown"),
        ("tokenizer.json", lambda data: data[:50], "not a tokenizer"),
    ],
)
def test_a_damaged_file_is_named(saved, name, damage, cause):
    (saved / name).write_bytes(damage((saved / name).read_bytes()))
    with pytest.raises(LongreachError, match=cause) as caught:
        longreach.load(saved)
    assert name in str(caught.value)


def test_what_is_no_model_says_so(saved):
    (saved.parent / "started").mkdir()
    (saved.parent / "started" / "run.json").touch()
    for source, cause in (
        (saved.parent / "started", "has saved no model yet"),
        (saved / "absent", "does not exist"),
        (saved / "model.safetensors", "is a file"),
        (tokenizer_folder(saved.parent / "words"), "has no config.json"),
        ("", "empty"),
    ):
        with pytest.raises(LongreachError, match=cause):
            longreach.load(source)
    with pytest.raises(LongreachError, match="only a hub name has a revision"):
        longreach.load(saved, revision="main")


def test_a_tokenizer_may_be_smaller_than_the_vocabulary_but_not_larger(saved, tmp_path):
    words = tokenizer_folder(tmp_path / "words")
    with pytest.raises(LongreachError, match="vocabulary of only 257"):
        longreach.load(saved, tokenizer=words)
    with pytest.raises(LongreachError, match=r"got tokenizers\.Tokenizer"):
        longreach.load(saved, tokenizer=load_tokenizer(words).backend)
    model = micro_model("transformer", vocab_size=400)
    model.tokenizer = load_tokenizer(words)
    model.save(saved)
    assert longreach.load(saved).tokenizer.fingerprint == model.tokenizer.fingerprint


def test_rope_can_be_stretched_at_load(saved):
    assert longreach.load(saved, ntk_factor=4).spec == micro_model("transformer", ntk_factor=4).spec


def test_a_loaded_model_does_not_depend_on_its_files(saved):
    model = longreach.load(saved)
    before = model.network.embedding.weight.clone()
    path = saved / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(model.network.embedding.weight, before)
