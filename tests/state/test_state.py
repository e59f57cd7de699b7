import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import _global_optimizer_post_hooks

import longreach
from longreach import LongreachError
from longreach.testing import assert_close
from tests.models import micro_model

SAMPLE = Path(__file__).parents[1] / "samples" / "state-v1"
IDS = torch.randint(256, (2, 80), generator=torch.Generator().manual_seed(0))


def started(model):
    """A state whose sequences have 72 and 4 tokens."""
    state = model.new_state(2)
    model(IDS[:, :72], state, keep=[72, 4], last=0)
    return state


@pytest.mark.parametrize("name", ["sambay", "cheems", "diffusion-hybrid"])
def test_copies_continue_like_the_original_and_apart_from_it(name, tmp_path):
    model = micro_model(name)
    state = started(model)
    state.save(tmp_path / "state")
    copies = [state.fork(), model.load_state(tmp_path / "state")]
    swapped = state.select([1, 0, 1])
    expected = model(IDS[:, 72:], state)
    for copy in copies:
        assert copy.lengths == [72, 4]
        assert torch.equal(model(IDS[:, 72:], copy), expected)
    assert_close(model(IDS[[1, 0, 1], 72:], swapped), expected[[1, 0, 1]], "selected rows")


def test_the_first_format_as_another_process_wrote_it_still_opens():
    model = longreach.load(SAMPLE / "model")
    state = model.load_state(SAMPLE / "state.safetensors")
    expected = model([[1, 2, 3, 4, 5, 6]])[:, 5:]
    assert_close(model([[6]], state), expected, "logits after the saved tokens")


def test_a_state_from_other_weights_is_refused(tmp_path):
    model, path = micro_model("mamba2"), tmp_path / "state"
    state = started(model)
    state.save(path)
    twin = deepcopy(model)
    assert torch.equal(twin(IDS, state, keep=0), model(IDS, state, keep=0))
    with torch.no_grad():
        list(twin.parameters())[-2].view(-1)[5] += 1e-4
    for other, message in [
        (twin, "other weights"),
        (micro_model("mamba"), "another architecture"),
        (deepcopy(model).double(), "dtype|float64"),
    ]:
        with pytest.raises(LongreachError, match=message):
            other.load_state(path)
        with pytest.raises(LongreachError, match=message):
            other(IDS, state)


@pytest.mark.parametrize("fused", [False, True])
def test_a_training_step_outdates_a_state_unless_it_is_empty(fused, tmp_path):
    model = micro_model("mamba2")
    state, empty = started(model), model.new_state(2)
    model(IDS[:, :4]).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1, fused=fused).step()
    with pytest.raises(LongreachError, match="other weights"):
        model(IDS, state)
    with pytest.raises(LongreachError, match="have changed"):
        state.save(tmp_path / "state")
    assert_close(model(IDS, empty), model(IDS), "an empty state")


def test_weights_written_through_data_get_a_state_that_opens(tmp_path):
    model = micro_model("mamba2")
    before = started(model)
    before.save(tmp_path / "before")
    model.network.embedding.weight.data[3, 5] += 1
    started(model).save(tmp_path / "after")
    model.save(tmp_path / "model")
    saved = longreach.load(tmp_path / "model")
    assert saved.load_state(tmp_path / "after").lengths == [72, 4]
    with pytest.raises(LongreachError, match="other weights"):
        model.load_state(tmp_path / "before")
    model.network.norm.weight.data *= 2
    with pytest.raises(LongreachError, match="other weights"):
        model(IDS, before)


def test_a_state_installs_no_hook_on_the_optimisers_of_its_process():
    micro_model("mamba2").new_state()
    assert not _global_optimizer_post_hooks


def test_each_layers_state_has_its_name_and_is_a_copy():
    model = micro_model("samba-yoco")
    state = started(model)
    layers = state.layers(row=1)
    assert [set(layer) for layer in layers] == [set(held) for held in model.spec.storage()]
    assert [len(layer["keys"]) for layer in layers if "keys" in layer][-1] == 4
    alone = model.new_state()
    model(IDS[1:, :4], alone)
    assert_close(layers[0]["ssm"], alone.layers()[0]["ssm"], "the first layer's state")
    layers[0]["ssm"].zero_()
    assert state.layers(1)[0]["ssm"].any()


def test_a_state_that_an_interrupted_call_left_half_advanced_is_refused(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = micro_model("mamba2")
    state = started(model)
    model.network.blocks[1].register_forward_pre_hook(interrupt)
    # The first call writes nothing, so the second may still start.
    for keep in (0, None):
        with pytest.raises(KeyboardInterrupt):
            model(IDS, state, keep)
    for use in (lambda: model(IDS, state), state.fork, lambda: state.save(tmp_path / "state")):
        with pytest.raises(LongreachError, match="interrupted while it advanced"):
            use()


def test_a_damaged_foreign_or_newer_file_is_refused(tmp_path):
    model, path = micro_model("transformer"), tmp_path / "state"
    started(model).save(path)
    data, tensors = path.read_bytes(), {k: v.clone() for k, v in load_file(path).items()}
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["longreach.state"])

    def with_header(**changes):
        save_file(tensors, path, {"longreach.state": json.dumps(header | changes)})

    for spoil, message in [
        (lambda: path.write_bytes(data[:-9]), "cannot read"),
        (lambda: path.write_bytes(b""), "cannot read"),
        (lambda: path.write_bytes(data[:-1] + bytes([data[-1] ^ 1])), "damaged"),
        (lambda: save_file(tensors, path), "not a saved state"),
        (lambda: with_header(version=2, added=1), "version: 2 is newer"),
        (lambda: with_header(lengths=[10**12, 4]), "not those"),
        (path.unlink, "cannot read"),
    ]:
        spoil()
        with pytest.raises(LongreachError, match=message):
            model.load_state(path)


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(LongreachError, match="cannot write"):
        started(micro_model("mamba2")).save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_the_state_of_diffusion_mamba_does_not_grow():
    model = micro_model("diffusion-mamba")
    state, sizes = model.new_state(2), set()
    for ids in (IDS[:, :4], IDS, IDS):
        model(ids, state, last=0)
        sizes.add((state.nbytes, sum(held.nbytes for *_, held in state.cache.named_tensors())))
    assert len(sizes) == 1
