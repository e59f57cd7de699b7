import pytest
import torch

from longreach import ops
from tests.ops.cards import on_every_card
from tests.ops.scan_cases import SCANS, TOLERANCE, check_scan, results, selective_inputs, ssd_inputs

pytestmark = pytest.mark.gpu
both_scans = pytest.mark.parametrize(("scan", "make"), SCANS.values(), ids=SCANS)
LENGTHS = [1, 63, 0, 130]


# Every tile that a launch can pick, since a miscompiled one gives wrong gradients and no error.
@on_every_card
@pytest.mark.parametrize("state", [16, 32, 64, 128])
@pytest.mark.parametrize("head_dim", [16, 32, 64])
def test_every_ssd_tile_in_bf16(head_dim, state):
    inputs = ssd_inputs(LENGTHS, 4, head_dim, 2, state)
    check_scan(ops.ssd, inputs, LENGTHS, "cuda", torch.bfloat16)


@pytest.mark.parametrize(
    "shape", [(4, 64, 1, 128), (4, 128, 2, 64), (2, 256, 1, 32), (2, 64, 2, 16)], ids=str
)
def test_long_sequences_keep_their_states_and_use_descriptors(shape, monkeypatch):
    monkeypatch.setattr("longreach.ops.scans.ssd.kernel._WALKS", 1)  # Programs take many heads.
    lengths = [700, 0, 1, 390]
    check_scan(ops.ssd, ssd_inputs(lengths, *shape), lengths, "cuda", torch.bfloat16)


# These types have the same tiles on every card.
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("state", [16, 32, 64, 128])
@pytest.mark.parametrize("head_dim", [16, 32])
def test_every_ssd_tile_in_the_other_types(head_dim, state, dtype):
    check_scan(ops.ssd, ssd_inputs(LENGTHS, 4, head_dim, 2, state), LENGTHS, "cuda", dtype)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", [(2, 128, 2, 128), (6, 20, 3, 40)], ids=str)
def test_ssd_in_every_type(shape, dtype):
    check_scan(ops.ssd, ssd_inputs(LENGTHS, *shape), LENGTHS, "cuda", dtype)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", [(64, 16), (40, 7)], ids=str)
def test_selective_scan_in_every_type(shape, dtype):
    check_scan(ops.selective_scan, selective_inputs(LENGTHS, *shape), LENGTHS, "cuda", dtype)


@on_every_card
@pytest.mark.parametrize(
    ("scan", "make"),
    [
        (ops.ssd, lambda lengths: ssd_inputs(lengths, 4, 64, 2, 128)),
        (ops.selective_scan, lambda lengths: selective_inputs(lengths, 64)),
    ],
    ids=SCANS,
)
def test_segments_in_bf16(scan, make):
    check_scan(scan, make([1100, 70]), [1100, 70], "cuda", torch.bfloat16)


@both_scans
def test_runs_repeat_bit_for_bit(scan, make):
    inputs = {name: tensor.cuda() for name, tensor in make([700]).items()}
    first, second = (results(scan, inputs, dt_softplus=True) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@both_scans
def test_new_lengths_compile_nothing(scan, make, monkeypatch):
    import triton

    def run(lengths):
        inputs = {name: tensor.cuda() for name, tensor in make(lengths).items()}
        cu_seqlens = torch.tensor([0, *lengths]).cumsum(0)
        results(scan, inputs, dt_softplus=True, cu_seqlens=cu_seqlens)

    run([100])
    run([2000])
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for length in range(1, 1400, 7):
        run([length, *[3] * (length % 17)])
    assert compiled == []
