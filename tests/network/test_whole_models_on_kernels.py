"""Whole models on the paths that a GPU takes: Triton's kernels, and the compiler."""

from copy import deepcopy

import pytest
import torch

from longreach.ops.backend import forced
from longreach.testing import assert_close, pin_choices, random_model
from tests.models import micro_spec, without_repeats


def trained_and_cached(model, ids):
    """Logits and gradients of two packed documents, and logits of a prefill and a decoding step."""
    logits = model(ids, cu_seqlens=torch.tensor([0, 4, 12]))
    gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
    state = model.new_state()
    cached = [
        model(ids[:, :8], state, last=1),
        model(ids[:, 8:][:, : model.spec.block_size], state),
    ]
    return logits, torch.cat([gradient.flatten() for gradient in gradients]), torch.cat(cached, 1)


@pytest.mark.parametrize(
    "name",
    [
        "sambay",
        "cheems",
        "diffusion-hybrid",
        pytest.param("gated-deltanet", marks=pytest.mark.slow),
    ],
)
def test_a_model_on_the_kernels_matches_float64(name, kernel_device):
    model = random_model(without_repeats(micro_spec(name)))
    pin_choices(model, 1e-4)
    ids = torch.randint(256, (1, 12))
    with forced("reference"):
        expected = trained_and_cached(deepcopy(model).double(), ids)
    actual = trained_and_cached(model.to(kernel_device), ids)
    for what, ours, exact in zip(("logits", "gradients", "cached"), actual, expected, strict=True):
        assert_close(ours, exact, what, 1e-3)


def test_compiled_blocks_give_the_same_loss_and_gradients():
    model = random_model(without_repeats(micro_spec("samba")))
    compiled, ids = deepcopy(model), torch.randint(256, (2, 12))
    for block in compiled.network.blocks:
        block.compile(backend="aot_eager")
    losses = model.loss(ids), compiled.loss(ids)
    assert_close(losses[1], losses[0], "the loss", 1e-5)
    sum(losses).backward()
    for (name, weight), twin in zip(model.named_parameters(), compiled.parameters(), strict=True):
        assert_close(twin.grad, weight.grad, name, 1e-3)
