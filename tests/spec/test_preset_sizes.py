import pytest
from hypothesis import given
from hypothesis import strategies as st

from longreach import LongreachError, ModelSpec, preset
from longreach.spec import Attention, Rope, preset_names
from longreach.spec.presets.registry import PRESETS, parse_size

SIZES = [
    ("300k", 300_000, 257),
    ("tiny", 10**6, 512),
    ("small", 25 * 10**6, 8192),
    ("125m", 125 * 10**6, 50_257),
    ("1.3b", 1_300 * 10**6, 128_256),
    ("7b", 7 * 10**9, 32_000),
]


def objectives(name):
    return list(dict.fromkeys([PRESETS[name].settings().objective, "diffusion"]))


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_meets_its_size_within_three_percent(name):
    for objective, sizes in zip(objectives(name), [SIZES, SIZES[1::2]], strict=False):
        for size, count, vocab_size in sizes:
            spec = preset(name, size, vocab_size=vocab_size, objective=objective)
            assert spec.parameter_count() == pytest.approx(count, rel=0.03), (size, objective)
            assert (spec.name, spec.vocab_size, spec.objective) == (name, vocab_size, objective)


@given(
    name=st.sampled_from(preset_names()),
    exponent=st.floats(5.7, 10.5),
    share=st.floats(0, 1),
    tied=st.booleans(),
)
def test_any_count_is_met(name, exponent, share, tied):
    count = round(10**exponent)
    vocab_size = 258 + round(share * min(count / 500, 250_000))
    spec = preset(name, count, vocab_size=vocab_size, tie_embeddings=tied)
    assert spec.parameter_count() == pytest.approx(count, rel=0.03)


def test_a_named_size_stands_beside_a_large_vocabulary():
    spec = preset("sambay", "tiny", vocab_size=50_257)
    assert spec.parameter_count() - spec.embedding_count == pytest.approx(10**6, rel=0.03)


@pytest.mark.parametrize(
    ("text", "count"),
    [("Tiny", 10**6), (" 125M ", 125 * 10**6), ("1.3b", 13 * 10**8), ("2e6", 2 * 10**6), (7, 7)],
)
def test_sizes_are_read_as_people_write_them(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("name", preset_names())
def test_settings_reach_every_preset_and_survive_storage(name):
    settings = {"window": 6, "rope_base": 640_000, "ntk_factor": 2, "parameterization": "mup++"}
    for size in ["tiny", *PRESETS[name].published]:
        spec = preset(name, size, **settings)
        assert spec.parameterization.kind == "mup++"
        for mixer in (block.mixer for block in spec.blocks):
            assert not isinstance(mixer, Attention) or mixer.window in (None, 6)
            ropes = [value for _, value in mixer if isinstance(value, Rope)]
            assert all((rope.base, rope.ntk_factor) == (640_000, 2) for rope in ropes)
        assert ModelSpec.model_validate_json(spec.model_dump_json()) == spec


def test_a_setting_that_a_preset_has_no_use_for_changes_nothing():
    assert preset("mamba2", window=6, rope_base=5, ntk_factor=4) == preset("mamba2")
    assert preset("transformer", window=6, block_size=None) == preset("transformer")


def test_an_ntk_factor_can_be_set_afterwards():
    assert preset("swa-yoco").with_ntk_factor(8) == preset("swa-yoco", ntk_factor=8)
    with pytest.raises(LongreachError, match="sambay has no RoPE"):
        preset("sambay").with_ntk_factor(8)
    with pytest.raises(LongreachError, match=r"ntk_factor: .* greater than or equal to 1"):
        preset("samba").with_ntk_factor(0.5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sambai", {}, "unknown preset 'sambai'; did you mean 'samba"),
        ("gpt", {}, "unknown preset 'gpt'; choose from .*sambay"),
        ("sambay", {"windw": 4}, "unknown key 'windw'; did you mean 'window'"),
        ("sambay", {"window": 0}, "window: input should be greater than 0"),
        ("sambay", {"window": True}, "window: needs a number, got true"),
        ("sambay", {"rope_base": float("nan")}, "rope_base: input should be a finite number"),
        ("transformer", {"rope_base": 1}, "rope_base: input should be greater than 1"),
        ("sambay", {"objective": "mlm"}, "objective: input should be 'ar' or 'diffusion'"),
        ("sambay", {"parameterization": "mu"}, "should be 'sp', 'mup' or 'mup\\+\\+'"),
        ("sambay", {"block_size": 8}, "only the diffusion objective has blocks"),
        ("sambay", {"size": "huge"}, "size 'huge' is not tiny, small or a parameter count"),
        ("sambay", {"size": -5}, "size -5 is not"),
        ("sambay", {"size": 1000}, "cannot have 1,000 parameters .* nearest shape has"),
        ("sambay", {"size": "1m", "vocab_size": 200_000}, "with a vocabulary of 200,000"),
        ("sambay", {"size": "tiny", "depth": 8}, "a depth fixes the size"),
        ("sambay", {"depth": 10}, "sambay has depths 8, 12, 16 .* not 10"),
        ("sambay", {"width": 64}, "a width needs a depth"),
        ("transformer", {"depth": 6}, "multiple of 4, not 6"),
        ("sambay-da", {"depth": 12}, "pairs up heads, but there are 3 key-value heads"),
    ],
)
def test_a_mistake_is_named(name, settings, message):
    with pytest.raises(LongreachError, match=message):
        preset(name, **settings)
