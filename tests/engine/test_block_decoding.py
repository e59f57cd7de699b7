"""The engine's cached block-by-block decoding, against a decoder that caches nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longreach.engine import Completion, Engine, Sampling
from longreach.spec import preset, preset_names
from longreach.testing import committed, random_model
from tests.models import micro_model


@torch.no_grad()
def uncached(model, prompt, sampling, choose=None):
    """Greedy decoding that runs the whole text through the model at every step."""
    size, mask = model.spec.block_size, model.spec.mask_token_id
    tokens = list(prompt)
    while len(tokens) < len(prompt) + sampling.max_tokens:
        masked = list(range(len(tokens), len(tokens) + size - len(tokens) % size))
        tokens += [mask] * len(masked)
        steps_left = sampling.steps
        while masked:
            sureness, best = model(torch.tensor([tokens]))[0, :, :mask].softmax(-1).max(-1)
            ranked = sorted(masked, key=lambda place: -sureness[place])
            if choose:
                places = choose(masked)
            elif sampling.unmasking == "threshold":
                places = [p for p in masked if sureness[p] >= sampling.threshold] or ranked[:1]
            else:
                places, steps_left = ranked[: -(-len(masked) // steps_left)], steps_left - 1
            for place in places:
                tokens[place] = best[place].item()
                masked.remove(place)
    return tokens[len(prompt) :][: sampling.max_tokens]


def greedy(max_tokens, **settings):
    return Sampling(max_tokens=max_tokens, temperature=0, **settings)


def prompt_of(length):
    return torch.randint(256, (length,)).tolist()


def run(engine, requests, **options):
    ids = [engine.submit(prompt, sampling, **options) for prompt, sampling in requests]
    events = list(engine.drain())
    return [[event for event in events if event.request == request] for request in ids]


@pytest.mark.parametrize("name", preset_names())
def test_a_batch_of_unequal_prompts_gives_the_uncached_tokens(name):
    model = micro_model(name, objective="diffusion").double()
    requests = [
        (prompt_of(3), greedy(6, steps=3)),
        (prompt_of(11), greedy(5, steps=2)),
        (prompt_of(8), greedy(5, unmasking="threshold", threshold=0.03)),
    ]
    outputs = run(Engine(model.network, chunk_tokens=4, snapshots=0, max_context=32), requests)
    for request, events in zip(requests, outputs, strict=True):
        assert Completion.of(events).token_ids == uncached(model, *request)


def test_the_random_rule_gives_the_uncached_tokens_for_its_order():
    model = micro_model("diffusion-hybrid").double()
    prompt, sampling = prompt_of(8), greedy(24, steps=4, unmasking="random", seed=1)
    [events] = run(Engine(model.network, max_context=32), [(prompt, sampling)], watch=True)
    frames = (event.block or event.token_ids for event in events)
    firsts = []

    def choose(masked):
        frame = next(frames)
        [place] = [place for place in masked if frame[place % 4] is not None]
        firsts.extend([place % 4] * (len(masked) == 4))
        return [place]

    assert Completion.of(events).token_ids == uncached(model, prompt, sampling, choose)
    assert len(set(firsts)) > 1


def test_the_commit_takes_no_pass_of_its_own():
    engine = Engine(micro_model("diffusion-mamba").network)
    run(engine, [(prompt_of(8), greedy(20, steps=2))])
    assert engine.statistics().passes == 5 * 2


def test_the_mask_is_never_generated_however_likely():
    model = micro_model("diffusion-mamba")
    mask = model.spec.mask_token_id
    with torch.no_grad():
        model.network.embedding.weight[mask, 0] = 100
        model.network.head.weight[mask, 0] = 100
        assert model(torch.full((1, 4), mask)).argmax(-1).eq(mask).all()
    [events] = run(Engine(model.network), [(prompt_of(2), Sampling(max_tokens=10, seed=0))])
    tokens = Completion.of(events).token_ids
    assert len(tokens) == 10
    assert mask not in tokens


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = (leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.nbytes = max(self.nbytes, *made, 0)
        return result


def test_prefill_makes_no_tensor_that_grows_with_the_prompt():
    network, largest = micro_model("diffusion-mamba").network, []
    for length in (128, 1024):
        engine = Engine(network, chunk_tokens=64, snapshots=0, max_batch=1)
        with LargestTensor() as seen:
            run(engine, [(prompt_of(length), greedy(4))])
        largest.append(seen.nbytes)
    assert largest[0] == largest[1]


def test_mambas_state_is_as_large_after_256k_tokens_as_after_one_block():
    model = random_model(preset("diffusion-mamba", width=8, depth=2))
    state = model.new_state()
    model(torch.randint(256, (1, 32)), state)
    after_one_block = state.nbytes
    for chunk in torch.randint(256, (32, 1, 8192)):
        model(chunk, state, last=0)
    held = committed(state).values()
    assert state.lengths == [32 + 2**18]
    assert state.nbytes == after_one_block == sum(tensor.nbytes for tensor in held)
    assert all(tensor.isfinite().all() for tensor in held)


@pytest.mark.gpu
def test_prefills_peak_memory_does_not_grow_with_the_prompt():
    network, peaks = micro_model("diffusion-mamba", block_size=32).cuda().network, []
    engine = Engine(network, snapshots=0, max_batch=1)
    for length in (2**13, 2**13, 2**18):
        torch.cuda.reset_peak_memory_stats()
        run(engine, [(prompt_of(length), greedy(32))])
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= peaks[1]
