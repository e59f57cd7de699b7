"""A replay equals a call, and a function that could not be followed is never replayed."""

import pytest
import torch

from longreach import Sampling
from longreach.ops.compiled.recording import Replayer
from tests.models import micro_model

CALLS = 12


def count_calls(function, keys=(0,) * CALLS):
    """How often Python ran `function`, whose results must be right throughout."""
    replayer, calls = Replayer(), []
    for key in keys:
        x = torch.randn(4, 6)
        actual = replayer(key, lambda x: calls.append(0) or function(x), x)
        assert torch.equal(actual, function(x))
    return len(calls)


def mixed(x):
    values, order = x.T.contiguous().sort(1)
    total = torch.zeros(6, 4)
    total[:, 1:] += values[order[:, 0]].to(torch.float64)[:, 1:]
    return total.relu_().reshape(-1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_copies_and_mutations_are_replayed(mode):
    with mode():
        assert count_calls(mixed) < CALLS


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0, 0].item(),
        lambda x: x * x.tolist()[0][0],
        lambda x: x * float(x.numpy().sum()),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0)[0],
        lambda x: torch.tensor([1.0]).add_(x.sum()),
    ],
)
def test_a_function_that_reads_values_is_always_called(function, mode):
    with mode():
        assert count_calls(function) == CALLS


def test_a_new_key_drops_the_recording():
    assert count_calls(mixed, keys=[0] * CALLS + [1, 0]) == count_calls(mixed) + 2


@pytest.mark.parametrize("name", ["phi4-mini-flash", "mamba2", "transformer"])
def test_replayed_decoding_equals_eager(name):
    model, passes = micro_model(name), []
    settings = Sampling(max_tokens=16, seed=0, logprobs=0, ignore_eos=True)
    prompts = [list(range(52)), [3]]  # The first crosses into a new page while it is replayed.
    model.network.register_forward_pre_hook(lambda *_: passes.append(0))
    expected = model.complete(prompts, settings, graphs=False)
    eager_passes = len(passes)
    for actual, plain in zip(model.complete(prompts, settings), expected, strict=True):
        assert (actual.token_ids, actual.logprobs) == (plain.token_ids, plain.logprobs)
    assert len(passes) < 2 * eager_passes
