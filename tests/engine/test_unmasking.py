import pytest
import torch

from longreach.engine.decoders import quota, reveal


@pytest.mark.parametrize(
    ("masked", "steps", "quotas"),
    [(32, 16, [2] * 16), (32, 5, [7, 7, 6, 6, 6]), (3, 5, [1, 1, 1, 0, 0]), (9, 1, [9])],
)
def test_the_quota_spreads_the_masked_places_over_the_steps(masked, steps, quotas):
    assert [quota(masked, steps, step) for step in range(steps)] == quotas


def test_each_row_follows_its_own_settings():
    masked = torch.tensor([False, True, True, True, True]).expand(6, 5)
    score = torch.tensor([1.0, 0.2, 0.95, 0.5, 0.95]).expand(6, 5)
    quotas = torch.tensor([0, 1, 2, 9, 1, 1])
    thresholds = torch.tensor([torch.inf] * 4 + [0.5, 0.99])
    places = [row.nonzero().flatten().tolist() for row in reveal(masked, score, quotas, thresholds)]
    assert places == [[], [2], [2, 4], [1, 2, 3, 4], [2, 3, 4], [2]]


def test_a_block_of_nans_still_advances():
    masked, score = torch.tensor([[False, True, True]]), torch.full((1, 3), torch.nan)
    revealed = reveal(masked, score, torch.tensor([1]), torch.tensor([0.9]))
    assert revealed.tolist() == [[False, True, False]]
