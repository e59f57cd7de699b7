"""The losses against a teacher, beside their plain formulas."""

import pytest
import torch
from torch.nn import functional as F

from longreach.evals.divergence import measure_divergence
from longreach.objectives import Batch, objective_for
from longreach.objectives.distillation import Alignment, Distillation
from longreach.testing import random_model
from tests.models import micro_model, micro_spec

CPU = torch.device("cpu")
IDS = torch.randint(256, (13,), generator=torch.Generator().manual_seed(0))


def kl(teacher_logits, logits):
    p, q = (x[..., :257].double().log_softmax(-1) for x in (teacher_logits, logits))
    return F.kl_div(q, p, log_target=True, reduction="none").sum(-1)


@pytest.fixture(scope="module")
def teacher():
    return micro_model("transformer", seed=1, vocab_size=257)


@pytest.fixture(scope="module")
def denoiser():
    return micro_model("transformer", objective="diffusion", vocab_size=258)


def test_distillation_mixes_divergence_and_cross_entropy(teacher):
    student = micro_model("mamba2", vocab_size=257)
    objective = Distillation(objective_for(student.spec), teacher.network, 0.7)
    found = objective.loss(student.network, objective.collate(Batch([IDS], [0]), CPU)).total
    logits = student(IDS[None, :-1])[0]
    expected = 0.7 * kl(teacher(IDS[None, :-1])[0].detach(), logits).sum()
    expected = expected + 0.3 * F.cross_entropy(logits, IDS[1:], reduction="sum")
    weights = list(student.parameters())
    torch.testing.assert_close(found, expected.float())
    grads = (torch.autograd.grad(loss, weights) for loss in (found, expected))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)


def test_a_mask_learns_from_a_causal_teacher_only_if_nothing_visible_follows(teacher, denoiser):
    objective = Distillation(objective_for(denoiser.spec), teacher.network)
    ids, kinds = IDS.repeat(4)[:48], set()
    inputs = objective.collate(Batch([ids], [3]), CPU)
    terms, taught = objective.loss(denoiser.network, inputs).terms, teacher(ids[None])[0]
    noised = inputs.ids[48:]
    for at in inputs.weights.nonzero().flatten().tolist():
        start = at - at % 4
        logits = denoiser(torch.cat([ids[:start], noised[start : start + 4]])[None])[0, at, :257]
        kinds.add(soft := at > 0 and bool((noised[at : start + 4] == 257).all()))
        expected = kl(taught[at - 1], logits) if soft else F.cross_entropy(logits, ids[at])
        assert terms[at] == pytest.approx((inputs.weights[at] * expected).item(), rel=1e-3)
    assert kinds == {True, False}


def test_alignment_is_the_relative_error_of_a_mixer_on_the_teachers_input(teacher):
    *lower, top = teacher.spec.blocks
    blocks = [*lower, top.replace(mixer=micro_spec("mamba2").blocks[0].mixer)]
    student, seen = random_model(teacher.spec.replace(blocks=blocks)), {}
    ours, theirs = student.network.blocks[-1], teacher.network.blocks[-1]
    ours.mixer_norm.load_state_dict(theirs.mixer_norm.state_dict())
    objective = Alignment(objective_for(student.spec), teacher.network)
    with ours.mixer.register_forward_hook(lambda _, x, y: seen.update(ours=(x[0], y))):
        found = objective.loss(student.network, objective.collate(Batch([IDS], [0]), CPU)).total
    with theirs.mixer.register_forward_hook(lambda _, x, y: seen.update(theirs=(x[0], y))):
        teacher(IDS[None, :-1])

    (x, y), (given, target) = seen["ours"], seen["theirs"]
    torch.testing.assert_close(x, given)
    expected = 11 * (y - target)[1:].square().mean() / target[1:].square().mean()
    torch.testing.assert_close(found, expected)


def test_divergence_reads_a_diffusion_model_from_left_to_right(teacher, denoiser):
    def predicted(at):
        masks = torch.full((4 - at % 4,), 257)
        return denoiser(torch.cat([IDS[:at], masks])[None])[0, at]

    by_token = kl(teacher(IDS[None, :-1])[0], torch.stack([*map(predicted, range(1, 13))]))
    found = measure_divergence(denoiser, teacher, [IDS.tolist(), IDS[:6].tolist()])
    assert found.tokens == 17
    assert found.kl.mean == pytest.approx(
        (by_token.sum() + by_token[:5].sum()).item() / 17, rel=1e-4
    )
    itself = measure_divergence(teacher, teacher, [IDS.tolist()])
    assert (itself.kl.mean, itself.agreement.mean) == (0, 1)
    assert itself.loss.mean == pytest.approx(teacher.loss(IDS[None]).item())
