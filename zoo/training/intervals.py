"""95% confidence intervals, over the choice of rows. They say nothing of another seed in training."""

import math
from collections.abc import Callable, Sequence

import numpy as np

Z = 1.959964  # The standard normal has 95% of its mass within this.
RESAMPLES = 1000
Interval = list[float]  # its two ends; none where there is only one row


def share_interval(hits: int, count: int) -> Interval:
    """Wilson's, which does not shrink to nothing where all or none are hits."""
    middle = hits + Z**2 / 2
    half = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4)
    return [max(0.0, (middle - half) / (count + Z**2)), min(1.0, (middle + half) / (count + Z**2))]


def bootstrap_interval(figure: Callable[[np.ndarray], float], count: int) -> Interval:
    """`figure` takes the indices of rows. They are drawn with a fixed seed, so that a result repeats."""
    if count < 2:
        return []
    generator = np.random.default_rng(0)
    found = [figure(generator.integers(count, size=count)) for _ in range(RESAMPLES)]
    return [float(end) for end in np.quantile(found, (0.025, 0.975), method="nearest")]


def ratio_interval(above: Sequence[float], below: Sequence[float] | None = None) -> Interval:
    """Of Σ above / Σ below, with a term of each for each row. Without `below` that is the mean."""
    tops = np.array(above, dtype=float)
    bottoms = np.ones(len(tops)) if below is None else np.array(below, dtype=float)
    return bootstrap_interval(lambda rows: tops[rows].sum() / max(bottoms[rows].sum(), 1), len(tops))
