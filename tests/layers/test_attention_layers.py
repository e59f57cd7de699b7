"""Attention's options against transformers' layers, and what a conversion needs of them."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.granite import modeling_granite as granite
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from longreach import LongreachError, Model, ModelSpec, Sampling
from longreach.layers import Context
from longreach.ops.backend import forced
from longreach.state import Sequences, Step
from longreach.testing import (
    assert_close,
    check_contract,
    random_model,
    wrapped_projections_act_on_every_path,
)

LENGTH, WIDTH = 20, 24
ATTENTION = {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 16, "rope": {}}
OPTIONS = {"qk_norm": True, "output_gate": True, "scale": 0.4, "rope": {"fraction": 0.5}}
SINKS = {"window": 5, "sinks": 2}
DOGE = ATTENTION | {"kind": "dynamic-mask", "gate": "additive"}
KEPT = DOGE | {"keep_window": 5, "keep_own": True}
CROSS = {"kind": "cross-attention", "kv": "kv", "heads": 4}
DIFFUSION = {"objective": "diffusion", "block_size": 4}
IDS = torch.randint(50, (1, LENGTH), generator=torch.Generator().manual_seed(0))


def stack(*mixers, **fields):
    blocks = [{"mixer": mixer} for mixer in mixers]
    return ModelSpec.parse({"vocab_size": 50, "width": WIDTH, "blocks": blocks} | fields)


def layers_of(*mixers):
    return [block.mixer for block in random_model(stack(*mixers)).network.blocks]


def whole():
    return Context(Step.whole(Sequences.equal(1, LENGTH, "cpu"), LENGTH))


def their_config(kind, **keys):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_key_value_heads": 2}
    return kind(**sizes, **keys, rms_norm_eps=1e-5, attn_implementation="eager")


def their_output(layer, rotation, x, window=LENGTH, sinks=0):
    place = torch.arange(LENGTH)
    seen = (place <= place[:, None]) & ((place > place[:, None] - window) | (place < sinks))
    return layer(x[None], rotation, torch.where(seen, 0, -torch.inf)[None, None])[0][0]


def test_qk_norm_partial_rope_and_the_output_gate_are_qwens():
    options = {"qk_norm": True, "output_gate": True, "rope": {"fraction": 0.25}, "head_dim": 256}
    (ours,), x = layers_of(ATTENTION | options), torch.randn(LENGTH, WIDTH)
    config = their_config(transformers.Qwen3_5TextConfig)
    theirs = qwen.Qwen3_5Attention(config, 0)
    q, z, k, v = ours.in_proj.weight.view(12, 256, WIDTH).split([4, 4, 2, 2])
    matrices = {"q_proj": torch.cat([q, z], 1), "k_proj": k, "v_proj": v}
    weights = {name: matrix.flatten(0, 1) for name, matrix in matrices.items()}
    weights |= {"q_norm": ours.q_norm.weight - 1, "k_norm": ours.k_norm.weight - 1}
    weights["o_proj"] = ours.out_proj.weight
    theirs.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    rotation = qwen.Qwen3_5TextRotaryEmbedding(config)(x, torch.arange(LENGTH).expand(3, 1, -1))
    assert_close(ours(x, whole()), their_output(theirs, rotation, x), "the layer", 1e-5)


@pytest.mark.parametrize("reach", [{}, SINKS], ids=str)
def test_an_explicit_scale_is_granites_multiplier(reach):
    (ours,), x = layers_of(ATTENTION | reach | {"scale": 0.9}), torch.randn(LENGTH, WIDTH)
    config = their_config(transformers.GraniteConfig, head_dim=16, attention_multiplier=0.9)
    theirs = granite.GraniteAttention(config, 0)
    weights = zip("qkvo", [*ours.in_proj.weight.split([64, 32, 32]), ours.out_proj.weight])  # noqa: B905
    theirs.load_state_dict({f"{name}_proj.weight": weight for name, weight in weights})
    rotation = granite.GraniteRotaryEmbedding(config)(x, torch.arange(LENGTH)[None])
    assert_close(ours(x, whole()), their_output(theirs, rotation, x, **reach), "the layer", 1e-5)


def test_a_reader_with_the_exporters_queries_equals_the_exporter():
    exporter, reader = layers_of(
        ATTENTION | OPTIONS | {"export_kv": "kv"}, CROSS | {"output_gate": True}
    )
    own = exporter.state_dict()
    reader.load_state_dict({name: own[name][: len(w)] for name, w in reader.state_dict().items()})
    x, context = torch.randn(LENGTH, WIDTH), whole()
    expected = exporter(x, context)
    assert_close(reader(x, context), expected, "the reader", 1e-6)


def converted(teacher, doge):
    student = Model(stack(doge, doge))
    left = student.load_state_dict(teacher.state_dict(), strict=False)
    assert not left.unexpected_keys
    assert all(name.endswith(".A") or ".dt_proj." in name for name in left.missing_keys)
    return student


@pytest.mark.parametrize(
    ("options", "doge"),
    [
        ({}, {"keep_window": LENGTH}),
        ({"bias": True, "out_bias": False}, {"gate": "multiplicative"}),
        (OPTIONS | SINKS, {"window": None, "keep_window": 5}),
    ],
    ids=["llama", "qwen2", "a window with sinks"],
)
def test_a_doge_layer_starts_as_the_attention_whose_weights_it_has(options, doge):
    teacher = random_model(stack(*[ATTENTION | options] * 2))
    student = converted(teacher, DOGE | options | doge)
    assert_close(student(IDS), teacher(IDS), "one pass", 1e-5)
    state = student.new_state()
    cached = torch.cat([student(chunk, state) for chunk in IDS.split([1, 18, 1], 1)], 1)
    assert_close(cached, teacher(IDS), "cached", 1e-5)


def test_its_gates_then_learn_under_a_keep_window():
    teacher = random_model(stack(ATTENTION, ATTENTION))
    student, target = converted(teacher, KEPT | {"sinks": 1}), teacher(IDS).detach()
    gates = {n: w for n, w in student.named_parameters() if n not in teacher.state_dict()}
    before, losses = {name: weight.clone() for name, weight in gates.items()}, []
    optimizer = torch.optim.Adam(gates.values(), 0.02)
    for _ in range(20):
        loss = (student(IDS) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert all((weight != before[name]).all() for name, weight in gates.items())


STACKS = {
    "attention": [
        ATTENTION | OPTIONS | SINKS | {"differential": True},
        ATTENTION | OPTIONS | {"export_kv": "kv", "bias": True},
        CROSS | {"output_gate": True, "scale": 0.2},
    ],
    "doge": [
        KEPT | OPTIONS | {"sinks": 2, "bias": True, "out_bias": False},
        KEPT | {"keep_window": 7, "keep_recent": 4, "sinks": 1},
        DOGE | SINKS,
        DOGE | SINKS | {"gate": "multiplicative", "output_gate": True},
    ],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [{}, DIFFUSION], ids=["ar", "diffusion"])
@pytest.mark.parametrize("name", STACKS)
def test_the_options_keep_the_contract(name, settings, device):
    spec = stack(*STACKS[name], **settings)
    check_contract(spec, device)
    wrapped_projections_act_on_every_path(random_model(spec).to(device))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", STACKS)
def test_the_engine_decodes_as_one_pass_does(name, device):
    model = random_model(stack(*STACKS[name], vocab_size=257, tie_embeddings=False)).to(device)
    prompts, sampling = (
        [[7], IDS[0].tolist()],
        Sampling(max_tokens=16, temperature=0, ignore_eos=True),
    )
    for prompt, reply in zip(prompts, model.complete(prompts, sampling), strict=True):
        logits = model(torch.tensor([[*prompt, *reply.token_ids]], device=device))[0]
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == list(reply.token_ids)


def test_a_block_with_kernels_compiles_to_one_graph(kernel_device):
    spec = stack(STACKS["doge"][0], ATTENTION | OPTIONS | SINKS, **DIFFUSION)
    network, ids = random_model(spec).network.to(kernel_device), IDS[0].to(kernel_device)

    def run():
        sequences = Sequences.of_lengths([8, 12], kernel_device)
        return network(ids.repeat(2), Step.clean_and_noised(sequences, LENGTH, 4)).hidden

    expected = run()
    torch.compiler.reset()
    for block in network.blocks:
        block.compile(backend="eager", fullgraph=True)
    assert_close(run(), expected, "compiled")


@torch.no_grad()
def test_a_hook_acts_on_the_wanted_rows_and_on_the_first_blocks_gates():
    spec = stack(KEPT | {"bias": True}, ATTENTION)
    hooked, edited, ids = random_model(spec), random_model(spec), IDS % 3
    for name, module in hooked.named_modules():
        if name.endswith(("in_proj", "dt_proj")):
            module.register_forward_hook(lambda module, inputs, output: -2 * output)
            for weight in edited.get_submodule(name).parameters():
                weight *= -2
    state = hooked.new_state()
    cached = [hooked(chunk, state, last=1) for chunk in ids.split([9, 1, 1, 9], 1)]
    assert_close(torch.cat(cached, 1), edited(ids)[:, [8, 9, 10, 19]], "hooked", 1e-5)


@pytest.mark.parametrize("mixer", [ATTENTION | OPTIONS, DOGE | OPTIONS | {"bias": True}])
def test_operations_are_counted_as_torch_counts_them(mixer):
    spec = stack(mixer)
    ((block, site),) = spec.sites()
    with forced("reference"), FlopCounterMode(display=False) as counter:
        layers_of(mixer)[0](torch.randn(LENGTH, WIDTH), whole())
    assert counter.get_total_flops() == LENGTH * block.mixer.flops_per_token(site, LENGTH)


@pytest.mark.parametrize(("mixer", "key"), [(ATTENTION, "window"), (DOGE, "keep_window")])
def test_a_sink_costs_as_much_as_a_place_in_the_window(mixer, key):
    sunk, wider = stack(mixer | {key: 5, "sinks": 2}), stack(mixer | {key: 7})
    assert sunk.state_bytes(100) == wider.state_bytes(100)
    assert sunk.flops_per_token(100) == wider.flops_per_token(100)
    with pytest.raises(LongreachError, match=r"mixer\.sinks: stay in sight beside a window"):
        stack(mixer | {"sinks": 2})
