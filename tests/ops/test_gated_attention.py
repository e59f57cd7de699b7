"""Every path of the additive gate against the whole score matrix in float64."""

import pytest
import torch

from longreach import Model
from longreach.ops import gated_attention
from longreach.ops.backend import forced
from longreach.ops.gated_attention import Masking
from longreach.spec import BlockSpec, DynamicMaskAttention, ModelSpec
from longreach.state import Rows, Sequences, Step
from longreach.testing import assert_close, committed
from tests.ops.cards import on_every_card

SCALE = 0.3


@pytest.fixture(params=["portable", "triton"])
def device(request):
    return request.getfixturevalue("kernel_device") if request.param == "triton" else "cpu"


def inputs(tokens, heads=2, gate_heads=1, head_dim=16, levels=40):
    """Gates take few values, so many tie."""
    q, k, v = (torch.randn(tokens, count, head_dim) for count in (heads, gate_heads, gate_heads))
    return [q, k, v, torch.randint(levels, (tokens, gate_heads)) / 16]


def with_gradients(tensors, masking, make_step, device, dtype):
    step = make_step(device)
    leaves = [t.to(device, dtype) for t in tensors[:3]]
    leaves.append(tensors[3].to(device, torch.promote_types(dtype, torch.float32)))
    q, *rest = leaves = [t.clone().requires_grad_() for t in leaves]
    q = q if step.wanted is None else q[step.wanted.index]
    out = gated_attention.attend(q, *rest, masking, {}, step, step.wanted, SCALE)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, leaves, direction.to(out))


def check(tensors, masking, make_step, device, dtype=torch.float32, tolerance=1e-4):
    actual = with_gradients(tensors, masking, make_step, device, dtype)
    with forced("reference"):
        expected = with_gradients(tensors, masking, make_step, device, torch.float64)
    for name, *pair in zip(["out", "dq", "dk", "dv", "dgates"], actual, expected, strict=True):
        assert_close(*pair, name, tolerance)


def documents(lengths, block_size=1, last=None):
    def make(device):
        rows = last and Rows.last([min(last, n) for n in lengths], lengths, device)
        return Step.whole(Sequences.of_lengths(lengths, device), sum(lengths), block_size, rows)

    return make


def two_streams(lengths, wanted):
    def make(device):
        step = Step.clean_and_noised(Sequences.of_lengths(lengths, device), sum(lengths), 4)
        return step if wanted else Step(step.sequences, step.positions, 4, two_streams=True)

    return make


CASES = {
    "no limit": (Masking("additive"), documents([140]), 140),
    "keep-window": (Masking("additive", keep_window=70), documents([135, 0, 1, 4]), 140),
    "sliding": (Masking("additive", window=5), documents([3, 37]), 40),
    "last rows": (Masking("additive", keep_window=2), documents([2, 38], last=3), 40),
    "blocks": (Masking("additive", None, 5, True), documents([7, 33], 4), 40),
    "two streams": (Masking("additive", None, 5, True), two_streams([8, 28], False), 72),
    "noised rows": (Masking("additive", None, 5, True), two_streams([8, 28], True), 72),
    "sliding, sinks": (Masking("additive", window=5, sinks=2), documents([3, 37]), 40),
    "kept, sinks": (Masking("additive", keep_window=3, sinks=2), documents([9, 31]), 40),
    "two streams, sinks": (Masking("additive", None, 5, True, 2), two_streams([8, 28], False), 72),
    "recent": (Masking("additive", None, 7, False, 1, 3), documents([6, 34]), 40),
    "two streams, recent": (Masking("additive", None, 7, True, 0, 4), two_streams([36], True), 72),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_float64(case, device):
    masking, make_step, tokens = CASES[case]
    heads = 1 if tokens > 100 else 4
    tensors = inputs(tokens, heads, gate_heads=min(heads, 2), head_dim=16 if heads == 1 else 12)
    check(tensors, masking, make_step, device)


@pytest.mark.gpu
@on_every_card
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "sinks"),
    [
        (torch.bfloat16, 128, None, 0),
        (torch.bfloat16, 128, 300, 0),
        (torch.float16, 64, 300, 4),
        (torch.bfloat16, 256, 300, 0),
        (torch.float32, 32, 300, 4),
    ],
)
def test_every_tile_size_is_right_on_the_gpu(dtype, head_dim, window, sinks):
    q, k, v, gates = inputs(2200, 4, 2, head_dim)
    tensors = [*(t.bfloat16() for t in (q, k, v)), gates]
    masking = Masking("additive", None, window, True, sinks)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    for make_step in (documents([1, 1300, 899]), two_streams([60, 1040], False)):
        check(tensors, masking, make_step, "cuda", dtype, tolerance)


def test_portable_tiles_are_recomputed_in_a_long_sequence():
    check(inputs(700), Masking("additive", keep_window=100), documents([700]), "cpu")


@pytest.mark.parametrize("sinks", [0, 2])
def test_equal_gates_make_a_sliding_window(sinks, device):
    q, k, v, _ = (t.to(device) for t in inputs(40))
    step, gates = documents([40])(device), torch.ones(40, 1, device=device)
    masking = Masking("additive", None, 4, sinks=sinks)
    kept = gated_attention.attend(q, k, v, gates, masking, {}, step, None, 1.0)
    distance = torch.arange(40)[:, None] - torch.arange(40)
    scores = torch.einsum("ihd,jd->hij", q, k[:, 0]).cpu()
    hidden = (distance < 0) | (distance >= 4) & (torch.arange(40) >= sinks)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    assert_close(kept, torch.einsum("hij,jd->ihd", weights, v[:, 0].cpu()), "the last four keys")


