"""A student before any training."""

import pytest
import torch

import longreach
from longreach.convert import probes
from longreach.convert.layouts import Doge, Hybrid, Layout, SambaY
from longreach.convert.weights import Inheritance, denoiser_weights
from longreach.network import Network
from longreach.testing import check_contract
from tests.models import without_repeats

IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
TEACHERS = {
    "plain": {},
    "qwen": {"bias": True, "qk_norm": True, "tie_embeddings": False},
    "gated": {"output_gate": True, "out_bias": True},
}
LAYOUTS = {
    "hybrid": Hybrid(),
    "beside-windows": Hybrid(window=6, sinks=1),
    "delta": Hybrid(recurrence="gated-deltanet"),
    "sambay": SambaY(window=6, sinks=1),
    "two-caches": SambaY(window=6, caches=2, recurrence="gated-deltanet"),
    "doge": Doge(keep_window=8, recent=0.5, sinks=1),
}


def student_of(teacher, layout):
    layers = range(teacher.spec.depth)
    inheritance = Inheritance(
        teacher.network, probes.attention_distances(teacher.network, layers, IDS)
    )
    network = Network(spec := layout.student(teacher.spec))
    network.load_state_dict(dict(inheritance.weights(spec)))
    return longreach.Model(network, teacher.tokenizer)


@pytest.mark.parametrize("kind", TEACHERS)
@pytest.mark.parametrize(
    "layout", [Hybrid(attention=1), Hybrid(attention=0, window=24), Doge(keep_window=24)], ids=repr
)
def test_an_exact_start_equals_the_teacher(make_teacher, kind, layout):
    teacher = longreach.load(make_teacher(depth=2, **TEACHERS[kind]))
    torch.testing.assert_close(student_of(teacher, layout)(IDS), teacher(IDS), atol=1e-5, rtol=0)


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_converted_spec_keeps_the_contract(teacher, name, objective):
    spec = LAYOUTS[name].student(longreach.load(teacher).spec)
    check_contract(without_repeats(Layout().denoiser(spec) if objective == "diffusion" else spec))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "objective"), [("two-caches", "ar"), ("sambay", "diffusion"), ("doge", "ar")]
)
def test_a_converted_spec_keeps_the_contract_on_a_gpu(make_teacher, name, objective):
    spec = LAYOUTS[name].student(longreach.load(make_teacher(head_dim=16)).spec)
    check_contract(Layout().denoiser(spec) if objective == "diffusion" else spec, "cuda")


def test_ssd_starts_as_the_teachers_attention_without_its_softmax(make_teacher):
    teacher = longreach.load(make_teacher(depth=1, bias=True, rope=None), dtype="float64")
    student = student_of(longreach.Model(teacher.network.float()), Hybrid(attention=0)).double()
    theirs, ours = (model.double().network.blocks[0].mixer for model in (teacher, student))
    seen = {}
    ours.register_forward_hook(lambda _, inputs, y: seen.update(x=inputs[0], y=y))
    student(IDS[:1])

    q, k, v = (part.view(24, -1, 8) for part in theirs.in_proj(seen["x"]).split([32, 16, 16], 1))
    q, k, v = q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    cosines = torch.cosine_similarity(q[:, None], k[None], dim=3)
    rate = torch.nn.functional.softplus(ours.scans[0].dt_bias)
    distance = (torch.arange(24)[:, None] - torch.arange(24))[..., None]
    weights = cosines * rate * (-rate * distance).exp() * (distance >= 0)
    expected = theirs.out_proj(torch.einsum("ijh,jhd->ihd", weights, v).flatten(1))
    torch.testing.assert_close(seen["y"], expected, atol=1e-4, rtol=1e-3)


def test_a_shared_cache_starts_as_its_owners_projection_of_the_exporters_input(teacher):
    teacher = longreach.load(teacher)
    student = student_of(teacher, SambaY(caches=(2, 4)))
    x, (ours, theirs) = torch.randn(5, 32), (student.network.blocks[2], teacher.network.blocks[4])
    found = ours.mixer.mixers[1].in_proj(ours.mixer_norm(x, None)[0])[:, -32:]
    expected = theirs.mixer.in_proj(theirs.mixer_norm(x, None)[0])[:, -32:]
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


def test_a_denoiser_starts_with_its_students_scans(make_teacher):
    student = student_of(longreach.load(make_teacher(tie_embeddings=False)), Hybrid(attention=0))
    network = Network(Layout().denoiser(student.spec))
    network.load_state_dict(dict(denoiser_weights(student.network, network.state_dict())))
    assert network.spec.blocks[0].mixer.bidirectional
    torch.testing.assert_close(longreach.Model(network)(IDS)[..., :257], student(IDS))


@pytest.mark.parametrize("needed", [1, 4])
def test_measurement_finds_the_one_layer_whose_attention_matters(teacher, needed):
    teacher = longreach.load(teacher)
    with torch.no_grad():
        for index, block in enumerate(teacher.network.blocks):
            block.mixer.out_proj.weight *= 1 if index == needed else 0.01
    network, spec, layout = teacher.network, teacher.spec, SambaY(window=2, sinks=0)
    inheritance, full = Inheritance(network), spec.blocks[0].mixer

    attention = {index: inheritance.mixer(spec, index, full) for index in range(6)}
    student = student_of(teacher, Hybrid(attention=0)).network
    assert probes.best_to_restore(student, network, attention, 1, IDS) == [needed]
    windows = {index: inheritance.mixer(spec, index, layout.windowed(full)) for index in range(6)}
    losses = probes.retrieval_losses(network, windows, IDS, torch.ones_like(IDS, dtype=torch.bool))
    assert max(losses, key=losses.get) == needed


def test_fitted_gates_rank_keys_as_distant_queries_do(make_teacher):
    teacher = longreach.load(make_teacher(depth=1, bias=True, rope=None))
    mixer, rows = teacher.network.blocks[0].mixer, torch.randint(256, (4, 64))
    with torch.no_grad():  # Every query is the same, and keys equal values.
        mixer.in_proj.weight[:32], mixer.in_proj.bias[:32], mixer.in_proj.bias[32:] = 0, 1, 0
        mixer.in_proj.weight[32:48] = mixer.in_proj.weight[48:]
    [fit] = probes.far_attention_fits(teacher.network, [0], rows, 8).values()
    assert torch.cosine_similarity(fit, torch.eye(2).repeat_interleave(8, 1)).min() > 0.95
