"""Every kernel reaches elements past 2³¹, where a 32-bit offset would wrap.

An operation runs on many independent parts, such as sequences, and must give for the last what it
gives for that part alone. The large inputs share one storage, so no test takes over 24 GB.
"""

import math

import pytest
import torch
from filelock import FileLock

from longreach import ops
from longreach.layers import Context
from longreach.ops import attention, gated_attention
from longreach.ops.conv import causal_conv
from longreach.ops.expert_gather import mix_experts
from longreach.ops.gate import silu_gate
from longreach.ops.grouped import grouped_linear
from longreach.ops.linear import linear
from longreach.ops.norm import add_norm, normed_difference, rms_norm
from longreach.ops.product_keys import retrieve
from longreach.ops.recurrence import carry
from longreach.ops.rope import Rotary
from longreach.ops.sampling import sample
from longreach.spec import ModelSpec, Rope
from longreach.state import Cache, Sequences, Step
from longreach.testing import assert_close, random_model
from tests.ops.scan_cases import SCANS, results

pytestmark = pytest.mark.gpu
LENGTH = 1024


@pytest.fixture(autouse=True)
def _one_at_a_time_on_the_gpu(tmp_path_factory):
    """Parallel workers share the lock, since their folders share a parent."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large.lock"), torch.device("cuda"):
        yield
        torch.cuda.empty_cache()


def check_last_part(function, shapes, elements=2**31, gradients=True, dtype=torch.bfloat16):
    """`shapes` are one part's. Parts follow each other along the first axis of every tensor, and
    the last part of the first input begins at `elements`."""
    parts = elements // math.prod(shapes[0]) + 1
    storage = torch.randn(parts * max(map(math.prod, shapes)), dtype=dtype)
    inputs = [storage[: parts * math.prod(shape)].view(-1, *shape[1:]) for shape in shapes]

    def last_results(inputs, parts):
        leaves = [tensor.detach().requires_grad_(gradients) for tensor in inputs]
        with torch.set_grad_enabled(gradients):
            outputs = function(*leaves)
        found = outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if gradients:  # Any direction will do, and these take no memory.
            noise = [storage[-t.numel() :].view(t.shape).to(t.dtype) for t in outputs]
            found += torch.autograd.grad(outputs, leaves, noise)
        return [tensor[-(len(tensor) // parts) :].detach().clone() for tensor in found]

    expected = last_results([t[-(len(t) // parts) :].clone() for t in inputs], 1)
    for number, pair in enumerate(zip(last_results(inputs, parts), expected, strict=True)):
        assert_close(*pair, f"result {number}", 1e-2)


def sequences_of(x):
    return Sequences.equal(len(x) // LENGTH, LENGTH, x.device)


def step_of(x):
    return Step.whole(sequences_of(x), len(x))


def test_norms():
    gain, rows = torch.rand(4096, dtype=torch.bfloat16), [(4, 4096)] * 2
    check_last_part(lambda x, update: add_norm(x, update, 0.5, gain, gain, 1e-5), rows)
    check_last_part(lambda x, gate: rms_norm(x, gain, 1e-5, gate, groups=2), rows)


def test_the_gate():
    check_last_part(silu_gate, [(4, 4096)] * 2)


def test_rotation():
    check_last_part(lambda x: Rotary(Rope(), 128)(x, step_of(x)), [(LENGTH, 32, 128)])


def test_the_convolution():
    taps = torch.randn(4096, 4)
    shapes = [(LENGTH, 4096), (1, 3, 4096)]
    check_last_part(lambda x, tail: causal_conv(x, taps, None, tail, sequences_of(x)), shapes)


def test_ssd_and_the_states_that_it_records():
    A, D = -torch.rand(64), torch.randn(64)
    shapes = [(1, LENGTH, 64, 64), (1, LENGTH, 64), (1, LENGTH, 1, 64), (1, LENGTH, 1, 64)]
    check_last_part(lambda x, dt, B, C: ops.ssd(x, dt, A, B, C, D, dt_softplus=True)[0], shapes)


@pytest.mark.parametrize(("elements", "gradients"), [(2**31, False), (2**29, True)])
def test_the_delta_rule(elements, gradients):
    """The backward pass records four cells of states for each value, and those are past 2³¹."""

    def scan(v, q, k, g, beta):
        return ops.gated_delta_rule(q, k / 16, v, -g.abs() / 16, beta.sigmoid())[0]

    keys, gates = [(1, LENGTH, 1, 256)] * 2, [(1, LENGTH, 16)] * 2
    check_last_part(scan, [(1, LENGTH, 16, 256), *keys, *gates], elements, gradients)


@pytest.mark.parametrize(("elements", "gradients"), [(2**31, False), (2**29, True)])
def test_the_selective_scan(elements, gradients):
    """The backward pass records four cells for each input, and those are past 2³¹."""
    A, D = -torch.rand(4096, 16), torch.randn(4096)
    check_last_part(
        lambda u, dt, B, C: ops.selective_scan(u, dt, A, B, C, D, dt_softplus=True)[0],
        [(1, LENGTH, 4096)] * 2 + [(1, LENGTH, 16)] * 2,
        elements,
        gradients,
    )


@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_reads_a_view_with_a_wide_stride(scan):
    (scan, make), tokens, stride = SCANS[scan], 2100, 2**20
    inputs = make([tokens])
    name, compact = next(iter(inputs.items()))
    compact = compact.bfloat16()
    room = torch.empty(tokens, stride, dtype=torch.bfloat16)
    view = room[:, : compact[0, 0].numel()].view(compact.shape).copy_(compact)
    expected = results(scan, inputs | {name: compact}, dt_softplus=True)
    for key, tensor in results(scan, inputs | {name: view}, dt_softplus=True).items():
        assert_close(tensor, expected[key], key, 1e-6)


def test_the_carry():
    def run(added, decay):
        return carry(added, decay, None, Sequences.equal(len(added) // 8, 8, added.device))

    check_last_part(run, [(8, 64, 8192), (8, 64)], gradients=False, dtype=torch.float32)


def test_attention_in_a_window():
    def run(q, k, v):
        return attention.attend(q, attention.KeyValues(k, v, 100), step_of(q), None, 0.1)

    check_last_part(run, [(LENGTH, 32, 128)] * 3)


def test_gated_attention():
    def run(q, k, v, gates):
        masking = gated_attention.Masking("additive", keep_window=300)
        gates = gates.float().exp()
        return gated_attention.attend(q, k, v, gates, masking, {}, step_of(q), None, 0.1)

    check_last_part(run, [(LENGTH, 32, 128)] * 3 + [(LENGTH, 32)])


def test_the_difference_of_maps():
    (q, k), gain = 0.1 * torch.randn(2, 2, 64), torch.randn(128)
    shapes = [(4, 8, 2, 2, 128)]
    check_last_part(
        lambda maps: normed_difference(maps, q, k, 0.4, gain, 1e-5), shapes, 2**32, False
    )


def test_grouped_products():
    def run(x, weights):
        return grouped_linear(x, weights, 256 * torch.arange(len(weights) + 1))

    check_last_part(run, [(256, 256), (1, 256, 256)])


def test_retrieval():
    check_last_part(lambda scores: retrieve(scores, 4)[0].bfloat16(), [(4, 4, 2, 512)])


def test_the_gather():
    def run(x, down, up, weights):
        picks = torch.arange(len(x))[:, None] ^ 1
        return mix_experts(x, down, up, picks, weights, "silu")

    check_last_part(run, [(4, 1024)] * 3 + [(4, 1)])


@pytest.mark.parametrize("rows", [1, 8])
def test_the_product_with_a_few_rows(rows):
    x = torch.randn(rows, 4096, dtype=torch.bfloat16)
    check_last_part(lambda weight: linear(x, weight).T, [(4, 4096)], gradients=False)


def test_the_cross_entropy():
    from longreach.ops.cross_entropy.kernel import triton_losses

    def run(logits):
        logits, ones = logits.clone(), torch.ones(len(logits))
        return triton_losses(logits, 2**17, True, ones.long(), ones, None, None), logits

    check_last_part(run, [(1, 2**17)], gradients=False)


def test_sampling():
    def run(logits):
        ones = torch.ones(len(logits))
        return sample(logits, ones.long(), ones, 5 * ones.int(), ones, 0 * ones)

    check_last_part(run, [(1, 2**17)], gradients=False)


HEADS = {"heads": 8, "kv_heads": 8, "head_dim": 128}
CACHING_MIXERS = {
    "pages": {"kind": "attention", **HEADS},
    "ring": {"kind": "attention", "window": 128, **HEADS},
    "keep-window": {"kind": "dynamic-mask", "gate": "additive", "keep_window": 32, **HEADS},
    "queue": {
        "kind": "dynamic-mask",
        "gate": "additive",
        "keep_window": 40,
        "keep_recent": 32,
        **HEADS,
    },
    "mamba": {"kind": "mamba", "inner": 4096, "rank": 16},
    "mamba2": {"kind": "mamba2", "heads": 32},
}


@pytest.mark.parametrize("name", CACHING_MIXERS)
@torch.no_grad()
def test_the_far_end_of_a_cache(name):
    blocks = [{"mixer": CACHING_MIXERS[name]}]
    spec = ModelSpec.parse({"width": 64, "vocab_size": 4, "blocks": blocks})
    mixer = random_model(spec).network.blocks[0].mixer.bfloat16()
    chunks = torch.randn(62, 64, dtype=torch.bfloat16).split([60, 1, 1])

    def outputs(cache):
        cache.free_slots.sort()  # The last slot and page are then taken first.
        cache.free_pages.sort()
        sequence = cache.open()
        for x in chunks:
            yield mixer(x, Context(cache.step([sequence], [len(x)], [len(x)]), cache.storage[0]))
            sequence.length += len(x)

    small = Cache(spec, 1, 1, torch.bfloat16, torch.device("cuda"))
    entries = 2**31 // max(held.numel() for held in small.storage[0].values()) + 1
    large = Cache(spec, entries, entries, torch.bfloat16, torch.device("cuda"))
    assert all(map(torch.equal, outputs(large), outputs(small)))
