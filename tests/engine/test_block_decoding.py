"""The engine's cached block-by-block decoding, against a decoder that caches nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longreach.engine import Completion, Engine, Sampling
from longreach.spec import preset, preset_names
from longreach.testing import committed, random_model
from tests.engine.oracle import greedy, prompt, run, run_together
from tests.models import micro_model

GREEDY = Sampling(max_tokens=5, temperature=0)


@pytest.mark.parametrize("name", preset_names())
def test_a_batch_of_unequal_prompts_gives_the_uncached_tokens(name):
    model = micro_model(name, objective="diffusion").double()
    requests = [
        (prompt(3), GREEDY.replace(steps=3)),
        (prompt(11, 1), GREEDY.replace(steps=2)),
        (prompt(8, 2), GREEDY.replace(unmasking="threshold", threshold=0.03)),
    ]
    engine = Engine(model.network, chunk_tokens=4, snapshots=0, max_context=32)
    for (ids, sampling), got in zip(requests, run_together(engine, requests), strict=True):
        threshold = None if sampling.steps else sampling.threshold
        assert got.token_ids == greedy(model, ids, 5, sampling.steps, threshold)[0]


def test_the_random_rule_gives_the_uncached_tokens_for_its_order():
    model, ids = micro_model("diffusion-hybrid").double(), prompt(8)
    sampling = GREEDY.replace(max_tokens=24, steps=4, unmasking="random", seed=1, ignore_eos=True)
    events = list(model.events([ids], sampling, watch=True))
    frames, firsts = (event.block or event.token_ids for event in events), []

    def choose(masked):
        frame = next(frames)
        [place] = [place for place in masked if frame[place % 4] is not None]
        if len(masked) == 4:
            firsts.append(place % 4)
        return [place]

    assert Completion.of(events).token_ids == greedy(model, ids, 24, choose=choose)[0]
    assert len(set(firsts)) > 1


def test_the_mask_is_never_generated_however_likely():
    model = micro_model("diffusion-mamba")
    mask = model.spec.mask_token_id
    with torch.no_grad():
        model.network.embedding.weight[mask, 0] = 100
        model.network.head.weight[mask, 0] = 100
        assert model(torch.full((1, 4), mask)).argmax(-1).eq(mask).all()
    tokens = run(Engine(model.network), prompt(2), Sampling(max_tokens=10, seed=0)).token_ids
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
            run(engine, prompt(length), GREEDY.replace(max_tokens=4))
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
        run(engine, prompt(length), GREEDY.replace(max_tokens=32))
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= peaks[1]
