"""The scaling law L = A·F^(−b) + C, for loss L after F training operations.

For a fixed b the law is linear in A and C, so least squares is a search over b alone, which needs
no starting guess. Standard errors come from the Jacobian at the optimum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longreach.errors import LongreachError
from longreach.evals.statistics import Estimate

_EXPONENTS = np.geomspace(1e-3, 3.0, 200)


@dataclass(frozen=True)
class ScalingLaw:
    scale: Estimate
    exponent: Estimate
    floor: Estimate

    def as_json(self) -> dict[str, object]:
        return {"A": self.scale.as_json(), "b": self.exponent.as_json(), "C": self.floor.as_json()}


def fit_scaling_law(flops: Sequence[float], losses: Sequence[float]) -> ScalingLaw:
    """Fit one loss per size. Three sizes fix the law exactly, so errors need a fourth.

    Give the mean over seeds: seeds of one size share the law's misfit, and as separate points
    they would shrink the errors without cause.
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
    if height <= 0 or not _EXPONENTS[1] < exponent < _EXPONENTS[-2]:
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
