"""Finds the kernel launches that real architectures make, by running them on the meta device."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from longreach.network import Network
from longreach.network.quantization import quantized
from longreach.ops.backend import forced
from longreach.ops.cross_entropy import cross_entropy
from longreach.ops.gpu import await_inputs
from longreach.ops.sampling import forbid, sample
from longreach.ops.scans.delta import DeltaRule
from longreach.ops.scans.ssd.kernel_backlog import settle
from longreach.spec import BlockSpec, GatedDeltaNet, ModelSpec
from longreach.spec.presets.registry import PRESETS
from longreach.spec.presets.shape import Shape
from longreach.state import Cache, Sequences, Step
from longreach.state.backlog import Backlog, least_batch
from longreach.state.cache import PackedStep, upload

META = torch.device("meta")
WIDTHS = (64, 192, 384, 2560)  # The presets' heads have 16, 32, 64 and 128 channels at these.
LONG = 8192  # Past any keep-window, and enough to cut a scan into segments.

_DOGE = {"kind": "dynamic-mask", "heads": 8, "kv_heads": 4, "gate": "additive", "qk_norm": True}
_QWEN = {"kind": "attention", "heads": 16, "kv_heads": 4, "head_dim": 256}
_QWEN |= {"qk_norm": True, "output_gate": True, "rope": {"fraction": 0.25}}
# Layers of checkpoints that can be loaded or converted, where they differ from the presets'.
CHECKPOINT_BLOCKS = [
    {"mixer": {"kind": "attention", "heads": 9, "kv_heads": 3, "head_dim": 64, "rope": {}}},
    {"mixer": {"kind": "attention", "heads": 32, "kv_heads": 32, "head_dim": 100, "rope": {}}},
    {"mixer": _QWEN},
    {"mixer": _QWEN | {"window": 128, "sinks": 4}},
    {"mixer": _QWEN | {"head_dim": 64, "window": 128, "sinks": 4}},
    {
        "mixer": {"kind": "mamba2", "heads": 128, "groups": 8},
        "ffn": {"kind": "routed", "experts": 16, "hidden": 14336},
    },
    {"mixer": {"kind": "mamba2", "heads": 32, "head_dim": 128, "state": 256, "norm": None}},
    {"mixer": {"kind": "mamba2", "heads": 128, "head_dim": 80, "groups": 8}},
    {"mixer": {"kind": "gated-conv", "inner": 2048}},
    {"ffn": {"kind": "routed", "experts": 256, "top_k": 8, "hidden": 512, "shared": 512}},
    {
        "mixer": _DOGE | {"head_dim": 128},
        "ffn": {"kind": "cdmoe", "experts": 16384, "top_k": 64, "key_dim": None, "hidden": 2048},
    },
    {"mixer": _DOGE | {"head_dim": 128, "window": 1024}},
    {"mixer": _DOGE | {"head_dim": 64}},
    {"mixer": _DOGE | {"head_dim": 96, "keep_window": 2048, "gate_per": "query"}},
    {"mixer": _DOGE | {"head_dim": 256, "keep_window": 256, "keep_recent": 192, "sinks": 4}},
]
# Key heads, value heads and their widths in Qwen3.5, OLMo-Hybrid and the SambaY paper.
DELTA_HEADS = [(16, 32, 128, 128), (30, 30, 96, 192), (6, 6, 256, 512)]


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple
    options: dict


def preset_specs(names=PRESETS, widths=WIDTHS):
    for name in names:
        preset = PRESETS[name]
        settings = preset.settings.parse({})
        for width in widths:
            yield preset.draw(Shape(name, settings, width=width, depth=preset.min_depth))


def all_specs():
    yield from preset_specs()
    for name, preset in PRESETS.items():
        yield from (draw(name, preset.settings.parse({})) for draw in preset.published.values())
    yield ModelSpec.parse({"width": 4096, "vocab_size": 128_256, "blocks": CHECKPOINT_BLOCKS})


def without_repeats(specs):
    """The specs with only the blocks that bring something new, and those that these may read."""
    seen = set()
    for spec in specs:
        blocks, is_new = [], False
        for block in spec.blocks:
            layers = {(spec.width, spec.block_size, layer) for layer in (block.mixer, block.ffn)}
            if layers - seen or _exports(block):
                blocks.append(block)
            is_new |= bool(layers - seen)
            seen |= layers
        if is_new:
            yield spec.replace(blocks=blocks)


def _exports(block: BlockSpec):
    return any(getattr(block.mixer, name, None) for name in ("export_kv", "export_memory"))


def launches_of(specs, dtype):
    """Every launch of training, prefill, short cached steps and sampling, for the current card."""
    with recording() as launches, forced("triton"):
        for spec in without_repeats(specs):
            with META:
                network = Network(spec).to(dtype)
            _train(network, spec)
            _generate(network, spec)
            _generate(quantized(network), spec)
    return launches + [launch for sizes in DELTA_HEADS for launch in delta_launches(sizes, dtype)]


def delta_launches(sizes, dtype):
    """Every launch of the gated delta rule for heads of these `sizes`, for the current card."""
    with recording() as launches, forced("triton"):
        _delta_rule(*sizes, dtype)
    return launches


@contextmanager
def recording():
    launches = []

    def record(kernel, *arguments, grid, warmup, **options):
        launches.append(Launch(kernel, arguments, options))

    with mock.patch.object(type(await_inputs), "run", record):
        yield launches


def _ids(count):
    return torch.empty(count, dtype=torch.int64, device=META)


def _train(network, spec):
    for lengths in ([LONG, 64], [64, 32]):
        sequences, tokens = Sequences.of_lengths(lengths, META), sum(lengths)
        if spec.objective == "diffusion":
            step = Step.clean_and_noised(sequences, tokens, spec.block_size)
        else:
            step = Step.whole(sequences, tokens)
        network(_ids(step.tokens), step).hidden.sum().backward()
    # The loss knows no meta device, and its kernel sees only the vocabulary.
    head = torch.zeros(spec.vocab_size, 1, dtype=network.dtype, requires_grad=True)
    cross_entropy(head[:1], head, torch.zeros(1, dtype=torch.int64), torch.ones(1))


@torch.no_grad()
def _generate(network, spec):
    cache = Cache(spec, 1, 2 * LONG // 64, network.dtype, META)
    sequence = cache.open()
    for count in (LONG, 512, 128, 64, 32, 16, 1):
        keep = count - count % spec.block_size
        hidden = network(_ids(count), cache.step([sequence], [count], [keep])).hidden
        sequence.length += keep
    if least_batch(spec) < np.inf:
        cache.backlog = backlog = Backlog(spec, cache.storage, 1, settle)
        slots, ones = np.array([sequence.slot]), np.ones(1, int)
        packed = PackedStep(cache, slots, ones, ones, backlog=backlog)
        network(_ids(1), packed.step(upload(packed.buffer, META)))
        backlog.advance(slots)
        cache.settle(slots)
    setting = _ids(1).float()
    forbid(network.logits(hidden), _ids(1).int(), _ids(1).int()[None])
    sample(network.logits(hidden), _ids(1), setting, _ids(1).int(), setting, setting)


def _delta_rule(G, H, K, V, dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=META, requires_grad=True)

    q, v, g = empty(LONG, G, K), empty(LONG, H, V), empty(LONG, H)
    for count in (1, 8, LONG // 64, LONG // 32, LONG // 16):
        sequences = Sequences.equal(count, LONG // count, META)
        o, final = DeltaRule().scan((q, q, v, g, g), empty(count, H, K, V), sequences)
        (o.sum() + final.sum()).backward()
    for size in (16, 32, 64):
        sequences, blocks = (Sequences.equal(LONG // n, n, META) for n in (LONG // 8, size))
        entering, o = DeltaRule().clean_stream((q, q, v, g, g), sequences, blocks)
        (o.sum() + entering.sum()).backward()
    mixer = GatedDeltaNet(heads=H, key_heads=G, key_dim=K, value_dim=V)
    both_ways = {"objective": "diffusion", "block_size": 32}
    for layer, settings in ((mixer, {}), (mixer.replace(bidirectional=True), both_ways)):
        spec = ModelSpec(width=64, vocab_size=64, blocks=[BlockSpec(mixer=layer)], **settings)
        with META:
            network = Network(spec).to(dtype)
        _generate(network, spec)
