import re

import pytest
import yaml

from longreach import LongreachError, architecture, preset
from longreach.spec import MixerSpec, Rope

SAMBAY = """\
name: sambay
width: 64
define:
  scan: {mixer: mamba, ffn: mlp}
  local: {mixer: {kind: attention, window: 128}, ffn: mlp}
  samba: [scan, local]
blocks:
  - {use: samba, repeat: 2}
  - use: scan
    mixer: {export_memory: memory}
  - use: local
    mixer: {window: null, export_kv: kv}
  - {use: scan, mixer: {kind: gmu, memory: memory}}
  - mixer: {kind: cross-attention, kv: kv}
    ffn: mlp
"""


@pytest.fixture
def read(tmp_path):
    def read(text, size=None, encoding="utf-8", **settings):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text.encode(encoding))
        return architecture(path, size, **settings)

    return read


@pytest.mark.parametrize(
    "settings", [{}, {"window": 6, "vocab_size": 99}, {"objective": "diffusion", "block_size": 4}]
)
def test_a_file_can_spell_out_a_preset(read, settings):
    assert read(SAMBAY, **settings) == preset("sambay", depth=8, width=64, **settings)


CHEEMS = """\
name: cheems
width: 64
learned_residual: true
norm_eps: 1.0e-6
blocks:
  - {repeat: 7, mixer: rotary-ssd, ffn: KIND}
  - {mixer: {kind: dynamic-mask, gate: additive, keep_window: 2048}, ffn: KIND}
"""


@pytest.mark.parametrize(
    ("ffn", "settings"),
    [
        ("cdmoe", {}),
        ("peer", {"rope_base": 640_000, "ntk_factor": 2, "window": 6}),
        ("routed", {"objective": "diffusion", "block_size": 4}),
    ],
)
def test_the_layers_of_cheems_take_their_dimensions_and_settings_too(read, ffn, settings):
    expected = preset("cheems", depth=8, width=64, gate="additive", ffn=ffn, **settings)
    assert read(CHEEMS.replace("KIND", ffn), **settings) == expected


def test_parallel_mixers_are_completed_as_they_are_alone(read):
    mixers = ["mamba2", "{kind: attention, heads: 2, window: 9, rope: true}"]
    settings = {"width": 64, "objective": "diffusion", "window": 6, "rope_base": 500}
    alone = read(f"blocks: [{', '.join(f'mixer: {mixer}' for mixer in mixers)}]", **settings)
    text = f"blocks:\n- mixer:\n    kind: parallel\n    mixers:\n    - {mixers[0]}\n    - "
    [block] = read(text + mixers[1], **settings).blocks
    assert block.mixer.mixers == tuple(block.mixer for block in alone.blocks)
    with pytest.raises(LongreachError, match=r":6: blocks\[0\].mixer.mixers\[1\].windw: unknown"):
        read(text + "{kind: attention, windw: 9}", **settings)


