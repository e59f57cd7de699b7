import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

from longreach import ModelSpec
from longreach.layers.linear import Linear, beside
from longreach.network import Network
from longreach.ops.backend import forced
from longreach.ops.cross_entropy import LOGITS_PER_CHUNK, SoftTargets, cross_entropy
from longreach.ops.gate import sigmoid_gate, silu_gate, swiglu, swiglu_mlp
from longreach.ops.norm import add_norm, l2_norm, norm_then_gate, rms_norm
from tests.ops.cards import CARDS
from tests.ops.scan_cases import TOLERANCE, assert_matches_float64, dtypes


def random(dtype, **shapes):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


@dtypes
@pytest.mark.parametrize(
    ("width", "without"),
    [(20, ""), (1100, "bias rho"), (768, "bias"), (8, "bias update"), (8, "bias update rho")],
)
def test_residual_sum_and_norm(width, without, dtype, kernel_device):
    inputs = random(dtype, weight=width, bias=width, update=(37, width), rho=width)
    inputs["residual"] = torch.randn(37, width) + 1
    absent = dict.fromkeys(without.split())
    inputs = {name: tensor for name, tensor in inputs.items() if name not in absent}
    options = absent | {"multiplier": 0.3, "eps": 1e-5}
    assert_matches_float64(add_norm, inputs, kernel_device, TOLERANCE[dtype], **options)


@dtypes
@pytest.mark.parametrize(("gated", "groups"), [(True, 3), (False, 1)])
def test_gated_norm_by_groups(gated, groups, dtype, kernel_device):
    inputs = random(dtype, x=(5, 2, 36), weight=36, **{"gate": (5, 2, 36)} if gated else {})
    options = {"eps": 1e-5, "groups": groups}
    assert_matches_float64(rms_norm, inputs, kernel_device, TOLERANCE[dtype], **options)


@dtypes
def test_the_norm_of_heads_that_are_columns_of_a_projection(dtype, kernel_device):
    def normed(projected, weight):
        return rms_norm(projected[:, 12:48].unflatten(1, (3, 12)), weight, 1e-5)

    inputs = random(dtype, projected=(5, 60), weight=12)
    assert_matches_float64(normed, inputs, kernel_device, TOLERANCE[dtype])


@dtypes
def test_each_heads_norm_with_a_constant_gain_or_before_a_gate(dtype, kernel_device):
    options = {"heads": 3, "eps": 0.5, "scale": 0.3}
    inputs = random(dtype, x=(5, 36))
    assert_matches_float64(l2_norm, inputs, kernel_device, TOLERANCE[dtype], **options)
    inputs = random(dtype, x=(5, 36), weight=12, gate=(5, 36))
    assert_matches_float64(norm_then_gate, inputs, kernel_device, TOLERANCE[dtype], eps=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2**power for power in range(4, 15)])
def test_every_tile_of_the_norm(width):
    rows, tolerance = (1100, width), TOLERANCE[torch.bfloat16]  # More than the backward programs.
    inputs = random(torch.bfloat16, x=rows, gate=rows, weight=width)
    assert_matches_float64(rms_norm, inputs, "cuda", tolerance, eps=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [2**power for power in range(6, 14)])
def test_every_tile_of_the_cross_entropy(vocabulary):
    targets, weights = torch.randint(vocabulary, (50,)), torch.rand(50)

    def loss(hidden, head):
        return cross_entropy(hidden, head, targets.to(head.device), weights.to(head.device))[0]

    inputs = random(torch.bfloat16, hidden=(50, 8), head=(vocabulary, 8))
    assert_matches_float64(loss, inputs, "cuda", 2 * TOLERANCE[torch.bfloat16])


@dtypes
@pytest.mark.parametrize("width", [7, 352])
def test_gates(width, dtype, kernel_device):
    inputs = random(dtype, x=(9, width), gate=(9, width))
    assert_matches_float64(silu_gate, inputs, kernel_device, TOLERANCE[dtype])
    assert_matches_float64(sigmoid_gate, inputs, kernel_device, TOLERANCE[dtype])
    inputs = random(dtype, gate_and_x=(9, 2 * width))
    assert_matches_float64(swiglu, inputs, kernel_device, TOLERANCE[dtype])


