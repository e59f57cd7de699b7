import pytest
import torch

from longreach import LongreachError
from longreach.testing import committed
from tests.models import micro_model

IDS = torch.arange(12).view(2, 6)


@pytest.mark.parametrize(
    ("ids", "keywords", "message"),
    [
        (IDS[0], {}, "shape"),
        (IDS[:, :0], {}, "not empty"),
        (IDS.float(), {}, "integers"),
        (IDS > 3, {}, "integers"),
        ("text", {}, "integers"),
        (IDS + 250, {}, "261 is outside the vocabulary of 257"),
        (IDS - 1, {}, "-1 is outside"),
        (IDS[:1], {}, "2 sequences, but ids has 1"),
        (IDS, {"keep": 7}, "keep is 7"),
        (IDS, {"keep": [2, -1]}, "keep is -1"),
        (IDS, {"keep": [1, 2, 3]}, "keep 3"),
        (IDS, {"keep": 1.5}, "keep must be"),
        (IDS, {"keep": [1.5, 2]}, "keep must be"),
        (IDS, {"last": 7}, "last is 7"),
        (IDS, {"mask": torch.ones(2, 5)}, "mask needs"),
        (IDS, {"mask": torch.zeros(2, 6)}, "mask needs"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_state(ids, keywords, message):
    model = micro_model("samba-yoco")
    state = model.new_state(2)
    model(IDS, state)
    before = committed(state)
    with pytest.raises(LongreachError, match=message):
        model(ids, state, **keywords)
    assert state.lengths == [6, 6]
    assert all(torch.equal(tensor, before[name]) for name, tensor in committed(state).items())


def test_keep_needs_a_state_and_whole_blocks():
    model = micro_model("diffusion-mamba")
    with pytest.raises(LongreachError, match="needs a state"):
        model(IDS, keep=4)
    with pytest.raises(LongreachError, match="pass keep=4"):
        model(IDS, model.new_state(2))


def test_keep_may_be_a_tensor():
    model = micro_model("mamba2")
    state = model.new_state(2)
    model(IDS, state, keep=torch.tensor(2))
    model(IDS, state, keep=torch.tensor([0, 3]))
    assert state.lengths == [2, 5]


@torch.no_grad()
def test_padding_may_hold_any_id_and_a_row_may_be_all_padding():
    model = micro_model("sambay")
    mask = torch.tensor([[0, 1, 1, 1, 0, 0], [0] * 6]).bool()
    state = model.new_state(2)
    logits = model(IDS.masked_fill(~mask, -100), state, mask=mask)
    assert state.lengths == [3, 0] and not logits[~mask].any()
    following = model(IDS, state)
    torch.testing.assert_close(following[:1], model(torch.cat([IDS[:1, 1:4], IDS[:1]], 1))[:, 3:])
    torch.testing.assert_close(following[1:], model(IDS[1:]))
