"""The expert layers against a sum over all of their experts, and what they report."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from longreach.errors import LongreachError
from longreach.layers import Context, build_layer
from longreach.ops.backend import forced
from longreach.ops.routed import are_few_picks, route
from longreach.spec import PEER, CrossDomainExperts, RoutedExperts, preset
from longreach.state import Sequences, Step
from longreach.testing import assert_close, check_contract, pin_choices, random_model
from tests.models import micro_spec

TOKENS = 9
KINDS = {
    "cdmoe": CrossDomainExperts(experts=25, heads=2, top_k=3, key_dim=8, hidden=8, balance=0.5),
    "linear router": CrossDomainExperts(
        experts=16, heads=1, top_k=6, key_dim=None, hidden=8, bias=True, balance=0.5
    ),
    "peer": PEER(experts=25, heads=2, top_k=3, key_dim=8, balance=0.5),
    "routed": RoutedExperts(experts=5, hidden=8, balance=0.5),
    "routed-shared": RoutedExperts(experts=5, hidden=8, shared=12, balance=0.5),
}
ROUTED = {
    "qwen": RoutedExperts(experts=13, top_k=3, hidden=3, shared=4, normalize=True),
    "granite": RoutedExperts(experts=8, hidden=4, shared=2, shared_gate=False, normalize=True),
    "lfm2": RoutedExperts(
        experts=9, hidden=3, score="sigmoid", selection_bias=True, normalize=True,
        normalize_eps=0.1, scale=2.5,
    ),
    "nemotron": RoutedExperts(experts=12, top_k=3, hidden=3, shared=4, activation="relu2"),
    "latent": RoutedExperts(
        experts=12, hidden=3, shared=4, latent=5, bias=True, groups=3, score="sigmoid"
    ),
}  # fmt: skip


def spec_with(ffn):
    spec = micro_spec("doge")
    return spec.replace(blocks=[spec.blocks[0].replace(ffn=ffn)])


def layer_of(ffn):
    return random_model(spec_with(ffn)).network.blocks[0].ffn.double()


def run(layer, x):
    context = Context(Step.whole(Sequences.equal(1, len(x), x.device), len(x)))
    return layer(x, context), context.reports


def swiglu(x, first, second):
    gate, up = F.linear(x, first).chunk(2, -1)
    return F.linear(F.silu(gate) * up, second)


def all_logits(layer, spec, x):
    """Every expert's score for every token and head, (T, heads, E)."""
    routed = layer.router(x)
    if isinstance(spec, RoutedExperts):
        return routed[:, None]
    halves = routed.view(len(x), spec.heads, 2, -1)
    if spec.key_dim:
        keys = layer.keys.weight.view(spec.heads, 2, spec.side, -1)
        halves = torch.einsum("thsr,hsnr->thsn", halves, keys)
    return (halves[:, :, 0, :, None] + halves[:, :, 1, None, :]).flatten(2)


def every_expert(layer, spec, x):
    logits = all_logits(layer, spec, x)
    picked = logits >= logits.topk(spec.top_k).values[..., -1:]
    if isinstance(spec, RoutedExperts):
        matrices = (p.weight.chunk(spec.experts) for p in (layer.in_proj, layer.out_proj))
        outputs = torch.stack([swiglu(x, *pair) for pair in zip(*matrices, strict=True)], 1)
        out = ((logits.softmax(-1) * picked) @ outputs)[:, 0]
        if spec.shared:
            shared = swiglu(x, layer.shared.in_proj.weight, layer.shared.out_proj.weight)
            out = out + layer.shared_gate(x).sigmoid() * shared
        return out, picked
    weights = logits.masked_fill(~picked, -torch.inf).softmax(-1).sum(1)
    if isinstance(spec, PEER):
        return (weights * F.gelu(layer.down(x))) @ layer.up.weight, picked
    return (weights * F.silu(layer.down(x))) @ layer.up.weight + run(layer.dense, x)[0], picked


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_and_its_reports_equal_the_sum_over_every_expert(kind):
    spec = KINDS[kind]
    layer, x = layer_of(spec), torch.randn(TOKENS, 32).double()
    (out, reports), (expected, picked) = run(layer, x), every_expert(layer, spec, x)
    assert_close(out, expected, "the output", 1e-10)
    shares = picked.sum((0, 1)) / picked.sum()
    loss = 0.5 * spec.experts * (shares * all_logits(layer, spec, x).softmax(-1).mean((0, 1))).sum()
    assert_close(reports["balance_loss"], loss, "the balance loss")
    gradients = [
        torch.autograd.grad(t, layer.router.weight) for t in (reports["balance_loss"], loss)
    ]
    assert_close(gradients[0][0], gradients[1][0], "the balance loss's gradient")
    assert reports["expert_usage"].item() == pytest.approx((shares > 0).sum() / spec.experts)


