import json
import subprocess
import sys

import pytest
import torch

from tests.models import micro_model

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from longreach.cli import main; main()"


def inspect(cli, *arguments):
    result = cli("inspect", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_phi4_mini_flash_has_its_released_size(cli):
    short, long = (inspect(cli, "phi4-mini-flash", "--context", n) for n in ("1k", 1025))
    assert short["parameters"] == 3_852_562_944
    assert short["state_bytes_per_token"] == long["state_bytes"] - short["state_bytes"] == 5120
    assert inspect(cli, "phi4-mini-flash", "--dtype", "float32")["state_bytes_per_token"] == 10_240


def test_a_transformers_figures_match_the_textbook(cli):
    found = inspect(cli, "transformer", "--depth", 16, "--context", 1000, "--set", "vocab_size=100")
    matrices = 16 * 14.5 * 2048**2
    assert found["parameters"] == matrices + 2 * 100 * 2048 + 33 * 2048
    assert found["flops_per_token"] == 2 * (matrices + 100 * 2048) + 16 * 4 * 2048 * 1000
    assert found["state_bytes"] == 16 * 2 * 512 * 2 * 1000


def test_a_saved_model_is_described_truly_without_torch(tmp_path):
    model = micro_model("sambay")
    model.save(tmp_path)
    state = model.new_state()
    model(torch.zeros(1, 50, dtype=torch.long), state)
    arguments = ["inspect", tmp_path, "--context", "50", "--dtype", "float32", "--json"]
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *arguments])
    found = json.loads(output)
    assert found["parameters"] == sum(weight.numel() for weight in model.parameters())
    assert found["state_bytes"] == state.nbytes
    layers = [layer for block in found["blocks"] for layer in block.values()]
    assert sum(layer["state_bytes"] for layer in layers) == state.nbytes


def test_the_picture_folds_repeats_and_shows_what_is_shared(cli):
    out = " ".join(cli("inspect", "sambay", "--depth", 16).out.split())
    landmarks = ["0-7 4x", "window 128", "→ memory", "→ kv", "10-15 3x", "on 'kv'", "head "]
    places = [out.index(landmark) for landmark in landmarks]
    assert places == sorted(places)
    assert "2,048 bytes per token" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sambayy"], "did you mean 'sambay'"),
        (["absent.yaml"], "cannot read absent.yaml"),
        (["sambay", "--context", "-4"], "--context needs a count"),
        (["sambay", "--dtype", "int4"], "unknown dtype"),
        (["sambay", "--set", "window"], "is not key=value"),
        (["sambay", "--set", "window=["], "window: input should be a valid integer"),
        (["sambay", "--set", "name=x"], "unknown key 'name'"),
        (["sambay", "--set", "source=x"], "unknown key 'source'"),
        (["sambay", "--size", "tiny", "--depth", 8], "one or the other"),
        ([".", "--size", "tiny"], "is a model, so its size cannot be set"),
    ],
)
def test_a_mistake_gets_one_message(cli, arguments, message):
    result = cli("inspect", *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert len(result.err.splitlines()) == 1
