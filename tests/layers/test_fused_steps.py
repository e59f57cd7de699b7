"""A mixer's cached step in place equals its general path on the float64 references."""

from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch

from longreach.layers import Context
from longreach.ops.backend import forced
from longreach.ops.recurrence import fits_in_place
from longreach.spec import BlockSpec, GatedDeltaNet, GatedMemory, ModelSpec
from longreach.spec.mamba import Mamba, Mamba2, RotarySSD
from longreach.state import Cache, History, Sequences, Step
from longreach.testing import assert_close, random_model, wrapped_projections_act_on_every_path

SMALL2 = {"heads": 2, "head_dim": 6, "state": 5}
DELTA = GatedDeltaNet(heads=4, key_heads=2, key_dim=24, value_dim=20, beta_max=2)
WIDE_DELTA = GatedDeltaNet(heads=1, key_heads=1, key_dim=40, value_dim=136, conv=2)
# A mixer, its block size, and each sequence's tokens and keep.
CASES = {
    "mamba token": (Mamba(inner=40, rank=3, state=5), 1, (1, 0, 1), (1, 0, 0)),
    "mamba drafts": (
        Mamba(inner=12, rank=2, conv=3, conv_bias=False, inner_norms=True), 1, (5, 3), (1, 3),
    ),
    "mamba blocks": (Mamba(inner=12, rank=2, bidirectional=True), 4, (8, 3), (4, 0)),
    "mamba2 token": (Mamba2(heads=2, head_dim=20, state=5, groups=2), 1, (1, 0, 1), (1, 0, 0)),
    "mamba2 drafts": (
        Mamba2(**SMALL2 | {"state": 70}, conv=6, conv_bias=False, dt_min=0.02, dt_max=0.1),
        1, (19, 0, 4), (2, 0, 4),
    ),
    "mamba2 blocks": (
        Mamba2(**SMALL2, groups=2, norm_per_group=False, bidirectional=True), 8, (64, 11), (56, 0),
    ),
    "mamba2 block of one token": (Mamba2(**SMALL2, bidirectional=True), 4, (1,), (0,)),
    "ssd token": (RotarySSD(**SMALL2 | {"state": 4}, conv=3), 1, (1, 0, 1), (1, 0, 0)),
    "ssd drafts": (RotarySSD(**SMALL2, rope=None), 1, (5, 3), (1, 3)),
    "ssd blocks": (
        RotarySSD(**SMALL2, rope=None, conv=4, skip=True, bidirectional=True), 4, (8, 3), (4, 0),
    ),
    "delta token": (DELTA, 1, (1, 0, 1), (1, 0, 0)),
    "delta drafts": (WIDE_DELTA, 1, (5, 18), (5, 7)),
    "delta blocks": (DELTA.replace(heads=2, bidirectional=True), 4, (8, 0, 3), (4, 0, 0)),
    "delta block of one token": (
        WIDE_DELTA.replace(gate_first=True, bidirectional=True), 4, (1,), (0,),
    ),
}  # fmt: skip
LONG = {
    "delta prefill": (DELTA, 1, (70, 2), (69, 2)),
    "mamba prefill": (Mamba(inner=300, rank=4), 1, (70, 2), (69, 2)),
    "mamba2 prefill": (Mamba2(heads=20, head_dim=15, state=9, groups=4), 1, (70, 2), (69, 2)),
}
DIFFUSION = Mamba2(heads=80, head_dim=32, state=64, bidirectional=True)
QWEN = GatedDeltaNet(heads=32, key_heads=16)
GDNY = GatedDeltaNet(heads=6, key_heads=6, key_dim=256, value_dim=512, beta_max=2, gate_first=True)
LARGE = {
    "delta token": (QWEN, 1, (1,) * 8, (1, 1, 1, 0) * 2),
    "delta drafts": (QWEN, 1, (5, 16, 1), (2, 16, 1)),
    "delta denoise": (QWEN.replace(bidirectional=True), 32, (32, 32), (0, 32)),
    "delta commit": (QWEN.replace(bidirectional=True), 32, (64, 32, 0), (32, 0, 0)),
    "gdny token": (GDNY, 1, (1, 1), (1, 0)),
    "gdny commit": (GDNY.replace(bidirectional=True), 32, (64, 32), (32, 0)),
    "mamba token": (Mamba(inner=5120, rank=160), 1, (1,), (1,)),
    "mamba blocks": (Mamba(inner=1024, rank=32, bidirectional=True), 32, (64, 32), (32, 0)),
    "mamba2 token": (Mamba2(heads=80), 1, (1,) * 40, (1, 1, 1, 0) * 10),
    "mamba2 drafts": (Mamba2(heads=80, groups=8), 1, (5, 16, 1) * 4, (2, 16, 1) * 4),
    "mamba2 denoise": (DIFFUSION, 32, (32,) * 8, (0, 32) * 4),
    "mamba2 commit": (DIFFUSION, 32, (64, 32, 0), (32, 0, 0)),
    "ssd token": (RotarySSD(heads=8, head_dim=64, state=64, conv=4), 1, (1,) * 4, (1, 1, 1, 0)),
}
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def check(case, device, dtype=torch.float32, tolerance=1e-5):
    mixer, block, counts, keep = case
    spec = ModelSpec(
        vocab_size=4, width=16, blocks=[BlockSpec(mixer=mixer.replace(export_memory="memory"))],
        block_size=block, objective="diffusion" if block > 1 else "ar",
    )  # fmt: skip
    layer = random_model(spec).network.blocks[0].mixer.to(device, dtype)
    storage = Cache(spec, len(counts) + 1, 0, dtype, device).storage[0]
    before = {name: held.normal_().clone() for name, held in storage.items()}
    exact = {name: held.double() for name, held in before.items()}
    slots = torch.randperm(len(counts) + 1, device=device).int()[1:]
    lengths, kept = torch.zeros_like(slots), slots.new_tensor(keep)
    sequences = Sequences.of_lengths(counts, device)
    history = History([], slots, lengths[:, None], lengths, kept, "some", 0)
    step = Step(sequences, sequences.locate(sum(counts))[1], block, None, history)
    x = torch.randn(sum(counts), 16).to(device, dtype)
    actual, expected = Context(step, storage), Context(step, exact)
    with torch.no_grad():
        assert fits_in_place(step, x, *storage.values())
        y = layer(x, actual)
        with forced("reference"):
            assert_close(y, deepcopy(layer).double()(x.double(), expected), "outputs", tolerance)
    assert_close(actual.shared["memory"], expected.shared["memory"], "the memory", tolerance)
    idle = [s for s in range(len(counts) + 1) if s not in slots[kept > 0].tolist()]
    for name, held in storage.items():
        assert_close(held, exact[name], name, tolerance)
        assert torch.equal(held[idle], before[name][idle]), f"{name} changed where nothing was kept"


