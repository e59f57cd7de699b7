"""peft's LoRA, on every linear map of every preset."""

import peft
import pytest
import torch
from torch import nn

from longreach import Sampling
from longreach.spec import preset_names
from longreach.testing import assert_close, pin_choices, random_model
from tests.models import micro_spec, without_repeats

PROMPT = [5, 9, 2, 7, 1, 8, 3, 4]


def with_lora(model):
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=names, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def generated(model):
    sampling = Sampling(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    [completion] = model.complete([PROMPT], sampling)
    return list(completion.token_ids), torch.tensor([entry.value for entry in completion.logprobs])


@pytest.mark.parametrize("name", preset_names())
def test_every_adapter_learns_and_acts_on_every_path(name):
    model = random_model(without_repeats(micro_spec(name)))
    pin_choices(model, 1e-5)
    plain = model([PROMPT]).detach()
    adapted = with_lora(model)

    model.loss([PROMPT * 3]).backward()
    for path, weight in model.named_parameters():
        learns = weight.grad is not None and bool(weight.grad.any())
        assert learns == ("lora_" in path), path

    tokens, logprobs = generated(model)
    ids = torch.tensor([PROMPT + tokens])
    with torch.no_grad():
        whole, state = model(ids), model.new_state()
        cached = torch.cat([model(part, state) for part in ids.split([8, 4, 4], 1)], 1)
    assert (whole[:, :8] - plain).norm() > 0.05 * plain.norm()
    assert_close(cached, whole, "cached against one pass", 1e-4)
    if model.spec.objective != "diffusion":
        expected = whole[0, 7:-1].log_softmax(-1)[range(8), tokens]
        assert_close(logprobs, expected, "generation against one pass", 1e-4)

    merged = adapted.merge_and_unload()
    assert_close(merged(ids), whole, "merged against one pass", 1e-4)
    merged_tokens, merged_logprobs = generated(merged)
    assert merged_tokens == tokens
    assert_close(merged_logprobs, logprobs, "generation, merged against adapted", 1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_a_hook_on_the_head_acts_on_generation_likelihoods_and_the_loss(tied):
    model = random_model(micro_spec("mamba2").replace(tie_embeddings=tied))
    bias = 50.0 * (torch.arange(model.spec.vocab_size) == ord("z"))
    model.network.head.register_forward_hook(lambda module, inputs, logits: logits + bias)
    assert model.generate("a", max_tokens=3, temperature=0) == "zzz"
    assert model.likelihoods([("a", "zz")])[0].log_prob > -1e-3
    assert model.loss([[ord("z")] * 4]) < 1e-3
