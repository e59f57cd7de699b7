"""The gated delta rule, on the CPU's path and in the kernels, against its float64 recurrence."""

import pytest
import torch

from longreach import ops
from longreach.errors import LongreachError
from longreach.ops.backend import forced
from longreach.ops.scans.delta import DeltaRule
from longreach.state import Sequences
from longreach.testing import assert_close
from tests.ops.delta_cases import (
    check_block_states,
    check_delta_rule,
    delta_inputs,
    extreme_decays,
    nearly_equal_keys,
)
from tests.ops.scan_cases import results

CPU = torch.device("cpu")


def batch_inputs(batch=2, length=5):
    inputs = delta_inputs([length] * batch, 2, 2, 4, 6)
    state = inputs.pop("state")
    rows = {name: tensor.unflatten(0, (batch, length)) for name, tensor in inputs.items()}
    return rows | {"initial_state": state}


@pytest.mark.parametrize("backend", ["reference", "portable"])
def test_each_token_reflects_the_decayed_state_and_then_writes(backend):
    inputs = {name: tensor.double() for name, tensor in batch_inputs().items()}
    with forced(backend):
        o, final = ops.gated_delta_rule(**inputs)
    q, k, v, g, beta, S = inputs.values()
    for t in range(5):
        key, strength = k[:, t, :, :, None], beta[:, t, :, None, None]
        kept = g[:, t, :, None, None].exp() * (torch.eye(4) - strength * key @ key.mT)
        S = kept @ S + strength * key @ v[:, t, :, None]
        assert_close(o[:, t], (q[:, t, :, None] @ S)[:, :, 0], f"token {t}", 1e-12)
    assert_close(final, S, "the final state", 1e-12)


def test_consecutive_value_heads_share_a_key_head():
    inputs = {name: t[None] for name, t in delta_inputs([5], 2, 6).items() if name != "state"}
    repeated = inputs | {name: inputs[name][:, :, [0, 0, 0, 1, 1, 1]] for name in "qk"}
    assert all(map(torch.equal, ops.gated_delta_rule(**inputs), ops.gated_delta_rule(**repeated)))


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [([3, 0, 70], (1, 2, 40, 36)), ([5, 0, 16], (2, 2, 3, 5)), ([20], (1, 1, 136, 8))],
    ids=["shared keys", "one chunk each", "wide keys"],
)
def test_outputs_states_and_gradients(backend_device, lengths, sizes):
    check_delta_rule(delta_inputs(lengths, *sizes), lengths, backend_device)


@pytest.mark.parametrize("lengths", [[4, 4], [40]])
def test_without_states(backend_device, lengths):
    inputs = delta_inputs(lengths, heads=1)
    del inputs["state"]
    check_delta_rule(inputs, lengths, backend_device)


@pytest.mark.parametrize("beta", [0.9, 2.0])
def test_nearly_equal_keys(backend_device, beta):
    check_delta_rule(nearly_equal_keys(70, beta), [70], backend_device)


def test_extreme_decays_leave_the_small_ones_exact(backend_device):
    check_delta_rule(extreme_decays(40), [40], backend_device)


@pytest.mark.parametrize(("blocks", "size"), [([2, 0, 3], 3), ([1, 2], 2), ([2], 48)])
def test_block_states_and_their_gradients(backend_device, blocks, size):
    check_block_states(blocks, size, backend_device, heads=1)


def test_blocks_that_share_the_cpus_chunks():
    check_block_states([30, 1, 14], 5, CPU)


def test_a_block_starts_from_the_final_state_of_all_before_it():
    *inputs, _ = delta_inputs([8, 12]).values()
    sequences, blocks = Sequences.of_lengths([8, 12], CPU), Sequences.equal(5, 4, CPU)
    entering, _ = DeltaRule().clean_stream(inputs, sequences, blocks)
    _, final = DeltaRule().scan([t[8:16] for t in inputs], None, Sequences.equal(1, 8, CPU))
    assert len(entering) == 5 and not entering[[0, 2]].any()
    assert_close(entering[4], final[0], "the last block's state", 1e-5)


@pytest.mark.slow
def test_the_compiler_traces_columns_of_one_projection_in_one_graph(kernel_device):
    sequences = Sequences.of_lengths([2, 4], kernel_device)

    def layer(x, g):
        q, k, v = (x / 4).unflatten(1, (-1, 4)).split([1, 1, 2], 1)
        gates, blocks = (-g.exp(), g.sigmoid()), Sequences.equal(3, 2, x.device)
        entering, o = DeltaRule().clean_stream((q, k, v, *gates), sequences, blocks)
        return o, *DeltaRule().scan((k, q, v, *gates), entering, blocks)

    inputs = {"x": torch.randn(6, 16).to(kernel_device), "g": torch.randn(6, 2).to(kernel_device)}
    with forced("reference"):
        expected = results(layer, inputs)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for name, tensor in results(compiled, inputs).items():
        assert_close(tensor, expected[name], name, 1e-4)


def test_no_tokens_leave_the_state_as_it_was(backend_device):
    inputs = {name: tensor.to(backend_device) for name, tensor in batch_inputs(2, 0).items()}
    o, final = ops.gated_delta_rule(**inputs)
    assert o.shape == (2, 0, 2, 6) and torch.equal(final, inputs["initial_state"])


def test_half_precision_keeps_its_state_in_fp32():
    o, final = ops.gated_delta_rule(**{name: t.bfloat16() for name, t in batch_inputs().items()})
    assert (o.dtype, final.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(2, 5, 2, 3)}, r"k must have shape \(2, 5, 2, 4\)"),
        ({"beta": torch.zeros(2, 5, 2, dtype=torch.int64)}, "beta must hold floats"),
        ({"initial_state": torch.zeros(2, 2, 6, 4)}, r"must have shape \(2, 2, 4, 6\)"),
        (dict.fromkeys("qk", torch.zeros(2, 5, 3, 4)), "2 heads cannot share the 3 of q and k"),
        ({"cu_seqlens": torch.tensor([0, 5])}, "a batch of one"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(LongreachError, match=message):
        ops.gated_delta_rule(**batch_inputs() | changes)
