"""Every tile that the delta rule can pick, since a miscompiled one gives wrong gradients and no
error."""

from itertools import product

import pytest
import torch

from longreach.ops.backend import forced
from longreach.ops.scans.delta import _FUSED_NORM_TOKENS, DeltaRule
from longreach.spec import GatedDeltaNet
from longreach.state import Sequences
from longreach.testing import assert_close
from tests.layers import test_fused_steps as fused_steps
from tests.ops.cards import CARDS
from tests.ops.delta_cases import (
    check_block_states,
    check_delta_rule,
    delta_inputs,
    extreme_decays,
    nearly_equal_keys,
    typed,
)
from tests.ops.scan_cases import TOLERANCE, assert_matches_float64, results

cards = pytest.importorskip("longreach.ops.gpu.cards", reason="needs Triton")
tiling = pytest.importorskip("longreach.ops.scans.delta.tiling")

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
LONG = 200  # More chunks than a walk fetches ahead.
# Key heads, value heads and their widths, as in published models.
PUBLISHED = [(2, 2, 128, 128), (1, 3, 128, 128), (2, 2, 96, 192), (1, 1, 256, 512)]


def covering_cases():
    """Of all that decides a tile, only the cases that give some kernel a new one, since each
    takes seconds to compile. `work` is a block size, or else the longest sequence."""
    kinds = [("busy", LONG), ("idle", LONG), *product(["blocks", "idle"], [64, 32, 16])]
    seen = set()
    for name, dtype, K, V, (kind, work) in product(
        CARDS, TOLERANCE, [128, 256, 64], [128, 64], kinds
    ):
        card = cards.Card(*CARDS[name])
        rows = tiling.chunk_rows(dtype, K, work, card)
        walks = {"busy": card.multiprocessors, "blocks": 2, "idle": 2 * (work > rows)}[kind]
        chosen = tiling.tiling(dtype, K, V, rows, walks, kind == "blocks", card)
        tiles = {(n, dtype, rows, *tile.options(K, V).values()) for n, tile in enumerate(chosen)}
        if tiles - seen:
            seen |= tiles
            yield name, dtype, K, V, kind, work


def check(lengths, sizes, device, dtype=torch.bfloat16):
    check_delta_rule(delta_inputs(lengths, *sizes), lengths, device, dtype)


@pytest.mark.parametrize(
    ("tiles_of_each_card", "dtype", "K", "V", "kind", "work"),
    list(covering_cases()),
    indirect=["tiles_of_each_card"],
    ids=str,
)
def test_every_tile(tiles_of_each_card, kernel_device, dtype, K, V, kind, work):
    card = cards.card(kernel_device)
    with cards.pretending(card._replace(multiprocessors=1) if kind == "busy" else card):
        if kind == "blocks":
            check_block_states([1, 0, 4], work, kernel_device, dtype, key_dim=K, value_dim=V)
        else:
            check([1, min(63, work - 1), 0, work], (1, 2, K, V), kernel_device, dtype)


def covering_steps():
    """A cached step for each tile. Wider heads only add programs, and no card has its own tiles."""
    seen = set()
    for dtype, tokens, whole_head, K, V in product(
        fused_steps.TOLERANCE, [1, 16, 32, 64], [False, True], [128, 64], [128, 64, 32, 16]
    ):
        options = tiling.step_options(dtype, K, V, tokens, whole_head)
        tile = dtype, whole_head, *options.values()
        if tile not in seen and (tokens <= _FUSED_NORM_TOKENS or not whole_head):
            seen.add(tile)
            yield dtype, tokens, whole_head, K, V


@pytest.mark.parametrize(("dtype", "tokens", "whole_head", "K", "V"), [*covering_steps()], ids=str)
def test_every_tile_of_a_cached_step(kernel_device, dtype, tokens, whole_head, K, V):
    mixer = GatedDeltaNet(heads=2, key_heads=1, key_dim=K, value_dim=V, gate_first=not whole_head)
    case = mixer, 1, (tokens, 0, 1), (max(1, tokens - 3), 0, 0)
    fused_steps.check(case, kernel_device, dtype, fused_steps.TOLERANCE[dtype])


@pytest.mark.parametrize("with_state", [True, False], ids=["forward", "reverse"])
def test_noised_blocks_which_leave_no_state(kernel_device, with_state):
    def outputs(q, k, v, g, beta, state=None):
        return DeltaRule().outputs((q, k, v, g, beta), state, Sequences.equal(3, 32, v.device))

    inputs = typed(delta_inputs([32] * 3, 1, 2, 128, 128), torch.bfloat16)
    if not with_state:
        del inputs["state"]
    assert_matches_float64(outputs, inputs, kernel_device, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("sizes", [*PUBLISHED, (2, 6, 20, 44), (1, 2, 16, 16)], ids=str)
def test_published_and_odd_heads(kernel_device, sizes):
    check([5, 130], sizes, kernel_device)


@pytest.mark.parametrize("size", [4, 96])
def test_blocks_that_do_not_fill_their_tiles(kernel_device, size):
    check_block_states([1, 0, 3], size, kernel_device, torch.bfloat16, key_dim=128, value_dim=128)


@every_type
def test_extreme_decays(kernel_device, dtype):
    inputs = extreme_decays(130, key_dim=128, value_dim=128)
    check_delta_rule(inputs, [130], kernel_device, dtype)


@pytest.mark.parametrize("beta", [0.9, 1.9, 1.999])
def test_nearly_equal_keys_cost_bf16_little_more_than_rounding_its_inputs(kernel_device, beta):
    """Near β = 2 the rule hardly damps a change, so even exact arithmetic on bf16 inputs is off."""
    exact = nearly_equal_keys(200, beta, key_dim=128, value_dim=128)
    rounded = typed(exact, torch.bfloat16)
    actual = results(_scan([200]), {name: t.to(kernel_device) for name, t in rounded.items()})
    with forced("reference"):
        true, expected = (
            results(_scan([200]), {name: t.double() for name, t in inputs.items()})
            for inputs in (exact, rounded)
        )
    for name, tensor in expected.items():
        inherent = ((true[name] - tensor).norm() / tensor.norm()).item()
        assert_close(actual[name], tensor, name, TOLERANCE[torch.bfloat16] + 3 * inherent)


def _scan(lengths):
    def scan(q, k, v, g, beta, state=None):
        run = DeltaRule().outputs if state is None else DeltaRule().scan
        return run((q, k, v, g, beta), state, Sequences.of_lengths(lengths, v.device))

    return scan


@pytest.mark.parametrize(
    ("lengths", "key_heads", "with_state"),
    [([1024] * 8, 16, True), ([4096], 16, True), ([1024] * 8, 16, False), ([1024] * 8, 8, False)],
    ids=["batch", "one sequence", "training", "training with shared keys"],
)
def test_a_full_card_is_right_and_repeats_bit_for_bit(lengths, key_heads, with_state):
    """Tiles that are fetched ahead can race with products, and only a busy card would show it."""
    inputs = typed(delta_inputs(lengths, key_heads, 16, 128, 128), torch.bfloat16)
    inputs = {name: t.cuda() for name, t in inputs.items() if with_state or name != "state"}
    expected = results(_scan(lengths), {name: t.double() for name, t in inputs.items()})
    first, second = (results(_scan(lengths), inputs) for _ in range(2))
    for name, tensor in expected.items():
        assert_close(first[name], tensor, name, TOLERANCE[torch.bfloat16])
        assert torch.equal(first[name], second[name])
