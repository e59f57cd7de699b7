"""The CPU's loops: their language, their threads, and the operations that no other file covers."""

import os
import platform
import resource
import subprocess
import sys
from copy import deepcopy

import numba.core.caching
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from longreach import ops
from longreach.ops.backend import forced
from longreach.ops.compiled import launching
from longreach.ops.compiled.arrays import Floats
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.maths import exp, sigmoid, softplus
from longreach.ops.compiled.memory import keep_freed_memory
from longreach.ops.compiled.vectors import LANES, vectors_in
from longreach.ops.conv import causal_conv
from longreach.ops.expert_gather import mix_experts
from longreach.ops.gate import silu_gate, swiglu
from longreach.ops.linear import linear
from longreach.ops.norm import add_norm, rms_norm
from longreach.ops.scans.reference import reference_ssd
from longreach.ops.scans.ssd import chunked_ssd
from longreach.state import Sequences
from longreach.testing import assert_close, pin_choices
from tests.models import micro_model
from tests.ops.scan_cases import (
    SCANS,
    assert_matches_float64,
    check_scan,
    results,
    selective_inputs,
    ssd_inputs,
)


def random(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@loop
def functions(part: int, _: int, x: Floats, y: Floats):
    c = part * LANES
    y[0, c:], y[1, c:], y[2, c:] = exp(x[c:]), sigmoid(x[c:]), softplus(x[c:])


def evaluate(x):
    y = torch.empty(3, len(x))
    functions((vectors_in(len(x)), 1), x, y)
    return y


@pytest.mark.parametrize(("limit", "tolerance"), [(2, 5e-7), (59, 5e-6)])
def test_exponentials_are_as_good_as_their_fp32_arguments(limit, tolerance):
    x = torch.linspace(-limit, limit, 10_001).double()
    expected = torch.stack([x.exp(), x.sigmoid(), x.exp().log1p()])
    torch.testing.assert_close(evaluate(x.float()).double(), expected, rtol=tolerance, atol=0)


def test_exponentials_at_the_extremes():
    powers, sigmoids, softened = evaluate(torch.tensor([0, -70, -torch.inf, 1e30, torch.nan]))
    assert powers[:3].tolist() == [1, 0, 0] and sigmoids[3] == 1 and softened[3] == 1e30
    assert powers[4].isnan() and sigmoids[4].isnan() and softened[4].isnan()


def test_any_strides_are_followed_and_nothing_is_written_past_the_end():
    x, room = torch.randn(21, 2)[:, 1], torch.full((32, 3), 7.0)
    functions((2, 1), x, room[:21].T)
    assert torch.equal(room[:21].T, evaluate(x.contiguous())) and (room[21:] == 7).all()


def test_a_tensor_of_another_type_is_refused():
    with pytest.raises(TypeError, match=r"expected torch\.float32 on the CPU, got torch\.float16"):
        evaluate(torch.zeros(4, dtype=torch.float16))


def test_tensors_without_memory_stay_out_of_the_loops():
    with FakeTensorMode():
        assert swiglu(torch.empty(3, 40)).shape == (3, 20)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_memory_is_reused_without_page_faults():
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(b"1") * 2**26
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    keep_freed_memory()
    assert min(faults() for _ in range(3)) < 16  # Of 16,384 pages, or 32 huge ones.


def test_loops_run_where_nothing_can_be_cached(monkeypatch, caplog):
    def double(row: int, _: int, x: Floats):
        x[row, 0:] *= 2

    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    monkeypatch.setattr(launching, "_can_cache", launching._can_cache.__wrapped__)
    x = torch.ones(2, 3)
    loop(double)((2, 1), x)
    assert (x == 2).all() and "set NUMBA_CACHE_DIR" in caplog.text


THREADS = """
import ctypes, sys
import torch
from longreach import ops
from longreach.ops.compiled.recording import Replayer
from longreach.ops.gate import swiglu
from tests.ops.scan_cases import results, ssd_inputs

inputs, found = ssd_inputs([20, 3, 40], heads=9), []
for threads in (2, 1):
    torch.set_num_threads(threads)
    bounds = torch.tensor([0, 20, 23, 63])
    found.append(results(ops.ssd, inputs, dt_softplus=True, cu_seqlens=bounds))
    assert torch.get_num_threads() == threads
assert all(torch.equal(found[0][name], found[1][name]) for name in found[0])

torch.set_num_threads(2)
replayer = Replayer()
for x in torch.randn(12, 5, 80):
    assert torch.equal(replayer(0, lambda x: swiglu(swiglu(x)), x), swiglu(swiglu(x)))
if sys.platform == "linux":  # Nested, each of torch's threads would start threads of its own.
    assert not ctypes.CDLL(None).omp_get_nested()
"""


def test_threads_change_no_bit_and_stay_as_many_as_were_asked_for(pytestconfig):
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
    command = [sys.executable, "-c", THREADS]
    subprocess.run(command, check=True, env=environment, cwd=pytestconfig.rootpath)


@pytest.mark.parametrize(
    ("scan", "inputs"),
    [
        (ops.ssd, lambda lengths: ssd_inputs(lengths, heads=6, head_dim=40, groups=2, state=20)),
        (ops.selective_scan, lambda lengths: selective_inputs(lengths, width=150, state=20)),
    ],
    ids=SCANS,
)
def test_a_scan_sums_its_gradients_over_several_tasks(scan, inputs):
    check_scan(scan, inputs([33, 16]), [33, 16], "cpu")


@pytest.mark.parametrize(("scan", "make"), SCANS.values(), ids=SCANS)
def test_a_scan_compiles_into_one_graph(scan, make):
    inputs = make([9])
    compiled = torch.compile(scan, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        results(compiled, inputs, dt_softplus=True), results(scan, inputs, dt_softplus=True)
    )


@pytest.mark.parametrize("lengths", [[1, 3, 0, 65], [40, 40]], ids=str)
def test_plain_torch_convolves_where_the_loops_cannot(lengths):
    def convolve(**inputs):
        return causal_conv(**inputs, sequences=Sequences.of_lengths(lengths, "cpu"))

    inputs = random(x=(sum(lengths), 5), weight=(5, 4), bias=5, tail=(len(lengths), 3, 5))
    assert_matches_float64(convolve, {n: t.double() for n, t in inputs.items()}, "cpu", 1e-10)


def test_plain_torch_mixes_experts_where_the_loops_cannot():
    inputs = random(x=(3, 8), down=(9, 8), up=(9, 8), weights=(3, 5))
    options = {"picks": torch.randint(8, (3, 5)), "activation": "silu"}
    exact = {name: tensor.double() for name, tensor in inputs.items()}
    assert_matches_float64(mix_experts, exact, "cpu", 1e-10, **options)


@pytest.mark.parametrize("lengths", [[1, 3, 0, 66], [40, 40]], ids=str)
@pytest.mark.parametrize("steps", [[0.05], [1e-9], [1e5, 1e-3, 1e-3, 30.0, 0.1]], ids=str)
def test_chunked_products_scan_in_fp32_as_on_a_gpu_without_triton(lengths, steps):
    def scan(x, dt, A, B, C, initial_state):
        function = reference_ssd if x.dtype == torch.float64 else chunked_ssd
        sequences = Sequences.of_lengths(lengths, "cpu")
        return function(x[0], dt[0], A, B[0], C[0], initial_state, sequences)

    inputs = ssd_inputs(lengths, heads=4, groups=2)
    del inputs["D"]
    inputs["dt"] = (
        torch.tensor(steps).repeat(sum(lengths) // len(steps))[None, :, None].repeat(1, 1, 4)
    )
    assert_matches_float64(scan, inputs, "cpu", 1e-4)


@pytest.mark.parametrize("absent", [(), ("bias",), ("update",), ("bias", "update")], ids=str)
def test_residual_sum_and_norm(absent):
    inputs = random(weight=20, bias=20, update=(37, 20)) | {"residual": torch.randn(37, 20) + 3}
    inputs = {name: tensor for name, tensor in inputs.items() if name not in absent}
    options = dict.fromkeys(absent) | {"multiplier": 0.3, "eps": 1e-5}
    assert_matches_float64(add_norm, inputs, "cpu", 1e-5, **options)


@pytest.mark.parametrize(("gated", "groups"), [(True, 3), (False, 1)])
def test_gated_norm_by_groups(gated, groups):
    inputs = random(x=(20, 2, 57), weight=57, **{"gate": (20, 2, 57)} if gated else {})
    assert_matches_float64(rms_norm, inputs, "cpu", 1e-5, eps=1e-5, groups=groups)


def test_gates():
    assert_matches_float64(silu_gate, random(x=(9, 37), gate=(9, 37)), "cpu", 1e-5)
    assert_matches_float64(swiglu, random(gate_and_x=(9, 74)), "cpu", 1e-5)


@pytest.mark.parametrize(("rows", "columns", "biased"), [(1, 1, False), (37, 50, True)])
@torch.no_grad()
def test_one_row_times_a_matrix(rows, columns, biased):
    inputs = [torch.randn(1, columns), torch.randn(rows, columns), torch.randn(rows)][: 2 + biased]
    assert_close(linear(*inputs), F.linear(*(t.double() for t in inputs)), "y", 1e-6)


@torch.no_grad()
def test_a_row_gets_the_same_bits_alone_and_among_a_few():
    x, weight, bias = torch.randn(7, 50), torch.randn(37, 50), torch.randn(37)
    alone = torch.cat([linear(row[None], weight, bias) for row in x])
    assert torch.equal(linear(x, weight, bias), alone)


@loop
def copy(part: int, _: int, x: Floats, y: Floats):
    y[0, part * LANES :], y[1, part] = x[part * LANES :], x[part]


def test_bfloat16_is_rounded_as_in_torch():
    ties = 1 + torch.arange(8) * 2.0**-8
    payload = torch.tensor([-1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    x = torch.cat([ties, payload, torch.tensor([-0.0, torch.inf, 3.4e38, 1e-40]), torch.randn(999)])
    y, parts = torch.empty(2, len(x), dtype=torch.bfloat16), vectors_in(len(x))
    copy((parts, 1), x, y)
    for found in y[0], y[1, :parts]:
        expected = x[: len(found)].bfloat16()
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    [
        "transformer",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("sambay", "mamba2", "gated-deltanet", "jamba", "cheems", "diffusion-mamba")
        ),
    ],
)
@torch.no_grad()
def test_cached_steps_in_bfloat16_are_as_close_as_plain_torch(name):
    model, ids = micro_model(name).bfloat16(), torch.arange(48).view(2, 24)
    pin_choices(model, 0.1)
    exact, state = deepcopy(model).double()(ids), model.new_state(2)
    pieces = ids.split([16, *[model.spec.block_size] * (8 // model.spec.block_size)], dim=1)
    logits = torch.cat([model(piece, state) for piece in pieces], dim=1)
    with forced("reference"):
        plain = model(ids)
    assert logits.dtype == torch.bfloat16
    assert (logits - exact).norm() < 1.5 * (plain - exact).norm()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="one of its CPUs is an x86")
def test_every_loop_runs_with_avx2_and_compiles_for_arm(pytestconfig, tmp_path):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    environment = os.environ | haswell | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.ops.other_cpus"]
    subprocess.run(command, check=True, env=environment, cwd=pytestconfig.rootpath)