def test_a_key_named_rope_of_ones_own_kind_is_left_as_it_is(read):
    class Turned(MixerSpec):
        kind: str = "turned"
        rope: bool = False

    assert (
        read("width: 8\nblocks: [mixer: {kind: turned, rope: true}]").blocks[0].mixer.rope is True
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(SAMBAY.replace("\n", "\r\n"), encoding=encoding) == read(SAMBAY)


@pytest.mark.parametrize("name", ["swa-yoco", "sambay-2", "phi4-mini-flash"])
def test_a_stored_spec_is_a_valid_file(read, name):
    spec = preset(name, depth=8, objective="diffusion")
    assert read(yaml.safe_dump(spec.model_dump(mode="json"))) == spec


@pytest.mark.parametrize(
    "text", [SAMBAY.replace("width: 64\n", ""), "blocks: [{repeat: 6, mixer: mamba}]"]
)
def test_a_file_without_a_width_takes_any_size(read, text):
    for size, count in [(None, 10**6), ("3m", 3 * 10**6), ("1.3b", 13 * 10**8)]:
        assert read(text, size).parameter_count() == pytest.approx(count, rel=0.03)


def test_a_stack_that_cannot_stretch_is_told_a_size_that_it_can_have(read):
    text = "blocks: [{repeat: 4, mixer: {kind: mamba, inner: 4096, rank: 4}}]"
    with pytest.raises(LongreachError, match="give as the size") as refusal:
        read(text)
    nearest = int(re.search(r"shape has ([\d,]+),", str(refusal.value))[1].replace(",", ""))
    assert read(text, nearest).parameter_count() == nearest


def test_omitted_dimensions_follow_the_stated_ones(read):
    spec = read(
        "width: 96\nblocks:\n- mixer: {kind: attention, heads: 3, export_kv: k}\n"
        "- mixer: {kind: cross-attention, kv: k}"
    )
    first, second = (block.mixer for block in spec.blocks)
    assert (first.kv_heads, first.head_dim, second.heads) == (3, 32, 3)


def test_settings_win_over_the_file_and_leave_the_rest(read):
    text = (
        "objective: diffusion\nblock_size: 8\nparameterization: {kind: mup, base_width: 64}\n"
        "blocks: [{mixer: {kind: attention, rope: {base: 5e5, fraction: 0.5}}, ffn: mlp}]"
    )
    plain, changed = read(text), read(text, objective="ar", ntk_factor=4, parameterization="mup++")
    assert (plain.block_size, changed.block_size) == (8, 1)
    assert changed.parameterization == plain.parameterization.replace(kind="mup++")
    assert changed.blocks[0].mixer.rope == Rope(base=5e5, fraction=0.5, ntk_factor=4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory: memory}}", "memory: m}}", r":13: blocks\[6\].mixer.memory: no earlier block has"),
        ("kv: kv}\n    ffn", "kv: memory}\n    ffn", r":14: blocks\[7\].mixer.kv: no earlier"),
        ("kind: gmu,", "kind: gmu, width: 64,", r":13: .*width: is 64, but 'memory' is 128 wide"),
        ("cross-attention,", "cross-attention, head_dim: 8,", r":14: .*'kv' has heads of 16"),
        ("cross-attention,", "cross-attention, heads: 3,", r":14: .*3 query heads do not split"),
        ("window: 128", "windw: 128", r":5: .*unknown key 'windw'; did you mean 'window'"),
        ("window: 128", "window: yes", r":5: .*window: needs a number"),
        ("window: null, ", "", r":12: .*export_kv: only attention without a window"),
        ("mixer: mamba", "mixer: mambo", r":4: .*unknown kind 'mambo'; did you mean 'mamba'"),
        ("kind: cross-attention, ", "", r":14: blocks\[7\].mixer: needs a kind"),
        ("mixer: mamba", "mixer: 3", r":4: blocks\[0\].mixer: "),
        ("mixer: {kind: cross-attention, kv: kv}\n    ffn: mlp", "{}", r":14: .*needs a mixer, an"),
        ("width: 64", "widht: 64", r":2: widht: unknown key 'widht'; did you mean 'width'"),
        ("width: 64", "width: -1", r":2: width: input should be greater than 0"),
        ("width: 64", "width: 64\nwidth: 32", r":3: .*'width' is given twice"),
        ("name: sambay", "version: 2", r":1: version: 2 is newer"),
        ("[scan, local]", "[scan, locl]", r":6: define.samba\[1\]: unknown block 'locl'"),
        ("[scan, local]", "[scan, samba]", r":6: .*'samba' is defined in terms of itself"),
        ("[scan, local]", "[]", r":6: .*at least one block"),
        ("repeat: 2", "repeat: 0", r":8: blocks\[0\].repeat: must be a whole number"),
        ("repeat: 2", "repeats: 2", r":8: .*did you mean 'repeat'"),
        ("repeat: 2", "repeat: 999999999999", r":7: blocks: there are more than 4096"),
        ("memory: memory}\n", "memory: memory}\n    repeat: 2\n", r":\d+: .*exported twice"),
        ("  samba:", "\tsamba:", r":6: not valid YAML"),
        ("name: sambay", "name: !!python/name:os.getcwd", r":1: not valid YAML"),
        (SAMBAY, "", " must hold a mapping"),
        (SAMBAY, "blocks: &a [*a]", ":1: not valid YAML"),
    ],
)
def test_a_fault_is_refused_with_its_place(read, old, new, message):
    assert old in SAMBAY
    with pytest.raises(LongreachError, match=r"mine\.yaml" + message):
        read(SAMBAY.replace(old, new))


def test_settings_that_contradict_the_file_are_refused(read, tmp_path):
    with pytest.raises(LongreachError, match="fixed width, so it cannot take a size"):
        read(SAMBAY, "small")
    with pytest.raises(LongreachError, match="depth cannot be set"):
        read(SAMBAY, depth=8)
    with pytest.raises(LongreachError, match=r"cannot read .*absent\.yml"):
        architecture(tmp_path / "absent.yml")
