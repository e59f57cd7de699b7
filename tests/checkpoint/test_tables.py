"""A table's rows, in both directions, against tensors that are rearranged by hand."""

import pytest
import torch
from safetensors.torch import save_file

from longreach import LongreachError
from longreach.checkpoint.table import Shares, Transform, look_up
from longreach.checkpoint.weights import StoredWeights
from longreach.source import open_source
from longreach.spec import Attention, ModelSpec

ATTENTION = Attention(heads=2, kv_heads=1, head_dim=2)
SPEC = ModelSpec.parse({"vocab_size": 5, "width": 4, "blocks": [{"mixer": ATTENTION}]})
ORDER = torch.tensor([1, 2, 3, 0, 4, 5, 6, 7])
ONE_PLUS = Transform(lambda t: t.float() + 1, lambda t: t.float() - 1)
PERMUTE = Transform(lambda t: t[ORDER], lambda t: t[ORDER.argsort()])
TRANSPOSE = Transform(lambda t: t.T, lambda t: t.T)
DOUBLE = Transform(lambda t: t.float() * 2, lambda t: t.float() / 2)
TABLE = [
    ("words.weight", "embedding.weight"),
    ("h.{i}.ln.*", "mixer_norm.*", ONE_PLUS, DOUBLE),
    ("h.{i}.{q,k,v}.*", "attention.in_proj.*", Shares((2, 1, 1)), PERMUTE),
    ("h.{i}.scan.*", "mamba.in_proj.*"),
    ("h.{i}.o.*", "mixer.out_proj.*", TRANSPOSE),
    ("ln.weight", "norm.weight", ONE_PLUS),
    ("vision.*", None),
]


def test_a_table_loads_through_its_transforms_and_exports_back(tmp_path):
    shapes = {"words": (5, 4), "h.0.ln": (4,), "h.0.q": (4, 4), "h.0.k": (2, 4), "h.0.v": (2, 4)}
    shapes |= {"h.0.o": (4, 4), "ln": (4,)}
    t = {name: (0.01 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    stored = {f"{name}.weight": tensor for name, tensor in t.items()}
    unused = {"vision.patches": torch.ones(3, dtype=torch.int8)}
    save_file(stored | unused, tmp_path / "model.safetensors")

    weights = StoredWeights(open_source(tmp_path), SPEC, TABLE)
    ours = dict(weights.stream(torch.device("cpu"), torch.float32))
    expected = {
        "embedding.weight": t["words"],
        "blocks.0.mixer_norm.weight": 2 * (1 + t["h.0.ln"].float()),
        "blocks.0.mixer.in_proj.weight": torch.cat(
            [t["h.0.q"].roll(-1, 0), t["h.0.k"], t["h.0.v"]]
        ),
        "blocks.0.mixer.out_proj.weight": t["h.0.o"].T,
        "norm.weight": 1 + t["ln"].float(),
    }
    torch.testing.assert_close(ours, expected, atol=0, rtol=0, check_dtype=False)
    assert all(tensor.is_contiguous() for tensor in ours.values())

    back = {}
    for name, tensor in ours.items():
        back |= look_up(TABLE, SPEC, name)[0].export(tensor)
    torch.testing.assert_close(back, stored, atol=1e-7, rtol=0, check_dtype=False)


def test_a_tensor_without_a_row_is_named():
    with pytest.raises(LongreachError, match=r"no name for the tensor blocks\.0\.mixer\.sinks"):
        look_up(TABLE, SPEC, "blocks.0.mixer.sinks")
