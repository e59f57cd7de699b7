"""Means, differences and scaling laws, with standard errors and Student's 95% intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import atan, cos, floor, pi, sin, sqrt, tan
from statistics import fmean, stdev, variance

import numpy as np

from longreach.errors import LongreachError

CONFIDENCE = 0.95
_EXPONENTS = np.geomspace(1e-3, 3.0, 200)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < √freedom · tan(angle)), by the finite series that whole degrees of freedom allow."""
    odd = freedom % 2
    term, total = cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / pi * (angle + sin(angle) * total) if odd else sin(angle) * total


@cache
def critical_t(freedom: int) -> float:
    """How many standard errors a 95% interval reaches to either side."""
    low, high = 0.0, pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_mass(middle, freedom) < CONFIDENCE else (low, middle)
    return sqrt(freedom) * tan(low)


@dataclass(frozen=True)
class Estimate:
    """A value and its standard error, which a single observation cannot give."""

    mean: float
    stderr: float | None = None
    freedom: int = 0

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.stderr is None:
            return None
        reach = critical_t(self.freedom) * self.stderr
        return self.mean - reach, self.mean + reach

    @property
    def p_value(self) -> float | None:
        """The two-sided probability of so large a value, if the true one is zero."""
        if self.stderr is None:
            return None
        if self.stderr == 0:
            return float(self.mean == 0)
        angle = atan(abs(self.mean) / self.stderr / sqrt(self.freedom))
        return max(0.0, 1 - _central_mass(angle, self.freedom))

    def scaled(self, factor: float) -> "Estimate":
        stderr = None if self.stderr is None else self.stderr * abs(factor)
        return Estimate(self.mean * factor, stderr, self.freedom)

    def as_json(self) -> dict[str, object]:
        return {"mean": self.mean, "stderr": self.stderr, "interval": self.interval}


def flat_json(**estimates: Estimate) -> dict[str, float | None]:
    """Each mean under its name, and its standard error under `name_stderr`."""
    means = {name: estimate.mean for name, estimate in estimates.items()}
    return means | {f"{name}_stderr": estimate.stderr for name, estimate in estimates.items()}


def mean(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0])
    return Estimate(fmean(values), stdev(values) / sqrt(len(values)), len(values) - 1)


def ratio(totals: Sequence[float], counts: Sequence[float]) -> Estimate:
    """Σ totals / Σ counts, over independent clusters such as windows of text.

    Tokens of one window are correlated, so an error taken over tokens would be too small.
    """
    value = sum(totals) / sum(counts)
    residuals = mean([total - value * count for total, count in zip(totals, counts, strict=True)])
    return Estimate(value, residuals.scaled(1 / fmean(counts)).stderr, residuals.freedom)


def difference(first: Mapping[int, float], second: Mapping[int, float]) -> tuple[Estimate, bool]:
    """First minus second, from values by seed, and whether it could be paired.

    Runs with one seed saw the same data in the same order, so pairing cancels what that order
    contributes. Other sets of seeds get Welch's interval.
    """
    if first.keys() == second.keys():
        return mean([first[seed] - second[seed] for seed in first]), True
    groups = [list(first.values()), list(second.values())]
    gap = fmean(groups[0]) - fmean(groups[1])
    if min(map(len, groups)) < 2:
        return Estimate(gap), False
    shares = [(variance(group) / len(group), len(group) - 1) for group in groups]
    total = sum(share for share, _ in shares)
    freedom = total**2 / sum(share**2 / n for share, n in shares) if total else 1
    return Estimate(gap, sqrt(total), max(1, floor(freedom))), False


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjustment of p-values for having looked at all of them."""
    adjusted, worst = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        worst = adjusted[index] = min(1.0, max(worst, (len(p_values) - rank) * p_values[index]))
    return adjusted


@dataclass(frozen=True)
class ScalingLaw:
    """L = A·F^(−b) + C, for loss L after F training operations."""

    scale: Estimate
    exponent: Estimate
    floor: Estimate

    def as_json(self) -> dict[str, object]:
        return {"A": self.scale.as_json(), "b": self.exponent.as_json(), "C": self.floor.as_json()}


def fit_scaling_law(flops: Sequence[float], losses: Sequence[float]) -> ScalingLaw:
    """Fit one loss per size. Three sizes fix the law exactly, so errors need a fourth.

    Give the mean over seeds: seeds of one size share the law's misfit, and as separate points
    they would shrink the errors without cause.

    For a fixed b the law is linear in A and C, so least squares is a search over b alone, which
    needs no starting guess. Standard errors come from the Jacobian at the optimum.
    """
    compute, loss = np.asarray(flops, float), np.asarray(losses, float)
    if len(set(flops)) < 3:
        raise LongreachError(f"a scaling law needs at least 3 sizes, got {len(set(flops))}")
    if not (np.isfinite(loss).all() and np.isfinite(compute).all() and (compute > 0).all()):
        raise LongreachError("a scaling law needs finite losses and positive operation counts")
    # Relative to the geometric mean, the columns of the design have like magnitudes.
    centre = np.log(compute).mean()
    offsets = np.log(compute) - centre

    def solve(exponent: float) -> tuple[float, np.ndarray]:
        design = np.stack([np.exp(-exponent * offsets), np.ones_like(offsets)], axis=1)
        weights = np.linalg.lstsq(design, loss, rcond=None)[0]
        return float(np.square(design @ weights - loss).sum()), weights

    grid = _EXPONENTS
    for _ in range(6):
        best = int(np.argmin([solve(exponent)[0] for exponent in grid]))
        exponent = float(grid[best])
        grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 41)
    squares, (height, floor) = solve(exponent)
    # Level losses leave a height of rounding errors, with either sign.
    if height <= 1e-9 * np.abs(loss).max() or not _EXPONENTS[1] < exponent < _EXPONENTS[-2]:
        raise LongreachError("the losses do not fall and flatten with compute as a power law does")

    scale = float(height * np.exp(exponent * centre))
    values, freedom = [scale, exponent, float(floor)], len(loss) - 3
    if freedom == 0:
        return ScalingLaw(*map(Estimate, values))
    term = height * np.exp(-exponent * offsets)
    by_log_scale_exponent_floor = np.stack([term, -term * np.log(compute), np.ones_like(term)], 1)
    spread = np.linalg.norm(np.linalg.pinv(by_log_scale_exponent_floor), axis=1)
    errors = spread * np.sqrt(squares / freedom) * [scale, 1, 1]
    return ScalingLaw(
        *(Estimate(v, float(e), freedom) for v, e in zip(values, errors, strict=True))
    )