@pytest.mark.parametrize("kind", ROUTED)
def test_decoding_kernels_agree_and_read_only_the_picked_experts(kind, kernel_device):
    spec = ROUTED[kind]
    layer, x = layer_of(spec).requires_grad_(False), torch.randn(2, 32).double()
    if spec.selection_bias:
        layer.selection_bias.normal_()
    with forced("portable"):
        expected, picks = run(layer, x)[0], route(layer.router(x), layer.selection_bias, spec)[0]
    unpicked = torch.ones(spec.experts, dtype=torch.bool).index_fill(0, picks.flatten(), False)
    for matrices in (layer.in_proj.weight, layer.out_proj.weight):
        matrices.view(spec.experts, -1)[unpicked] = torch.nan
    layer, x = layer.to(kernel_device, torch.float32), x.to(kernel_device, torch.float32)
    with torch.no_grad():
        assert are_few_picks(x, layer.in_proj.weight, spec)
        assert_close(run(layer, x)[0], expected, "the output")
        lost = route(layer.router(x) * torch.nan, layer.selection_bias, spec)[0]
    assert 0 <= lost.min() <= lost.max() < spec.experts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "fields"),
    [
        (1536, {"experts": 64, "top_k": 6, "hidden": 512, "shared": 1024, "shared_gate": False}),
        (2048, {"experts": 256, "top_k": 8, "hidden": 512, "shared": 512}),
        (2688, {"experts": 48, "top_k": 6, "hidden": 1856, "shared": 3712, "activation": "relu2"}),
        (4096, {"experts": 4, "hidden": 14336}),
    ],
)
def test_published_experts_decode_in_a_graph_as_they_train(width, fields):
    spec = RoutedExperts.parse(fields | {"normalize": True})
    with torch.device("cuda"):
        layer = build_layer(spec, replace(next(spec_with(spec).sites())[1], width=width)).bfloat16()
    for tokens in (1, 3, 40):
        x, graph = torch.randn(tokens, width).cuda().bfloat16(), torch.cuda.CUDAGraph()
        # Distinct logits, since equal ones may be picked in either order.
        logits = torch.rand(tokens, spec.experts).argsort().cuda().bfloat16() / 64
        layer.scores, context = lambda _, fixed=logits: fixed.clone(), Context(None)
        with torch.no_grad():
            layer(x, context)
            with torch.cuda.graph(graph):
                out = layer(x, context)
        x.normal_(), logits.copy_(logits.flip(1)), graph.replay()
        assert_close(out, layer(x, context), "the output", 2e-2)


@pytest.mark.parametrize("favourite", [0, 6, 15])
def test_a_collapse_costs_the_same_whichever_expert_wins(favourite):
    layer = layer_of(PEER(experts=16, heads=1, top_k=1, key_dim=None, balance=1.0))
    with torch.no_grad():
        layer.router.weight.zero_()[[favourite // 4, 4 + favourite % 4]] = 1
    reports = {k: v.item() for k, v in run(layer, torch.ones(TOKENS, 32).double())[1].items()}
    expected = {"balance_loss": 16, "expert_usage": 1 / 16, "expert_evenness": 1 / 16}
    assert reports == pytest.approx(expected)


def test_there_is_no_loss_unless_asked_for_and_no_report_outside_training():
    layer, x = layer_of(PEER(experts=16)), torch.randn(TOKENS, 32).double()
    assert set(run(layer, x)[1]) == {"expert_usage", "expert_evenness"}
    with torch.no_grad():
        assert not run(layer, x)[1]


def test_pinning_settles_a_near_tie_and_hides_no_real_difference():
    layer = layer_of(RoutedExperts(experts=2, top_k=1, hidden=8))
    with torch.no_grad():
        layer.router.weight.copy_(torch.eye(2, 32))

    def output(lead):
        x = torch.ones(1, 32).double()
        return run(layer, x.index_fill(1, torch.tensor(0), 1 + lead))[0]

    assert not torch.allclose(output(1e-9), output(-1e-9))
    far = output(-1e-3)
    pin_choices(layer, 1e-4)
    assert torch.allclose(output(1e-9), output(-1e-9))
    assert torch.equal(output(-1e-3), far)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["linear router", "peer", "routed-shared"])
def test_every_kind_keeps_the_contract(kind, device):
    check_contract(spec_with(KINDS[kind]), device)


@pytest.mark.parametrize("ffn", ["cdmoe", "peer", "routed", "routed-shared", "mlp"])
def test_the_baselines_are_matched_by_count(ffn):
    assert preset("cheems", "320m", ffn=ffn).parameter_count() == pytest.approx(320e6, rel=0.03)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cheems", {"experts": 1000}, "such as 961 or 1024"),
        ("jamba", {"experts": 2, "top_k": 3}, "top_k: is 3, of only 2 experts"),
        ("doge", {"experts": 16}, "experts: needs an ffn with experts"),
    ],
)
def test_impossible_experts_are_refused(name, settings, message):
    with pytest.raises(LongreachError, match=message):
        preset(name, "tiny", **settings)
