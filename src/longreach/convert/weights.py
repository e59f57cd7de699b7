"""A student's first weights.

    attention of any kind   the teacher's, so only a window or a shared cache changes its function
    rotary SSD              C ← Q, B ← K, x ← V and O, through an identity convolution and open gate
    Gated DeltaNet          q ← Q, k ← K, v ← V and O, through an identity convolution

A scan's heads forget at the pace at which the teacher's looked back. Whatever is added beside
something that works (a second mixer, a reverse scan, a gated memory unit) starts with zero output.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from longreach.convert.layouts import cache_name
from longreach.layers import build_layer
from longreach.network import Network
from longreach.network.mup import initialize_block
from longreach.spec import (
    Attention,
    DynamicMaskAttention,
    GatedDeltaNet,
    MixerSpec,
    ModelSpec,
    Parallel,
    RotarySSD,
)
from longreach.spec.attention import QuerySpec

NamedTensors = Iterator[tuple[str, Tensor]]

_DECAY_RATES = 0.004, 0.7
# Enough for gates to rank keys in fp32, and too little to move attention's logits.
_GATE_SLOPE = 0.02


@dataclass(frozen=True)
class Inheritance:
    """A `teacher` on the CPU, with its heads' `distances` or the fits of its `gates` by layer."""

    teacher: Network
    distances: Mapping[int, Tensor] = field(default_factory=dict)
    gates: Mapping[int, Tensor] = field(default_factory=dict)

    def weights(self, spec: ModelSpec, aligned: Network | None = None) -> NamedTensors:
        """A mixer that `aligned` or the teacher has in the same form is taken from there."""
        for name, tensor in self.teacher.state_dict().items():
            if name.split(".")[2:3] != ["mixer"]:
                yield name, tensor
        holders = [network for network in (aligned, self.teacher) if network]
        for index, block in enumerate(spec.blocks):
            if block.mixer:
                path = f"blocks.{index}.mixer"
                same = [n for n in holders if n.spec.blocks[index].mixer == block.mixer]
                mixer = (
                    same[0].get_submodule(path) if same else self.mixer(spec, index, block.mixer)
                )
                yield from mixer.state_dict(prefix=f"{path}.").items()

    @torch.no_grad()
    def mixer(self, model: ModelSpec, index: int, spec: MixerSpec) -> nn.Module:
        """A new mixer for block `index` of `model`."""
        _, site = list(model.sites())[index]
        layer: Any = initialize_block(build_layer(spec, site), model)
        parts = (
            zip(spec.mixers, layer.mixers, strict=True)
            if isinstance(spec, Parallel)
            else [(spec, layer)]
        )
        for place, (part_spec, part) in enumerate(parts):
            if isinstance(part_spec, RotarySSD | GatedDeltaNet):
                self._start_scan(part, part_spec, index)
            elif isinstance(part_spec, Attention) and place:
                self._start_cache(part, part_spec, index)
            elif isinstance(part_spec, QuerySpec):
                self._start_attention(part, part_spec, index)
            if place or part_spec.kind == "gmu":
                for weight in part.out_proj.parameters():
                    weight.zero_()
        return layer

    def _attention(self, index: int) -> Any:
        return self.teacher.get_submodule(f"blocks.{index}.mixer")

    def _start_attention(self, layer: Any, spec: QuerySpec, index: int) -> None:
        theirs = self._attention(index).state_dict()
        for name, weight in layer.state_dict().items():
            if name in theirs:  # Cross-attention takes only the queries, which come first.
                weight.copy_(theirs[name][: len(weight)])
        if isinstance(spec, DynamicMaskAttention) and index in self.gates:
            layer.dt_proj.weight.copy_(self.gates[index])
            layer.A.fill_(_GATE_SLOPE)

    def _start_cache(self, layer: Any, spec: Attention, index: int) -> None:
        """A higher layer's keys and values, from this block's input and through its norm."""
        [owner] = (i for i in range(self.teacher.spec.depth) if cache_name(i) == spec.export_kv)
        theirs, rows = self._attention(owner), sum(layer.widths[1:])
        wanted, given = (
            self.teacher.get_parameter(f"blocks.{i}.mixer_norm.weight") for i in (owner, index)
        )
        # The ratio of the gains, damped where this block's norm all but drops a channel.
        ratio = wanted * given / (given.square() + (0.02 * given.abs().mean()) ** 2)
        layer.in_proj.weight[-rows:] = theirs.in_proj.weight[-rows:] * ratio
        if spec.bias:
            layer.in_proj.bias[-rows:] = theirs.in_proj.bias[-rows:]
        if spec.qk_norm:
            layer.k_norm.weight.copy_(theirs.k_norm.weight)

    def _start_scan(self, layer: Any, spec: RotarySSD | GatedDeltaNet, index: int) -> None:
        theirs, scan = self._attention(index), layer.scans[0]
        size, ssd = theirs.head_dim, isinstance(spec, RotarySSD)

        def by_head(rows: Tensor) -> Tensor:
            """Queries, keys and values in the scan's order, with keys and values for every head."""
            q, k, v = (part.unflatten(0, (-1, size)) for part in rows.split(theirs.widths))
            k, v = (part.repeat_interleave(spec.heads // len(part), 0) for part in (k, v))
            q = q[: spec.heads]
            return torch.cat([v, k, q] if ssd else [q, k, v]).flatten(0, 1)

        layer.in_proj.weight[: spec.conv_width] = by_head(theirs.in_proj.weight)
        layer.out_proj.weight.copy_(theirs.out_proj.weight)
        scan.conv.weight.zero_()[:, -1] = 1
        # With A = −1, Δ is the rate of decay, and in SSD the weight of a write too. So like
        # softmax, the state is an average.
        scan.A_log.zero_()
        scan.dt_bias.copy_(self.distances[index].reciprocal().clamp(*_DECAY_RATES).expm1().log())
        if not ssd:
            layer.in_proj.weight[-2 * spec.heads :] = 0
            return
        layer.in_proj.weight[spec.conv_width :] = 0
        scan.D.zero_()
        scan.norm.weight.fill_(size**-0.5)
        if theirs.in_proj.bias is not None:
            scan.conv.bias.copy_(by_head(theirs.in_proj.bias))
        if theirs.q_norm is not None:
            gains = torch.stack([theirs.k_norm.weight, theirs.q_norm.weight])
            gains = gains / gains.norm(dim=1, keepdim=True).clamp(min=1e-9)
            scan.norm.weight.copy_(gains.repeat_interleave(spec.heads, 0).flatten())


def denoiser_weights(student: Network, layout: Mapping[str, Tensor]) -> NamedTensors:
    """The tensors of `layout`, a diffusion model's, from its autoregressive `student`.

    The mask's embedding is the mean of all others, and a reverse scan is a copy of the forward one.
    """
    own = student.state_dict()
    for name, like in layout.items():
        tensor = own[name.replace(".scans.1.", ".scans.0.")]
        if tensor.shape == like.shape:
            yield name, tensor
        elif name.startswith(("embedding.", "head.")):
            yield name, torch.cat([tensor, tensor.mean(0, keepdim=True)])
        elif name.endswith("out_proj.weight"):
            yield name, torch.cat([tensor, torch.zeros_like(tensor)], 1)
        else:
            yield name, torch.cat([tensor, tensor])
