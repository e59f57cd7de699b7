"""Rotary SSD and dynamic mask attention against their equations, and their settings."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longreach import Model
from longreach.errors import LongreachError
from longreach.layers import Context
from longreach.spec import BlockSpec, DynamicMaskAttention, ModelSpec, RotarySSD
from longreach.state import Sequences, Step
from longreach.testing import assert_close, check_contract, random_model
from tests.models import micro_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def stack(mixer, depth=1, **fields):
    return ModelSpec(vocab_size=50, width=16, blocks=[BlockSpec(mixer=mixer)] * depth, **fields)


def ssd(**fields):
    return RotarySSD(heads=2, head_dim=4, state=8, **fields)


def dynamic(**fields):
    return DynamicMaskAttention(**{"heads": 4, "kv_heads": 2, "head_dim": 8} | fields)


def layer_of(mixer):
    return random_model(stack(mixer)).network.blocks[0].mixer


def run(layer, x, first_position=0):
    step = Step(Sequences.equal(1, len(x), x.device), first_position + torch.arange(len(x)))
    return layer(x, Context(step))


def rotated(x):
    """RoPE on (T, heads, 8), as a product of complex numbers."""
    angles = torch.arange(len(x))[:, None, None] * 1e4 ** -(torch.arange(4).double() / 4)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def test_rotary_ssd_is_its_recurrence():
    layer, u = layer_of(ssd()).double(), torch.randn(70, 16).double()
    scan = layer.scans[0]
    x, B, C, delta = layer.in_proj(u).split([8, 16, 16, 2], -1)
    x, B, C = x.view(-1, 2, 4), rotated(B.view(-1, 2, 8)), rotated(C.view(-1, 2, 8))
    state, ys = torch.zeros(2, 4, 8), []
    for t, dt in enumerate(F.softplus(delta + scan.dt_bias)[..., None, None]):
        decay = torch.exp(-scan.A_log.exp()[:, None, None] * dt)
        state = decay * state + dt * x[t, :, :, None] * B[t, :, None]
        ys.append((state @ C[t, :, :, None]).flatten())
    assert_close(run(layer, u), layer.out_proj(torch.stack(ys)), "the recurrence", 1e-10)


@pytest.mark.parametrize("shift", [1, 1000, 2**18])
@pytest.mark.parametrize("mixer", [ssd(), dynamic()], ids=["ssd", "attention"])
def test_shifting_all_positions_changes_nothing(mixer, shift):
    layer, x = layer_of(mixer), torch.randn(70, 16)
    assert_close(run(layer, x, shift), run(layer, x), "shifted positions", 1e-5)


def test_a_fresh_state_does_not_grow_with_length():
    layer = Model(stack(ssd())).network.blocks[0].mixer
    early, *_, late = run(layer, torch.randn(4096, 16)).chunk(4)
    assert late.norm() < 2 * early.norm()


@pytest.mark.parametrize("gate_per", ["kv", "query"])
@pytest.mark.parametrize(
    "fields", [{}, {"gate": "additive"}, {"gate": "additive", "keep_window": 5}], ids=str
)
def test_dynamic_mask_attention_is_its_equation(fields, gate_per):
    layer = layer_of(dynamic(gate_per=gate_per, bias=True, **fields)).double()
    x = torch.randn(20, 16).double()
    q, k, v = layer.in_proj(x).view(20, 8, 8).split([4, 2, 2], 1)
    gates = torch.exp(layer.A * F.softplus(layer.dt_proj(v.flatten(1))))
    q, k, out = rotated(q), rotated(k), torch.empty_like(q)
    for i in range(20):
        for head in range(4):
            g = gates[: i + 1, head if gate_per == "query" else head // 2]
            scores = k[: i + 1, head // 2] @ q[i, head] / 8**0.5
            dropped = g.argsort(descending=True)[fields.get("keep_window", 20) :]
            if fields:
                weights = (scores + g).index_fill(0, dropped, -torch.inf).softmax(0)
            else:
                weights = scores.softmax(0) * g
            out[i, head] = weights @ v[: i + 1, head // 2]
    assert_close(run(layer, x), layer.out_proj(out.flatten(1)), "the equation", 1e-10)


DIFFUSION = {"objective": "diffusion", "block_size": 4}
VARIANTS = {
    "like attention": stack(ssd(conv=4, conv_activation=None, qk_norm=True, output_gate=True), 2),
    "convolution": stack(ssd(rope=None, conv=4, skip=True, bidirectional=True), **DIFFUSION),
    "no positions": stack(ssd(rope=None)),
    "gate per query": stack(dynamic(gate_per="query", window=5)),
    "additive": stack(dynamic(gate="additive", bias=True)),
    "additive, sliding": stack(dynamic(gate="additive", window=5), **DIFFUSION),
    "kept per query": stack(dynamic(gate="additive", keep_window=5, gate_per="query", bias=True)),
    "blocks of one": stack(
        dynamic(gate="additive", keep_window=5, keep_own=True), objective="diffusion"
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_setting_keeps_the_contract(variant):
    check_contract(VARIANTS[variant])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["additive, sliding", "kept per query"])
def test_settings_with_paths_of_their_own_keep_the_contract_on_the_gpu(variant):
    check_contract(VARIANTS[variant], "cuda")


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_doge_stops_growing_and_stays_exact(device):
    model = micro_model("doge").to(device)
    ids, state = torch.randint(257, (1, 60), device=device), model.new_state()
    logits, full = [model(ids[:, :6], state)], state.nbytes
    logits += [model(chunk, state) for chunk in ids[:, 6:].split([1, 1, 7] * 6, dim=1)]
    assert_close(torch.cat(logits, 1), model(ids), "chunks against one pass")
    assert state.nbytes == full == model.spec.state_bytes(10**6, 4)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_rounding_does_not_decide_between_repeated_tokens_in_the_first_block(device):
    mixer = dynamic(heads=8, kv_heads=8, head_dim=16, gate="additive", keep_window=6)
    model = random_model(stack(mixer).replace(width=256)).to(device)
    model.network.blocks[0].mixer.A.fill_(1)
    ids, state = torch.randint(4, (1, 60), device=device), model.new_state()
    logits = [model(chunk, state) for chunk in ids.split([1, 1, 18] * 3, dim=1)]
    assert_close(torch.cat(logits, 1), model(ids), "chunks against one pass")


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = (t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        self.size = max(self.size, *sizes, 0)
        return result


@pytest.mark.parametrize(
    "fields", [{}, {"gate": "additive"}, {"gate": "additive", "keep_window": 64}], ids=str
)
def test_no_tensor_has_an_entry_for_each_pair_of_tokens(fields):
    model, length = random_model(stack(dynamic(heads=1, kv_heads=1, **fields))), 1280
    ids = torch.randint(50, (1, length))
    with LargestTensor() as largest:
        model(ids).sum().backward()
        model(ids, model.new_state())
    assert largest.size <= length**2 / 4


@pytest.mark.parametrize(
    ("mixer", "fields", "message"),
    [
        (dynamic(kv_heads=3), {}, "heads: 4 query heads do not split over 3"),
        (dynamic(keep_window=4), {}, "keep_window: needs the additive gate"),
        (dynamic(gate="additive", keep_window=4, window=8), {}, "within a sliding window"),
        (dynamic(gate="additive", keep_window=4), DIFFUSION, "keep_own: must be true"),
    ],
)
def test_settings_that_cannot_be_exact_are_refused(mixer, fields, message):
    with pytest.raises(LongreachError, match=message):
        stack(dynamic()).replace(blocks=[BlockSpec(mixer=mixer)], **fields)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cheems", "doge", "jamba"])
@torch.no_grad()
def test_a_cached_step_never_waits_for_the_gpu(name):
    model = micro_model(name).cuda()
    ids, state = torch.randint(50, (12,), device="cuda"), model.new_state(3)
    for mode in ("default", "error"):
        with state.advancing([9, 0, 3], [7, 0, 0]) as step:
            torch.cuda.set_sync_debug_mode(mode)
            try:
                hidden = model.network(ids, step).hidden
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert hidden.isfinite().all()
