"""Every tile that the delta rule can pick, since a miscompiled one gives wrong gradients and no
error."""

import pytest
import torch

from longreach.ops.backend import forced
from longreach.ops.scans.delta import DeltaRule
from longreach.state import Sequences
from longreach.testing import assert_close
from tests.ops.cards import on_every_card
from tests.ops.delta_cases import (
    check_block_states,
    check_delta_rule,
    delta_inputs,
    extreme_decays,
    nearly_equal_keys,
    typed,
)
from tests.ops.scan_cases import TOLERANCE, results

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
every_key_tile = pytest.mark.parametrize("key_dim", [16, 128, 256])
every_value_tile = pytest.mark.parametrize("value_dim", [16, 128])
LENGTHS = [1, 63, 0, 200]  # The last has more chunks than a walk fetches ahead.
# Key heads, value heads and their widths, as in published models.
PUBLISHED = [(2, 2, 128, 128), (1, 3, 128, 128), (2, 2, 96, 192), (1, 1, 256, 512)]


def check(lengths, sizes, device, dtype=torch.bfloat16):
    check_delta_rule(delta_inputs(lengths, *sizes), lengths, device, dtype)


@on_every_card
@every_key_tile
@every_value_tile
def test_every_tile_in_bf16(kernel_device, key_dim, value_dim):
    check(LENGTHS, (1, 2, key_dim, value_dim), kernel_device)


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("key_dim", [64, 128])
def test_the_tiles_of_a_busy_card(kernel_device, key_heads, key_dim):
    from longreach.ops.gpu.cards import card, pretending

    with pretending(card(kernel_device)._replace(multiprocessors=1)):
        check(LENGTHS, (key_heads, 2, key_dim, 128), kernel_device)


@pytest.mark.parametrize("longest", [16, 32, 64])
def test_sequences_of_one_chunk(kernel_device, longest):
    check([3, 0, longest], (1, 2, 128, 128), kernel_device)


@pytest.mark.slow
@every_key_tile
@every_value_tile
@pytest.mark.parametrize("longest", [16, 32, 64])
def test_every_tile_of_shorter_chunks(kernel_device, key_dim, value_dim, longest):
    check([3, 0, longest], (1, 2, key_dim, value_dim), kernel_device)
    sizes = {"key_dim": key_dim, "value_dim": value_dim}
    check_block_states([1, 3], longest, kernel_device, torch.bfloat16, **sizes)


# These types have the same tiles on every card.
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@every_key_tile
@pytest.mark.parametrize("lengths", [[1, 0, 70], [3, 16]], ids=str)
def test_every_tile_in_the_other_types(kernel_device, key_dim, lengths, dtype):
    check(lengths, (1, 2, key_dim, 64), kernel_device, dtype)


@pytest.mark.parametrize("sizes", [*PUBLISHED, (2, 6, 20, 44)], ids=str)
def test_published_and_odd_heads(kernel_device, sizes):
    check([5, 130], sizes, kernel_device)


@on_every_card
@pytest.mark.parametrize("size", [4, 32, 64, 96])
def test_block_states(kernel_device, size):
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
    def scan(q, k, v, g, beta, state):
        return DeltaRule().scan((q, k, v, g, beta), state, Sequences.of_lengths(lengths, v.device))

    return scan


@pytest.mark.parametrize("lengths", [[1024] * 8, [4096]], ids=["batch", "one sequence"])
def test_a_full_card_is_right_and_repeats_bit_for_bit(lengths):
    """Tiles that are fetched ahead can race with products, and only a busy card would show it."""
    inputs = typed(delta_inputs(lengths, 16, 16, 128, 128), torch.bfloat16)
    inputs = {name: tensor.cuda() for name, tensor in inputs.items()}
    expected = results(_scan(lengths), {name: t.double() for name, t in inputs.items()})
    first, second = (results(_scan(lengths), inputs) for _ in range(2))
    for name, tensor in expected.items():
        assert_close(first[name], tensor, name, TOLERANCE[torch.bfloat16])
        assert torch.equal(first[name], second[name])