@pytest.mark.parametrize("name", CASES)
def test_kernels_equal_the_general_path(name, kernel_device):
    check(CASES[name], kernel_device)


@pytest.mark.parametrize("name", CASES | LONG)
def test_cpu_loops_equal_the_general_path(name):
    check((CASES | LONG)[name], torch.device("cpu"))


@pytest.mark.parametrize("name", ["mamba drafts", "mamba2 drafts", "ssd drafts"])
def test_a_partial_keep_walks_its_tokens_once(name, monkeypatch):
    from longreach.ops.scans import cpu

    monkeypatch.setattr(cpu, "advance", walks := Mock(wraps=cpu.advance))
    check(CASES[name], torch.device("cpu"))
    assert walks.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCE.items())
def test_every_tile_and_type_equals_the_general_path(name, dtype, tolerance):
    check(LARGE[name], torch.device("cuda"), dtype, tolerance)


@pytest.mark.parametrize("block", [1, 4])
def test_wrapped_projections_act_in_cached_steps(block):
    mixers = [CASES[name][0] for name in ("mamba drafts", "mamba2 token", "ssd token")]
    mixers = [m.replace(bidirectional=block > 1, export_memory=m.kind) for m in mixers]
    spec = ModelSpec(
        vocab_size=9, width=8, block_size=block, objective="diffusion" if block > 1 else "ar",
        blocks=[BlockSpec(mixer=mixer) for mixer in (*mixers, GatedMemory(memory="mamba"))],
    )  # fmt: skip
    wrapped_projections_act_on_every_path(random_model(spec))
