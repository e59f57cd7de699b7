"""A user's mixer has what the built-in ones have, and outlives the release that it was made for."""

import json
import shutil
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import longreach
from longreach import LongreachError, Model, ModelSpec
from longreach.cli.plugins import load_plugin
from longreach.extend import (
    Layer,
    LinearRecurrence,
    MixerSpec,
    Recurrence,
    RecurrentSpec,
    ShortConvolution,
    Slot,
    implements,
    upcast,
)
from longreach.spec import Parallel
from longreach.spec.model import warn_if_one_way
from longreach.testing import assert_close, check_contract, random_model
from longreach.train import train
from tests.train.runs import micro_config, write_text

RELEASED = Path(__file__).parent / "released_plugin"
EXAMPLE = Path(__file__).parents[1] / "examples" / "gated_average.py"
DIFFUSION = {"objective": "diffusion", "block_size": 4}


class GatedConvolution(RecurrentSpec):
    kind: Literal["own-convolution"] = "own-convolution"
    tail: int = 2

    def parameter_count(self, site):
        return site.width * (site.width + 3 * self.directions)

    def storage(self, site):
        return {"conv": Slot((self.tail, site.width))}


@implements(GatedConvolution)
class GatedConvolutionMixer(Layer):
    def __init__(self, spec, site):
        super().__init__()
        self.convs = nn.ModuleList(
            ShortConvolution(site.width, 3, bias=False, activation=None)
            for _ in range(spec.directions)
        )
        self.out_proj = nn.Linear(site.width, site.width, bias=False)

    def forward(self, x, context):
        y = self.convs[0](x, context)
        for conv in self.convs[1:]:
            y = y + context.reverse(conv, x)
        return self.out_proj(x * y)


class WeightedMean(MixerSpec):
    kind: Literal["weighted-mean"] = "weighted-mean"
    linear: bool = True

    def parameter_count(self, site):
        return site.width**2

    def storage(self, site):
        return {"sum": Slot((site.width,), "precise"), "weight": Slot((1,), "precise")}


class Mean(Recurrence):
    def scan(self, inputs, state, sequences):
        state = state or [t.new_zeros(sequences.count, t.shape[1]) for t in inputs]
        spans, sums, finals = sequences.spans(), [], []
        for x, initial in zip(inputs, state, strict=True):
            runs = [torch.cat([initial[[s]], x[a:b]]).cumsum(0) for s, (a, b) in enumerate(spans)]
            sums.append(torch.cat([run[1:] for run in runs]))
            finals.append(torch.stack([run[-1] for run in runs]))
        return sums[0] / sums[1], tuple(finals)


