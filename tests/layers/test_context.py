import pytest
import torch
from torch.nn import functional as F

from longreach import LongreachError
from longreach.extend import Context, Page, Slot
from longreach.state import Sequences, Step
from longreach.testing import assert_close


def test_attend_takes_queries_and_keys_that_are_wider_than_the_values():
    q, k, v = torch.randn(3, 9, 2, 8)
    step = Step.whole(Sequences.equal(1, 9, q.device), 9)
    context = Context(step, declared={"keys": Page((2, 8)), "values": Page((2, 8))})
    found = context.attend(q, k, v.bfloat16())
    by_head = (t.transpose(0, 1) for t in (q, k, v))
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)
    assert found.dtype == torch.bfloat16
    assert_close(found, expected, "attention", 1e-2)


def test_attend_keeps_sinks_beside_a_window():
    zeros, marks = torch.zeros(9, 1, 9), torch.eye(9)[:, None]
    step = Step.whole(Sequences.equal(1, 9, "cpu"), 9)
    context = Context(step, declared=dict.fromkeys(["keys", "values"], Slot((3, 1, 9))))
    assert context.attend(zeros, zeros, marks, sinks=1)[8, 0].nonzero()[:, 0].tolist() == [0, 7, 8]
    with pytest.raises(LongreachError, match="3 sinks need 'keys' in a longer Slot"):
        context.attend(zeros, zeros, marks, sinks=3)
