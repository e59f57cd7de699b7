import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longreach.ops.attention import KeyValues, attend
from longreach.ops.attention.visibility import tile_map, visibility
from longreach.ops.backend import forced
from longreach.state import Sequences, Step
from longreach.testing import assert_close
from tests.ops.cards import on_every_card
from tests.ops.scan_cases import TOLERANCE, assert_matches_float64


def attention(q, k, v, lengths, window=None, block=1, streams=1, sinks=0):
    layout = Step.whole if streams == 1 else Step.clean_and_noised
    step = layout(Sequences.of_lengths(lengths, q.device), sum(lengths), block)
    return attend(q, KeyValues(k, v, window, sinks=sinks), step, None, 0.25)


def heads(tokens, dtype=torch.float32, width=16):
    counts = {"q": 4, "k": 2, "v": 2}
    return {name: torch.randn(tokens, count, width).to(dtype) for name, count in counts.items()}


@pytest.mark.parametrize(
    ("window", "block", "sinks", "seen_by_token_5"),
    [
        (None, 1, 0, [0, 1, 2, 3, 4, 5]),
        (3, 1, 0, [3, 4, 5]),
        (1, 1, 0, [5]),
        (3, 4, 0, [2, 3, 4, 5, 6, 7]),
        (2, 1, 2, [0, 1, 4, 5]),
        (2, 1, 8, [0, 1, 2, 3, 4, 5]),
        (2, 4, 1, [0, 3, 4, 5, 6, 7]),
    ],
)
def test_a_query_sees_its_block_its_window_and_the_sinks(window, block, sinks, seen_by_token_5):
    zeros, marks = torch.zeros(9, 1, 9), torch.eye(9)[:, None]
    with forced("reference"):
        weights = attention(zeros, zeros, marks, [9], window, block, sinks=sinks)[5, 0]
    expected = torch.eye(9)[seen_by_token_5].mean(0)
    assert_close(weights, expected, "weights")


LAYOUTS = [
    {"lengths": [300, 300]},
    {"lengths": [1, 400, 199]},
    {"lengths": [1, 400, 199], "window": 150},
    {"lengths": [599, 1], "block": 4},
    {"lengths": [20, 280], "block": 4, "streams": 2},
    {"lengths": [2, 400, 198], "window": 150, "sinks": 3},
    {"lengths": [250, 350], "window": 7, "sinks": 140},
    {"lengths": [300, 300], "window": 296, "sinks": 3},
    {"lengths": [20, 280], "block": 4, "streams": 2, "window": 30, "sinks": 5},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_masks_over_several_tiles_match_float64(layout):
    assert_matches_float64(attention, heads(600), "cpu", TOLERANCE[torch.float32], **layout)


@pytest.mark.parametrize(
    ("layout", "shapes"),
    [
        ({"lengths": [1, 200], "window": 190}, [(1, 16)] * 3),
        ({"lengths": [3, 137], "window": 5}, [(2, 12), (1, 12), (1, 12)]),
        ({"lengths": [8, 28], "block": 4, "streams": 2}, [(4, 16), (2, 16), (1, 32)]),
        ({"lengths": [62, 140], "window": 5, "sinks": 4}, [(1, 16)] * 3),
        ({"lengths": [8, 28], "block": 4, "streams": 2, "window": 5, "sinks": 2}, [(1, 256)] * 3),
    ],
    ids=["wide", "narrow", "differential heads in two streams", "sinks", "sinks in two streams"],
)
def test_the_flash_kernels_match_float64(layout, shapes, kernel_device):
    tokens = sum(layout["lengths"]) * layout.get("streams", 1)
    inputs = {name: torch.randn(tokens, *shape) for name, shape in zip("qkv", shapes, strict=True)}
    assert_matches_float64(attention, inputs, kernel_device, TOLERANCE[torch.float32], **layout)


@pytest.mark.gpu
@on_every_card
@pytest.mark.parametrize(
    ("dtype", "width", "value_width"),
    [
        (torch.bfloat16, 128, 128),
        (torch.bfloat16, 64, 128),
        (torch.float16, 32, 32),
        (torch.bfloat16, 128, 256),
        (torch.bfloat16, 256, 256),
        (torch.float32, 64, 64),
        (torch.float32, 128, 256),
    ],
    ids=str,
)
def test_every_flash_tile_is_right_on_the_gpu(dtype, width, value_width):
    inputs = heads(600, dtype, width) | {"v": torch.randn(600, 2, value_width).to(dtype)}
    for layout in LAYOUTS:
        assert_matches_float64(attention, inputs, "cuda", TOLERANCE[dtype], **layout)


@pytest.mark.gpu
def test_a_card_without_fused_attention_takes_the_math_backend():
    """No fused kernel takes bf16 before Ampere. On any card, none takes a strided last axis."""
    inputs = {name: t.cuda().bfloat16().mT.contiguous().mT for name, t in heads(60).items()}
    with forced("portable"):
        actual = attention(**inputs, lengths=[60])
    expected = attention(**{name: t.cpu().double() for name, t in inputs.items()}, lengths=[60])
    assert_close(actual, expected, "attention", TOLERANCE[torch.bfloat16])


def test_sinks_add_one_tile_to_what_a_window_visits():
    step = Step.whole(Sequences.of_lengths([2000, 2096], "cpu"), 4096)
    plain, sunk = (tile_map(visibility(step, None, 128, n), 4096, 64)[0] for n in (0, 4))
    assert (sunk.sum(1) - plain.sum(1)).max() == 1


@pytest.mark.parametrize(
    "layout", [{}, {"window": 64}, {"window": 64, "sinks": 4}, {"block": 32}], ids=str
)
def test_nothing_as_large_as_length_squared_is_made_or_kept(layout):
    length, made, kept = 4096, [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            made.extend(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))
            return result

    inputs = {name: tensor.requires_grad_() for name, tensor in heads(length, width=4).items()}
    saving = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), id)
    with Sizes(), saving:
        attention(**inputs, lengths=[length], **layout)
    assert max(made) <= length**2 / 16
    assert sum(kept) <= length**2 / 8
