import weakref

import pytest
import torch

import longreach
from longreach import LongreachError
from longreach.interop.export import export, plan_export
from longreach.interop.loading import open_model
from tests.interop.checkpoints import edit_config
from tests.models import micro_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("format", ["wrapper", "jamba"])
def test_a_stream_gives_each_weight_once_and_keeps_none(format, tmp_path, monkeypatch):
    model = micro_model("jamba", experts=3)
    plan = plan_export(model.spec, format)
    export(model.network, model.tokenizer, tmp_path, plan, shard_bytes=10_000)
    monkeypatch.setattr("longreach.checkpoint.memory.free_bytes", lambda device: 0)
    with pytest.raises(LongreachError, match="too large"):
        longreach.load(tmp_path)

    expected, seen = model.network.state_dict(), []
    with torch.inference_mode():
        for name, tensor in open_model(tmp_path)[0].stream(CPU, torch.bfloat16):
            assert torch.equal(tensor, expected.pop(name).bfloat16())
            assert not tensor.is_inference()
            assert all(earlier() is None for earlier in seen)
            seen.append(weakref.ref(tensor))
    assert not expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"num_experts": 4}, "experts.3.* missing"), ({"num_experts": 10**9}, "nearly all")],
)
def test_a_mismatch_is_refused_before_the_stream_starts(changes, cause, tmp_path):
    model = micro_model("jamba", experts=3)
    export(model.network, model.tokenizer, tmp_path, plan_export(model.spec))
    edit_config(tmp_path, **changes)
    weights, _ = open_model(tmp_path)
    with pytest.raises(LongreachError, match=cause):
        weights.stream(CPU, torch.float32)
