"""An operator has the same gradients eagerly and under the compiler."""

import pytest
import torch
from torch import Tensor

from longreach.ops.conv import causal_conv
from longreach.ops.expert_gather import mix_experts
from longreach.ops.grouped import grouped_linear
from longreach.ops.operators import operator
from longreach.ops.product_keys import retrieve
from longreach.ops.recurrence import carry
from longreach.state import Sequences
from longreach.testing import assert_close
from tests.ops.scan_cases import results


def _gradients(x, shift, power, y, dy, dshifted):
    dshift = torch.zeros_like(x) if dshifted is None else dshifted
    return dy * power * y / x + dshift, dshift


@operator(
    "power_and_sum",
    lambda x, *_: (torch.empty_like(x), torch.empty_like(x)),
    backward=_gradients,
    saves=lambda inputs, outputs: (*inputs, outputs[0]),
)
def power_and_sum(x: Tensor, shift: Tensor | None, power: int) -> tuple[Tensor, Tensor]:
    return x.detach() ** power, x.detach() + (0 if shift is None else shift.detach())


@pytest.mark.parametrize(("used", "expected"), [(0, 12.0), (1, 1.0)])
def test_outputs_may_go_unused_and_inputs_may_be_absent(used, expected):
    x = torch.tensor([2.0], requires_grad=True)
    assert torch.autograd.grad(power_and_sum(x, None, 3)[used], x)[0].item() == expected


def test_the_compiler_traces_the_kernels_in_one_graph(kernel_device):
    sequences = Sequences.of_lengths([1, 2], kernel_device)
    cu_seqlens = sequences.cu_seqlens.long()

    def layers(x, taps, matrices, table):
        x = grouped_linear(causal_conv(x, taps, None, None, sequences), matrices, cu_seqlens)
        sums, picks = retrieve(x.view(3, 1, 2, 2), 2)
        x = mix_experts(x, table, 2 * table, picks[:, 0], sums[:, 0], "silu")
        return carry(x, x.sigmoid(), None, sequences)

    shapes = {"x": (3, 4), "taps": (4, 2), "matrices": (2, 4, 4), "table": (4, 4)}
    inputs = {name: torch.randn(shape, device=kernel_device) for name, shape in shapes.items()}
    expected = results(layers, inputs)
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    for name, tensor in results(compiled, inputs).items():
        assert_close(tensor, expected[name], name, 1e-6)
