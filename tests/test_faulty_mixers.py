"""The contract catches each usual mistake in a new mixer, and names it."""

from typing import Literal

import pytest
import torch
from torch import nn

from longreach import LongreachError, Model, ModelSpec
from longreach.extend import Layer, MixerSpec, Page, Recurrence, Slot, implements
from longreach.testing import check_contract

WIDTH = 8


class RunningSum(MixerSpec):
    kind: Literal["running-sum"] = "running-sum"
    fault: str | None = None

    def parameter_count(self, site):
        return site.width * (site.width + (self.fault == "count"))

    def storage(self, site):
        if self.fault == "shape is no tuple":
            return {"sum": Slot(site.width)}
        if self.fault == "pages":
            return {"keys": Page((2, site.width)), "values": Page((2, site.width))}
        return {"total" if self.fault == "slot's name" else "sum": Slot((site.width,), "precise")}


class Sum(Recurrence):
    def __init__(self, fault):
        self.fault = fault

    def scan(self, inputs, state, sequences):
        [x], outputs, finals = inputs, [], []
        if state is None or self.fault == "drops the state":
            state = x.new_zeros(sequences.count, WIDTH)
        for initial, (start, end) in zip(state, sequences.spans(), strict=True):
            sums = initial + x[start:end].cumsum(0)
            outputs.append(sums.flip(0) if self.fault == "looks ahead" else sums)
            if start < end:
                finals.append(sums[-1])
            else:
                finals.append(0 * initial if self.fault == "empty sequence" else initial)
        finals = torch.stack(finals)
        return torch.cat(outputs), finals[:, None] if self.fault == "state's shape" else finals


@implements(RunningSum)
class RunningSumMixer(Layer):
    def __init__(self, spec, site):
        super().__init__()
        self.fault = spec.fault
        self.out_proj = nn.Linear(site.width, site.width, bias=False)

    def forward(self, x, context):
        match self.fault:
            case "ignores boundaries":
                return self.out_proj(x.cumsum(0))
            case "pages":
                return context.attend(x[:, None], x[:, None], x[:, None])[:, 0]
            case "always fp32":
                x = x.float()
            case "NaN gradient":
                x = torch.where(x > 0, x.sqrt(), 0)
            case "reads a weight":
                return context.recur(Sum(None), "sum", x) @ self.out_proj.weight.T
        y = self.out_proj(context.recur(Sum(self.fault), "sum", x))
        return y[:, :1] if self.fault == "output's shape" else y


def spec_with(fault):
    return ModelSpec(vocab_size=20, width=WIDTH, blocks=[{"mixer": RunningSum(fault=fault)}])


def test_without_a_fault_the_mixer_passes():
    check_contract(spec_with(None))
    check_contract(spec_with(None).replace(objective="diffusion", block_size=4))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("ignores boundaries", AssertionError, "neighbours do not affect each other"),
        ("looks ahead", AssertionError, "no token sees a later block"),
        ("drops the state", AssertionError, "any chunking equals one pass"),
        ("empty sequence", AssertionError, "partial keep equals feeding the prefix"),
        ("output's shape", AssertionError, r"RunningSumMixer.forward returned \(1, 1\)"),
        ("always fp32", RuntimeError, "everything matches float64"),
        ("NaN gradient", AssertionError, "the gradient of .* holds NaN"),
        ("reads a weight", AssertionError, "mixer.out_proj is never called"),
        ("count", LongreachError, "has 64 parameters at width 8, but .* gives 72"),
        ("slot's name", LongreachError, "uses the storage 'sum', but .* declares 'total'"),
        ("state's shape", LongreachError, r"states of shape \(2, 1, 8\), but .* \(2, 8\)"),
        ("shape is no tuple", LongreachError, "needs a tuple for its shape"),
        ("pages", LongreachError, r"attend needs 'keys': Page\(shape=\(1, 8\)"),
    ],
)
def test_a_fault_is_named(fault, error, message):
    with pytest.raises(error, match=message):
        check_contract(spec_with(fault))


def test_an_undeclared_slot_is_refused_in_training_too():
    with pytest.raises(LongreachError, match="uses the storage 'sum'"):
        Model(spec_with("slot's name"))([[1, 2]])
