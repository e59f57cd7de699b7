import numpy as np
import pytest

from longreach.errors import LongreachError
from longreach.evals.compare.results import ACCURACY
from longreach.evals.statistics import critical_t, difference, fit_scaling_law, holm, mean, ratio

stats = pytest.importorskip("scipy.stats")

FIRST, SECOND = [2.31, 2.28, 2.35, 2.30], [2.27, 2.26, 2.29, 2.29]


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 7, 30, 501])
def test_critical_values_are_students(freedom):
    assert critical_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom))


def test_equal_seeds_give_the_paired_test():
    gap, paired = difference(dict(enumerate(FIRST)), dict(reversed(list(enumerate(SECOND)))))
    expected = stats.ttest_rel(FIRST, SECOND)
    assert paired
    assert gap.p_value == pytest.approx(expected.pvalue)
    assert gap.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_other_seeds_give_welchs_test():
    gap, paired = difference(dict(enumerate(FIRST)), dict(enumerate(SECOND[:3], 10)))
    expected = stats.ttest_ind(FIRST, SECOND[:3], equal_var=False)
    assert not paired
    assert gap.mean / gap.stderr == pytest.approx(expected.statistic)
    assert gap.freedom == int(expected.df)


def test_one_observation_claims_no_error():
    assert (mean([3.0]).interval, ratio([6.0], [2]).stderr) == (None, None)
    assert difference({0: 1.0}, {0: 2.0})[0].p_value is None


def test_a_ratios_error_matches_its_spread_over_repeats():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 100, (2000, 40))
    totals = counts * rng.normal(3, 0.5, counts.shape)
    estimates = [ratio(t.tolist(), c.tolist()) for t, c in zip(totals[:100], counts, strict=False)]
    spread = (totals.sum(1) / counts.sum(1)).std()
    assert np.mean([e.stderr for e in estimates]) == pytest.approx(spread, rel=0.07)


def test_holm_steps_down_and_stays_ordered():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


# The SambaY paper's losses at depths 8 to 24 (microsoft/ArchScale), then A, b, C and C's error.
PUBLISHED = {
    "transformer sp": ([2.6746, 2.2836, 2.0831, 1.9454, 1.8360], 239.90, 0.115, 1.11, 0.13),
    "transformer mup": ([2.5972, 2.2647, 2.0682, 1.9263, 1.8252], 54.54, 0.076, 0.64, 0.08),
    "transformer mup++": ([2.5621, 2.2440, 2.0505, 1.9164, 1.8172], 49.64, 0.074, 0.64, 0.01),
    "samba-yoco": ([2.5014, 2.2040, 2.0213, 1.8957, 1.7993], 40.57, 0.070, 0.61, 0.03),
    "sambay": ([2.5051, 2.2073, 2.0227, 1.8963, 1.7999], 39.79, 0.069, 0.58, 0.03),
}
FLOPS = [6 * (237_568 * d**3) * (100e9 * (d / 16) ** 3) for d in (8, 12, 16, 20, 24)]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_scaling_fit_finds_the_published_laws(name):
    losses, scale, exponent, floor, floor_error = PUBLISHED[name]
    law = fit_scaling_law(FLOPS, losses)
    assert law.scale.mean == pytest.approx(scale, rel=1e-3)
    assert law.exponent.mean == pytest.approx(exponent, abs=5e-4)
    assert (law.floor.mean, law.floor.stderr) == pytest.approx((floor, floor_error), abs=5e-3)


def test_three_sizes_fix_a_law_but_not_its_error():
    law = fit_scaling_law([1e9, 1e10, 1e12], [40 * f**-0.2 + 1.5 for f in (1e9, 1e10, 1e12)])
    assert (law.scale.mean, law.exponent.mean, law.floor.mean) == pytest.approx((40, 0.2, 1.5))
    assert law.floor.stderr is None


@pytest.mark.parametrize(
    "losses", [[2.0, 2.1, 2.2, 2.3, 2.4], [3.0, 2.99, 2.9, 2.5, 1.5], [2.0] * 5]
)
def test_losses_that_follow_no_power_law_are_not_fitted(losses):
    with pytest.raises(LongreachError, match="power law"):
        fit_scaling_law(FLOPS, losses)


def test_a_shown_interval_stops_where_accuracy_does():
    seeds = mean([1.0, 1.0, 0.334])
    assert seeds.interval == pytest.approx((-0.177, 1.733), abs=1e-3)
    assert ACCURACY.interval(seeds) == "0.0 to 100.0"
    assert ACCURACY.gap_interval(seeds.scaled(-1), "+") == "-100.0 to +17.7"