def test_recent_keys_stay_in_sight_whatever_their_gates():
    zeros, marks = torch.zeros(12, 1, 12), torch.eye(12)[:, None]
    gates = torch.tensor([1.0, 5, 1, 4, 3, 1, 1, 1, 1, 0.5, 0.5, 0.5])[:, None]
    masking, step = Masking("additive", keep_window=5, keep_recent=3), documents([12])("cpu")
    seen = gated_attention.attend(zeros, zeros, marks, gates, masking, {}, step, None, 1.0)
    assert seen[11, 0].nonzero()[:, 0].tolist() == [1, 3, 9, 10, 11]


def new_state(masking, block_size, batch, device, head_dim=16, dtype=torch.float32):
    mixer = DynamicMaskAttention(heads=4, kv_heads=2, head_dim=head_dim, **vars(masking))
    spec = ModelSpec(
        vocab_size=4,
        width=8,
        blocks=[BlockSpec(mixer=mixer)],
        objective="diffusion" if block_size > 1 else "ar",
        block_size=block_size,
    )
    return Model(spec).to(device, dtype).new_state(batch)


def feed(state, tensors, masking, counts, keep):
    """Feeds each sequence its next `counts` tokens, and returns them with the output."""
    total = len(tensors[0]) // state.batch_size
    spans = enumerate(zip(state.lengths, counts, strict=True))
    index = torch.cat([row * total + at + torch.arange(count) for row, (at, count) in spans])
    with state.advancing(counts, keep) as step:
        fed = (t[index].to(state.cache.device) for t in tensors)
        storage = state.cache.storage[0]
        return index, gated_attention.attend(*fed, masking, storage, step, None, SCALE)


def check_chunks(tensors, masking, block_size, chunks, device, tolerance=1e-4):
    total = len(tensors[0]) // 2
    chunked, whole = (
        new_state(masking, block_size, 2, device, tensors[0].shape[2], tensors[0].dtype)
        for _ in range(2)
    )
    with forced("reference"):
        step, exact = documents([total] * 2, block_size)(device), (t.double() for t in tensors)
        expected = gated_attention.attend(
            *(t.to(device) for t in exact), masking, {}, step, None, SCALE
        )
    for counts, keep in chunks:
        index, out = feed(chunked, tensors, masking, counts, keep)
        assert_close(out, expected[index], f"a step of {counts}", tolerance)
    with forced("portable"):
        feed(whole, tensors, masking, [total] * 2, chunked.lengths)
    for (name, actual), wanted in zip(committed(chunked).items(), committed(whole).values()):  # noqa: B905
        assert torch.equal(actual, wanted), name


@pytest.mark.parametrize(
    ("window", "block_size", "sinks", "recent"),
    [(1, 1, 0, 0), (5, 2, 0, 0), (70, 1, 0, 0), (3, 2, 3, 0), (41, 1, 1, 35), (7, 2, 0, 4)],
)
def test_the_cache_is_exact_and_the_same_however_it_was_filled(
    window, block_size, sinks, recent, device
):
    masking = Masking("additive", None, window, block_size > 1, sinks, recent)
    chunks = [([2, 0], [2, 0]), ([6, 4], [0, 2]), ([window + 21, 8], [window + 17, 8])]
    chunks.append(([2, 2], [2, 2]))
    check_chunks(inputs(200, 4, 2), masking, block_size, chunks, device)


def test_each_key_may_evict_the_one_before_it(device):
    """The longest chain of evictions: three strong keys, then weak ones that keep rising."""
    q, k, v, _ = inputs(80, 4, 2)
    gates = torch.cat([torch.full((3,), 2.0), torch.linspace(0.1, 1, 37)]).repeat(2)
    tensors = [q, k, v, gates[:, None].repeat(1, 2)]
    chunks = [([30, 1], [30, 1]), ([10, 5], [10, 5])]
    check_chunks(tensors, Masking("additive", None, 4), 1, chunks, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "sinks", "recent"), [(128, 0, 0), (256, 4, 0), (96, 4, 200)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-4)])
def test_the_cache_is_exact_on_the_gpu(dtype, tolerance, head_dim, sinks, recent):
    *rest, gates = inputs(2000, 4, 2, head_dim, levels=60)
    chunks = [([700, 100], [650, 100]), ([1, 1], [1, 1]), ([300, 899], [300, 899])]
    tensors = [*(t.to(dtype) for t in rest), gates]
    masking = Masking("additive", None, 256, sinks=sinks, keep_recent=recent)
    check_chunks(tensors, masking, 1, chunks, "cuda", tolerance)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_sequence_with_nan_gates_leaves_its_neighbour_alone(device):
    masking, tensors = Masking("additive", None, 4), inputs(40, 4, 2)
    outputs = []
    for poison in (1.0, torch.nan):
        tensors[3][2:20:3] = poison
        state = new_state(masking, 1, 2, device)
        feed(state, tensors, masking, [10, 10], [10, 10])
        outputs.append(feed(state, tensors, masking, [10, 10], [10, 10])[1][10:])
    assert torch.equal(*outputs)
