import pytest
import torch

from longreach import LongreachError, ops
from longreach.ops.backend import forced
from longreach.ops.scans.selective import SelectiveScan
from longreach.ops.scans.ssd import SSD
from longreach.state import Sequences
from longreach.testing import assert_close
from tests.ops.scan_cases import SCANS, check_scan, dtypes, results, selective_inputs, ssd_inputs

both_scans = pytest.mark.parametrize(("scan", "make"), SCANS.values(), ids=SCANS)


@both_scans
def test_packed_odd_lengths_match_float64(scan, make, backend_device):
    lengths = [1, 3, 0, 8, 63, 65]
    check_scan(scan, make(lengths), lengths, backend_device)


@both_scans
def test_optional_arguments_may_be_left_out(scan, make, backend_device):
    inputs = make([35])
    del inputs["D"], inputs["initial_state"]
    check_scan(scan, inputs | {"dt": inputs["dt"].exp()}, [35], backend_device, softplus=False)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (6, 5, 3, 7), (2, 72, 2, 24), (1, 8, 1, 150)], ids=str
)
def test_ssd_takes_any_width(shape, backend_device):
    check_scan(ops.ssd, ssd_inputs([2, 37], *shape), [2, 37], backend_device)


@pytest.mark.parametrize("shape", [(1, 1), (70, 5), (3, 20)], ids=str)
def test_selective_scan_takes_any_width(shape, backend_device):
    check_scan(ops.selective_scan, selective_inputs([2, 11], *shape), [2, 11], backend_device)


@pytest.mark.parametrize("segment", [512, 8])
@dtypes
def test_the_selective_scan_applies_a_gate(dtype, segment, kernel_device, monkeypatch):
    monkeypatch.setattr("longreach.ops.scans.kernel_segments.SHORTEST_SEGMENT", segment)
    lengths = [3, 0, 18]
    inputs = selective_inputs(lengths, 40, 20) | {"z": torch.randn(1, 21, 40)}
    inputs["z"][0, 5, :4] = torch.tensor([0, 1e-30, -200, 30])

    def gated(u, dt, B, C, z, A, D, initial_state, dt_softplus, cu_seqlens):
        sequences = Sequences.of_lengths(lengths, u.device)
        scan = SelectiveScan(A, D, dt_softplus, dt_bias=D / 2)
        return scan.scan([t[0] for t in (u, dt, B, C, z)], initial_state, sequences)

    check_scan(gated, inputs, lengths, kernel_device, dtype)


@pytest.mark.parametrize("softplus", [False, True])
def test_ssd_adds_a_bias_to_its_steps(softplus, backend_device):
    def biased(x, dt, B, C, A, D, initial_state, dt_softplus, cu_seqlens):
        scan, sequences = SSD(A, D, dt_softplus, -A), Sequences.of_lengths([5, 35], x.device)
        return scan.scan([x[0], dt[0].exp(), B[0], C[0]], initial_state, sequences)

    check_scan(biased, ssd_inputs([5, 35]), [5, 35], backend_device, softplus=softplus)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does this in bf16 alone")
def test_ssd_keeps_its_states_and_moves_tiles_by_descriptor(kernel_device, monkeypatch):
    for choice in ("_is_long", "_describes"):
        monkeypatch.setattr(f"longreach.ops.scans.ssd.kernel._Scan.{choice}", lambda *_: True)
    monkeypatch.setattr("longreach.ops.scans.ssd.kernel._WALKS", 1)
    check_scan(ops.ssd, ssd_inputs([37, 0, 3], 2, 64), [37, 0, 3], kernel_device)


@both_scans
def test_long_sequences_are_cut_into_segments(scan, make, kernel_device, monkeypatch):
    from longreach.ops.scans import kernel_segments

    monkeypatch.setattr(kernel_segments, "SHORTEST_SEGMENT", 16)
    lengths = [16, 0, 45, 3]
    assert kernel_segments.segment_length(sum(lengths), max(lengths), parallel=64) == 16
    check_scan(scan, make(lengths), lengths, kernel_device)