@dtypes
@pytest.mark.parametrize(("rows", "vocabulary"), [(129, 11), (3, 9001)])
def test_cross_entropy_in_chunks(rows, vocabulary, dtype, backend_device, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, backend_device.type, 1)
    targets, weights = torch.randint(vocabulary, (rows,)), torch.rand(rows)

    def loss(hidden, head):
        total, terms = cross_entropy(hidden, head, targets.to(head.device), weights.to(head.device))
        return total + terms.square().sum()

    inputs = random(dtype, hidden=(rows, 8), head=(vocabulary, 8))
    assert_matches_float64(loss, inputs, backend_device, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize(("rows", "vocabulary", "known"), [(129, 11, 11), (3, 9001, 8000)])
@pytest.mark.parametrize("device", ["cpu", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_teachers_share_of_the_target(rows, vocabulary, known, device, request, monkeypatch):
    device = request.getfixturevalue("kernel_device") if device == "triton" else device
    monkeypatch.setitem(LOGITS_PER_CHUNK, torch.device(device).type, 1)
    hidden, head, taught = (
        torch.randn(*shape, device=device) for shape in [(rows, 8), (vocabulary, 8), (rows, known)]
    )
    weights, shares = torch.rand(2, rows, device=device)
    targets = torch.randint(vocabulary, (rows,), device=device)
    leaves = [hidden.requires_grad_(), head.requires_grad_()]
    soft = SoftTargets(lambda logits: 3 * logits, taught, shares)
    total, terms = cross_entropy(hidden, head, targets, weights, soft)

    log_probs = (hidden.double() @ head.double().T).log_softmax(1)
    divergence = F.kl_div(log_probs[:, :known], (3 * taught.double()).softmax(1), reduction="none")
    hard = F.nll_loss(log_probs, targets, reduction="none")
    expected = weights * (shares * divergence.sum(1) + (1 - shares) * hard)
    torch.testing.assert_close(terms, expected.float(), atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(loss, leaves) for loss in (total, expected.sum())]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_map_under_autocast_and_beside_another_reader(frozen):
    def run(x, weight, bias):
        module = Linear(24, 40)
        del module.weight, module.bias
        module.weight, module.bias = weight.detach() if frozen else weight, bias
        with torch.autocast("cuda", torch.bfloat16):
            y, x = beside(module, 2 * x)
            return y, x.sin(), module(x.cos()), 1 * weight

    inputs = random(torch.float32, weight=(40, 24), bias=40) | random(torch.bfloat16, x=(50, 24))
    assert_matches_float64(run, inputs, "cuda", TOLERANCE[torch.bfloat16])


def _mlp_inputs(dtype, tokens, width, hidden):
    weights = random(torch.float32, w_in=(2 * hidden, width), w_out=(width, hidden))
    return random(dtype, x=(tokens, width)) | {n: w / width**0.5 for n, w in weights.items()}


def _plain_mlp(x, w_in, w_out):
    return F.linear(swiglu(F.linear(x, w_in)), w_out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does this in half precision alone")
def test_a_gate_in_the_epilogues_of_an_mlps_products(kernel_device):
    from longreach.ops.gate.kernel_mlp import GatedMLP

    def mlp(x, w_in, w_out):
        return (_plain_mlp if x.dtype == torch.float64 else GatedMLP.apply)(x, w_in, w_out)

    assert_matches_float64(mlp, _mlp_inputs(torch.float32, 270, 72, 136), kernel_device, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(4100, 264, 1160), (4096, 1024, 640)], ids=str)
def test_hopper_fuses_a_narrow_mlp(sizes, dtype):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")

    def mlp(x, w_in, w_out):
        with torch.autocast("cuda", dtype):
            return (swiglu_mlp if x.is_cuda else _plain_mlp)(x, w_in, w_out)

    assert_matches_float64(mlp, _mlp_inputs(dtype, *sizes), "cuda", TOLERANCE[dtype])


@pytest.mark.parametrize("change", ["nothing", "hook", "bias", "frozen", "activation", "card"])
def test_an_mlp_is_fused_only_if_that_skips_nothing(change):
    pytest.importorskip("triton")
    from longreach.ops.gpu.cards import Card, pretending
    from tests.ops.launches import META, recording

    block = {"ffn": {"kind": "mlp", "hidden": 128, "bias": change == "bias"}}
    with META:
        network = Network(ModelSpec.parse({"width": 256, "vocab_size": 8, "blocks": [block]}))
    mlp = network.blocks[0].ffn.bfloat16()
    mlp.out_proj.requires_grad_(change != "frozen")
    if change == "hook":
        mlp.in_proj.register_forward_hook(lambda *_: None)
    if change == "activation":
        mlp.activation = lambda both: both[:, 128:]
    card = Card(*CARDS["sm_80" if change == "card" else "sm_90"])
    with recording() as launches, forced("triton"), pretending(card):
        mlp(mlp.in_proj.weight.new_empty(4096, 256, requires_grad=True), None)
    fused = "project_and_gate" in [launch.kernel.fn.__name__ for launch in launches]
    assert fused == (change == "nothing")


FROM_OUTPUT = {
    "gate": lambda x, gate, weight: silu_gate(x, gate),
    "gated norm": lambda x, gate, weight: rms_norm(x, weight, 1e-5, gate),
    "residual norm": lambda x, gate, weight: add_norm(x, gate, 1.0, weight, None, 1e-5)[0],
}


@pytest.mark.parametrize("name", FROM_OUTPUT)
def test_the_backward_pass_keeps_the_output_and_not_the_input(name, kernel_device):
    leaf = torch.randn(4, 4, device=kernel_device, requires_grad=True)
    x = 2 * leaf
    storage, y = weakref.ref(x.untyped_storage()), FROM_OUTPUT[name](x, leaf, leaf[0])
    del x
    gc.collect()
    assert storage() is None and y.requires_grad


@dtypes
@pytest.mark.parametrize("name", FROM_OUTPUT)
def test_gains_and_gates_of_any_size_get_their_gradients(name, dtype, kernel_device):
    sizes = torch.tensor([0.0, 1e-40, -1e-20, 1e-12, -1e-4, 1.0, -8.0, 30.0])
    inputs = {"x": torch.randn(16, 64), "gate": sizes.repeat(16, 8)}
    inputs["weight"] = sizes.repeat_interleave(8)
    inputs["gate"][0], inputs["gate"][1, :4] = 0, -200
    inputs = {key: tensor.to(dtype) for key, tensor in inputs.items()}

    def run(x, gate, weight):
        return FROM_OUTPUT[name](x, gate, weight)[1:], 1 * weight

    assert_matches_float64(run, inputs, kernel_device, TOLERANCE[dtype])
