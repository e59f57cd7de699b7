"""Expected values are the SambaY paper's and its released code's."""

import re
from pathlib import Path

import pytest

import longreach
from longreach import preset
from longreach.spec import Attention, default_learning_rate, preset_names
from longreach.spec.presets.registry import PRESETS

# M and 2 are the Mambas, D is Gated DeltaNet, W a window, F full attention, X cross-attention, and
# G and N are the GMUs.
LAYOUTS = {
    "transformer": (128, "FFFFFFFFFFFFFFFF"),
    "transformer-ls": (128, "WWWFWWWFWWWFWWWF"),
    "samba": (122, "MWMWMWMWMWMWMWMW"),
    "samba-yoco": (126, "MWMWMWMWMFXXXXXX"),
    "swa-yoco": (130, "WWWWWWWWWFXXXXXX"),
    "sambay": (124, "MWMWMWMWMFGXGXGX"),
    "sambay-da": (124, "MWMWMWMWMFGXGXGX"),
    "sambay-2": (124, "2W2W2W2W2FNXNXNX"),
    "sambay-a": (126, "MWMWMWMWMFGXGXGX"),
    "sambay-aa": (126, "MWMWMWMWMFGGGGGG"),
    "sambay-mlp": (120, "MWMWMWMWMFGXGXGX"),
    "mambay": (120, "MMMMMMMMMFGXGXGX"),
    "mambay-2": (120, "222222222FNXNXNX"),
    "s-gdny": (126, "DWDWDWDWDFNXNXNX"),
    "gdny": (120, "DDDDDDDDDFNXNXNX"),
}


def letter(mixer):
    if mixer.kind == "attention":
        return "W" if mixer.window else "F"
    if mixer.kind == "gmu":
        return "N" if mixer.normalized else "G"
    return {"mamba": "M", "mamba2": "2", "gated-deltanet": "D", "cross-attention": "X"}[mixer.kind]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_solver_finds_the_papers_aspect_ratio_and_layout(name):
    ratio, layout = LAYOUTS[name]
    spec = preset(name, depth=16)
    assert spec.width == 16 * ratio
    assert "".join(letter(block.mixer) for block in spec.blocks) == layout
    assert {block.ffn.hidden for block in spec.blocks} == {4 * spec.width}
    attention = [block.mixer for block in spec.blocks if isinstance(block.mixer, Attention)]
    assert {(a.heads, a.kv_heads, a.head_dim) for a in attention} == {(16, 4, 128)}
    rotary = name in ("transformer", "transformer-ls", "samba", "swa-yoco")
    assert {a.rope is not None for a in attention} == {rotary}
    assert {a.differential for a in attention} == {name == "sambay-da"}


@pytest.mark.parametrize(
    ("name", "index", "role", "width"),
    [
        ("sambay", 8, "mixer", 2 * 1984),
        ("sambay-2", 8, "mixer", 4096),
        ("gdny", 8, "mixer", 6 * 512),
        ("s-gdny", 8, "mixer", 6 * 512),
        ("sambay-a", 9, "mixer", 16 * 128),
        ("sambay-mlp", 9, "ffn", 4 * 1920),
    ],
)
def test_the_memory_comes_from_the_papers_layer(name, index, role, width):
    spec = preset(name, depth=16)
    assert getattr(spec.blocks[index], role).export_memory == "memory"
    assert list(spec.sites())[-1][1].memory("memory").width == width


@pytest.mark.parametrize("name", preset_names())
def test_any_preset_has_a_member_as_large_as_the_transformer(name):
    spec = preset(name, depth=next(d for d in range(32, 200, 8) if d in PRESETS[name].depths))
    outside = spec.parameter_count() - spec.embedding_count
    assert outside == pytest.approx(237_568 * spec.depth**3, rel=0.06)


def test_the_family_trains_by_the_papers_recipe():
    spec = preset("sambay", depth=24)
    scaling = spec.parameterization
    assert (scaling.kind, spec.vocab_size, spec.tie_embeddings) == ("mup++", 32_000, False)
    assert scaling.width_multiplier(spec.width) == pytest.approx(16 / 24)
    assert default_learning_rate(spec, 2**21) == pytest.approx(4e-4)
    assert default_learning_rate(spec, 2**19) == pytest.approx(2e-4)
    standard = preset("sambay", depth=24, parameterization="sp")
    assert standard == spec.replace(parameterization=scaling.replace(kind="sp"))


def test_no_model_code_mentions_a_presets_name():
    root = Path(longreach.__file__).parent
    quoted = re.compile(rf"""["']({"|".join(preset_names())})["']|spec\.name\b""")
    packages = ["network", "layers", "ops", "state", "objectives"]
    files = [file for package in packages for file in (root / package).rglob("*.py")]
    assert len(files) > 20
    assert [file.name for file in files if quoted.search(file.read_text("utf-8"))] == []