@both_scans
@pytest.mark.parametrize(
    ("rate", "steps"),
    [(1e4, [1.0]), (1e-7, [1.0]), (1.0, [1e-9]), (1.0, [1e4]), (1.0, [1e5, 1e-3, 1e-3, 30.0, 0.1])],
    ids=["fast decay", "slow decay", "tiny steps", "huge steps", "mixed steps"],
)
def test_extreme_decays_and_steps_stay_right(scan, make, rate, steps, backend_device):
    tokens = 40 if scan is ops.ssd else 15  # more than one chunk, or span
    inputs = make([tokens])
    steps = torch.tensor(steps, dtype=torch.float64).repeat(tokens // len(steps))[None, :, None]
    raw = steps + torch.log(-torch.expm1(-steps))  # the inverse of softplus
    inputs |= {"A": inputs["A"] * rate, "dt": raw.expand_as(inputs["dt"]).float()}
    actual = results(scan, {n: t.to(backend_device) for n, t in inputs.items()}, dt_softplus=True)
    with forced("reference"):
        expected = results(scan, {n: t.double() for n, t in inputs.items()}, dt_softplus=True)
    for name, tensor in expected.items():
        # Where everything decays at once, true gradients underflow fp32.
        error = (actual[name].cpu() - tensor).norm()
        assert error <= 1e-4 * tensor.norm() + 1e-14, name


@both_scans
def test_no_gradient_crosses_a_boundary(scan, make, backend_device):
    inputs = {name: t.to(backend_device).requires_grad_() for name, t in make([5, 9]).items()}
    y, _ = scan(**inputs, dt_softplus=True, cu_seqlens=torch.tensor([0, 5, 14]))
    y[:, 5:].sum().backward()
    for tensor in (next(iter(inputs.values())), inputs["dt"], inputs["B"], inputs["C"]):
        assert tensor.grad[:, :5].count_nonzero() == 0
        assert tensor.grad[:, 5:].count_nonzero() > 0


@both_scans
def test_a_batch_equals_its_rows_packed(scan, make, backend_device):
    packed = {name: t.to(backend_device) for name, t in make([7, 7]).items()}
    per_token = {n: t for n, t in packed.items() if n not in ("A", "D", "initial_state")}
    batch = packed | {n: t.reshape(2, 7, *t.shape[2:]) for n, t in per_token.items()}
    y, state = scan(**batch, dt_softplus=True)
    expected, expected_state = scan(**packed, dt_softplus=True, cu_seqlens=torch.tensor([0, 7, 14]))
    assert_close(y.reshape(expected.shape), expected, "y")
    assert_close(state, expected_state, "state")


@both_scans
def test_no_tokens_leave_the_state(scan, make):
    inputs = make([0])
    y, state = scan(**inputs)
    assert y.shape[1] == 0
    assert torch.equal(state, inputs["initial_state"])


@both_scans
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_keeps_an_fp32_state_over_slow_decay(scan, make, device):
    inputs = make([8192])
    inputs |= {"A": inputs["A"] * 1e-3}
    inputs = {name: tensor.bfloat16() for name, tensor in inputs.items()}
    y, state = scan(**{name: t.to(device) for name, t in inputs.items()}, dt_softplus=True)
    with forced("reference"):
        expected = scan(**{name: t.double() for name, t in inputs.items()}, dt_softplus=True)
    assert (y.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, expected[0], "y", 0.01)
    assert_close(state, expected[1], "state", 0.01)


def test_a_short_prompt_needs_little_scratch():
    inputs = ssd_inputs([10], heads=128, head_dim=64, state=128)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.ssd(**inputs, dt_softplus=True)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < 100 * 2**20


@both_scans
def test_compiles_into_one_graph(scan, make, kernel_device):
    inputs = {name: tensor.to(kernel_device) for name, tensor in make([9]).items()}
    expected = results(scan, inputs, dt_softplus=True)
    compiled = torch.compile(scan, backend="aot_eager", fullgraph=True)
    for name, tensor in results(compiled, inputs, dt_softplus=True).items():
        assert_close(tensor, expected[name], name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt": torch.zeros(1, 4, 3)}, r"dt must have shape \(1, 4, 2\)"),
        ({"A": torch.zeros(2, dtype=torch.int64)}, "A must hold floats"),
        ({"initial_state": torch.zeros(2, 2, 16, 16)}, r"initial_state must have shape \(1, 2"),
        ({"B": torch.zeros(1, 4, 3, 16), "C": torch.zeros(1, 4, 3, 16)}, "into 3 groups"),
        ({"cu_seqlens": torch.tensor([0, 3])}, "must rise from 0 to the length, 4"),
        ({"cu_seqlens": torch.tensor([0, 5, 4])}, "must rise"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(LongreachError, match=message):
        ops.ssd(**ssd_inputs([4]) | change)
