"""Bootstrap confidence intervals. Entire scenes are resampled, as their windows share frames."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
QUANTILES = (0.025, 0.975)


@lru_cache(maxsize=1)  # each protocol and each compared result needs the same draws
def sample_scene_counts(scene_count: int) -> NDArray[np.float64]:
    """Return (RESAMPLES, scene_count) draws per scene, the same for every method and run."""
    probabilities = np.full(scene_count, 1 / scene_count)
    return np.random.default_rng(0).multinomial(scene_count, probabilities, RESAMPLES).astype(float)


def compute_interval(fractions: NDArray[np.float64], scene_count: int) -> list[float] | None:
    """Return the 95 % interval in percent of (RESAMPLES,) scores, or None for a single scene."""
    defined = fractions[~np.isnan(fractions)]
    return (
        (100 * np.quantile(defined, QUANTILES)).tolist()
        if scene_count > 1 and len(defined)
        else None
    )


def compute_difference_interval(
    difference: float, resampled_differences: NDArray[np.float64], scene_weights: NDArray
) -> tuple[float, float] | None:
    """Return the 95 % interval of a paired difference in percent, if two scenes have weight.

    This is Student's t interval with the bootstrap's standard error. Percentiles would be too
    narrow when few scenes determine a score, as in a small split or for a rare class.

    Args:
        resampled_differences: (RESAMPLES,) values, with the same draws for both methods.
        scene_weights: the influence of each scene, which gives Kish's effective sample size.
    """
    from scipy.special import stdtrit  # slow to import, and scoring does not need it

    defined = resampled_differences[~np.isnan(resampled_differences)]
    if np.count_nonzero(scene_weights) < 2 or len(defined) < 2:
        return None
    weights = scene_weights / scene_weights.sum()
    sample_size = max(1 / np.square(weights).sum(), 2)
    # The bootstrap's variance is too small by the factor (n - 1) / n.
    standard_error = defined.std(ddof=1) * np.sqrt(sample_size / (sample_size - 1))
    margin = float(stdtrit(sample_size - 1, QUANTILES[1]) * standard_error)
    return max(difference - margin, -100.0), min(difference + margin, 100.0)
