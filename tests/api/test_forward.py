import pytest
import torch

from longreach import LongreachError, Model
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
        (IDS, {"last": 1.5}, "last is 1.5"),
        (IDS, {"mask": IDS > 0, "cu_seqlens": [0, 12]}, "not both"),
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


def test_an_argument_of_the_wrong_kind_is_named():
    with pytest.raises(LongreachError, match=r"got 'sambay'; use longreach\.preset"):
        Model("sambay")
    with pytest.raises(LongreachError, match=r"tokenizer must be .* got builtins\.str"):
        Model(micro_model("sambay").spec, "gpt2")
    model = micro_model("mamba2")
    with pytest.raises(LongreachError, match="given as mask="):
        model(IDS, torch.ones_like(IDS))
    for size in (0, 1.5):
        with pytest.raises(LongreachError, match="batch_size"):
            model.new_state(size)


@torch.no_grad()
@pytest.mark.parametrize("preset", ["sambay", "cheems"])
def test_70_single_steps_after_a_prefill_of_2_equal_one_pass(preset):
    model, ids = micro_model(preset), torch.randint(256, (1, 72))
    state = model.new_state()
    steps = [model(piece, state) for piece in ids.split([2, *[1] * 70], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), model(ids), atol=1e-4, rtol=0)


@torch.no_grad()
def test_likelihoods_take_texts_or_ids():
    model, ids = micro_model("mamba2"), torch.tensor([*b"The sky"])
    expected = model(ids[None])[0].log_softmax(-1)[range(2, 6), ids[3:]].sum().item()
    scores = model.likelihoods(zip(["The", [*b"The"]], [" sky", [*b" sky"]], strict=True))
    assert [score.log_prob for score in scores] == pytest.approx([expected] * 2, abs=1e-4)
    with pytest.raises(LongreachError, match="list of"):
        model.likelihoods(("ab", "cd"))


def test_a_state_is_saved_and_loaded_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model = micro_model("mamba2")
    model.new_state(3).save("~/state")
    assert (tmp_path / "home" / "state").exists()
    assert model.load_state("~/state").batch_size == 3


def test_parameter_groups_hold_every_weight_once():
    model = micro_model("transformer", parameterization="mup++")
    groups = torch.optim.AdamW(model.parameter_groups(1e-3, 0.1)).param_groups
    assert {id(w) for group in groups for w in group["params"]} == set(map(id, model.parameters()))
    assert [group["weight_decay"] for group in groups] == [0.1, 0]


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