class LinearMean(Mean, LinearRecurrence):
    def block_decays(self, inputs, size):
        return (inputs[0].new_ones(len(inputs[0]) // size),) * 2


@implements(WeightedMean)
class WeightedMeanMixer(Layer):
    def __init__(self, spec, site):
        super().__init__()
        self.mean = LinearMean() if spec.linear else Mean()
        self.out_proj = nn.Linear(site.width, site.width, bias=False)

    def forward(self, x, context):
        weight = upcast(x[:, :1]).exp()
        return self.out_proj(context.recur(self.mean, ("sum", "weight"), weight * x, weight))


def stack(*mixers, **fields):
    blocks = [{"mixer": mixer} for mixer in mixers]
    return ModelSpec.parse({"vocab_size": 257, "width": 8, "blocks": blocks} | fields)


@pytest.fixture
def own_kinds(monkeypatch):
    """As in a new process, which has loaded no plug-in."""
    monkeypatch.setattr(MixerSpec, "plugin_kinds", {})
    monkeypatch.setitem(sys.modules, "longreach_plugin_gated_average", None)
    del sys.modules["longreach_plugin_gated_average"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fields", [{}, DIFFUSION], ids=["ar", "diffusion"])
def test_convolutions_directions_and_several_states_keep_the_contract(fields, device):
    convolution = GatedConvolution(bidirectional=bool(fields))
    check_contract(stack(convolution, WeightedMean(), WeightedMean(linear=False), **fields), device)


@torch.no_grad()
def test_a_cached_convolution_in_both_directions_is_torchs(backend_device):
    model = random_model(stack(GatedConvolution(bidirectional=True), **DIFFUSION))
    mixer, seen = model.to(backend_device).network.blocks[0].mixer, []
    mixer.register_forward_hook(lambda _, inputs, y: seen.append((inputs[0], y)))
    ids, state = torch.arange(12)[None], model.new_state()
    model(ids[:, :8], state, keep=4)
    model(ids[:, 4:], state)
    x, y = (torch.cat([first[:4], rest]).cpu().double() for first, rest in zip(*seen, strict=True))
    ahead, behind = (conv.weight.cpu().double()[:, None] for conv in mixer.convs)
    forward = F.conv1d(F.pad(x.T, (2, 0)), ahead, groups=8).T
    backward = F.conv1d(F.pad(x.view(3, 4, 8).mT, (0, 2)), behind.flip(2), groups=8).mT
    expected = (x * (forward + backward.flatten(0, 1))) @ mixer.out_proj.weight.cpu().double().T
    assert_close(y, expected, "the mixer's output", 1e-5)


def test_a_convolution_refuses_what_its_kernels_cannot_take():
    with pytest.raises(LongreachError, match=r"needs 'conv': Slot\(\(2, 8\)\)"):
        Model(stack(GatedConvolution(tail=1)))([[1, 2]])
    with pytest.raises(LongreachError, match="'silu' or None"):
        ShortConvolution(8, activation="relu")


@pytest.mark.parametrize("plugin", [RELEASED / "gated_average.py", EXAMPLE], ids=["then", "now"])
def test_a_one_way_model_of_the_first_release_keeps_its_function(plugin, own_kinds):
    load_plugin(plugin)
    model = longreach.load(RELEASED / "model", device="cpu")
    stored = json.loads((RELEASED / "logits.json").read_text())
    ids, expected = torch.tensor([stored["ids"]]), torch.tensor([stored["first_logits"]])
    assert_close(model(ids)[..., :4], expected, "one pass", 1e-5)
    state = model.load_state(RELEASED / "state.safetensors")
    assert_close(model(ids[:, 4:], state)[..., :4], expected[:, 4:], "from its state", 1e-5)
    check_contract(model.spec)


def test_training_a_one_way_mixer_under_diffusion_says_so(tmp_path, caplog):
    spec = stack(WeightedMean(), **DIFFUSION, vocab_size=258)
    config = micro_config(write_text(tmp_path / "text.jsonl"), arch=spec, steps=1)
    train(config, tmp_path / "run")
    assert caplog.text.count("weighted-mean is one-way") == 1


def test_only_one_way_mixers_under_diffusion_are_named(caplog):
    attention = {"kind": "attention", "heads": 1, "kv_heads": 1, "head_dim": 8, "window": 8}
    warn_if_one_way(stack(WeightedMean()))
    warn_if_one_way(stack(GatedConvolution(bidirectional=True), attention, **DIFFUSION))
    assert caplog.messages == []
    warn_if_one_way(stack(Parallel(mixers=[attention, GatedConvolution()]), **DIFFUSION))
    [message] = caplog.messages
    assert message.startswith("own-convolution is one-way") and "bidirectional: true" in message


def test_a_plugin_keeps_a_kind_that_a_later_release_defines(own_kinds, tmp_path):
    """`parallel` is such a kind."""
    scan = {"kind": "mamba", "inner": 4, "rank": 1}
    builtin = stack({"kind": "parallel", "mixers": [scan, scan]})
    Model(builtin).save(tmp_path / "builtin")
    own = shutil.copytree(RELEASED, tmp_path / "own")
    (own / "arch.yaml").write_text("width: 8\nblocks: [mixer: gated-average]")
    for file in (own / "gated_average.py", own / "model" / "config.json", own / "arch.yaml"):
        file.write_text(file.read_text().replace("gated-average", "parallel"))
    with pytest.raises(LongreachError, match=r"is a plug-in's layer.*--plugin"):
        longreach.load(own / "model")

    load_plugin(own / "gated_average.py")
    longreach.load(own / "model").save(tmp_path / "again")
    for spec in (
        longreach.load(tmp_path / "again").spec,
        longreach.architecture(own / "arch.yaml"),
    ):
        assert type(spec.blocks[0].mixer).__name__ == "GatedAverage"
    assert longreach.load(tmp_path / "builtin").spec == builtin
