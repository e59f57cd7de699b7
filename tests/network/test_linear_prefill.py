"""Operations are counted as torch dispatches them, not derived from the spec."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.models import micro_model

SHORT = 256
ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attention_flops(q, k, v, *args, **kwargs):
    """torch has no formula for its CPU kernel, and would count it as free."""
    batch, heads, queries, head_dim = q
    return 2 * batch * heads * queries * k[2] * (head_dim + v[3])


def counted(work):
    with FlopCounterMode(display=False, custom_mapping={ATTENTION: attention_flops}) as counter:
        work()
    return counter.get_total_flops()


def prefill_flops(model, length, last=1):
    ids = torch.randint(256, (1, length))
    return counted(lambda: model(ids, model.new_state(), last=last))


def growth(model, **options):
    return prefill_flops(model, 8 * SHORT, **options) / prefill_flops(model, SHORT, **options)


@pytest.mark.parametrize(
    "name", ["sambay", "sambay-da", "sambay-mlp", "sambay-a", "sambay-aa", "samba-yoco", "swa-yoco"]
)
def test_eight_times_the_prompt_costs_eight_times_the_operations(name):
    assert growth(micro_model(name)) == pytest.approx(8, rel=0.02)


def test_a_transformer_fails_that_test():
    assert growth(micro_model("transformer")) > 1.5 * 8


def test_so_does_sambay_when_every_logit_is_wanted():
    assert growth(micro_model("sambay"), last=None) > 1.5 * 8


def test_attention_is_counted_in_full():
    model, length = micro_model("transformer"), 8 * SHORT
    causal = length * model.spec.flops_per_token(length // 2)
    assert causal <= prefill_flops(model, length, last=None) <= 2 * causal


def test_prompt_tokens_skip_the_cross_decoder():
    model = micro_model("sambay")
    rows = []
    for block in model.network.blocks:
        block.ffn.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    model(torch.randint(256, (1, 40)), model.new_state(), last=1)
    assert rows == [40] * 5 + [1] * 3


def test_the_engine_reads_a_prompt_as_cheaply():
    model = micro_model("sambay")
    short, long = (
        counted(lambda length=length: model.generate("x" * length, max_tokens=1))
        for length in (SHORT, 8 * SHORT)
    )
    assert long / short == pytest.approx(8, rel=0.02)
    assert long == pytest.approx(prefill_flops(model, 8 * SHORT), rel=0.02)
