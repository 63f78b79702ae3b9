"""Figures come with 95% intervals, which cover the choice of text and not of the training seed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

Estimate = dict[str, float]  # value, low, high


def _of_mean(samples: Tensor, figure: Callable[[NDArray[Any]], float]) -> Estimate:
    """Estimate a figure of the mean row, by resampling the rows."""
    rows = samples.double().cpu().numpy()
    low = high = value = float(figure(rows.mean(0)))
    if len(rows) > 1:
        low, high = stats.bootstrap(
            (np.arange(len(rows)),),
            lambda chosen: figure(rows[chosen].mean(0)),
            n_resamples=500,
            method="percentile",
            rng=0,
        ).confidence_interval
    return {"value": value, "low": float(low), "high": float(high)}


def mean(samples: Tensor) -> Estimate:
    return _of_mean(samples, float)


def heads_holding_most(effects: Tensor) -> Estimate:
    """Count how few heads hold 90% of the summed size of the effects, from (samples, heads)."""

    def count(means: NDArray[Any]) -> float:
        sizes = np.sort(abs(means))[::-1]
        return float((sizes.cumsum() - sizes < 0.9 * sizes.sum()).sum())

    return _of_mean(effects, count)


def share(hits: Tensor) -> Estimate:
    """Estimate a share, with Wilson's interval, which also holds where there is no hit."""
    test = stats.binomtest(int(hits.sum()), len(hits))
    low, high = test.proportion_ci(method="wilson")
    return {"value": float(test.statistic), "low": float(low), "high": float(high)}
