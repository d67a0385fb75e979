"""Means and standard errors over runs that arrive in waves."""

import jax
import numpy as np

from hdline.ode.doubt import deepest_fall
from hdline.results import Readings


class Tally:
    """Every wave has as many runs. Later ones may cover only the first save steps."""

    def __init__(self, first: Readings) -> None:
        self._runs, saves = first.risk.shape[:2]
        self.waves = np.zeros(saves)
        """How many have reached each save step."""
        # Sums are taken about the first wave's mean, so that a small spread keeps its digits.
        self._origins = jax.tree.map(lambda x: np.nan_to_num(x.mean(axis=0), posinf=0), first)
        self._sums, self._squares = (jax.tree.map(np.zeros_like, self._origins) for _ in range(2))
        self.add(first)

    def add(self, wave: Readings) -> None:
        reached = slice(wave.risk.shape[1])
        self.waves[reached] += 1
        parts = map(jax.tree.leaves, (wave, self._origins, self._sums, self._squares))
        for values, origins, sums, squares in zip(*parts, strict=True):
            sums[reached] += np.sum(values - origins[reached], axis=0)
            squares[reached] += np.sum((values - origins[reached]) ** 2, axis=0)

    @property
    def mean(self) -> Readings:
        return jax.tree.map(lambda o, sums: o + self._per_run(sums), self._origins, self._sums)

    @property
    def error(self) -> Readings:
        def of(sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
            variance = np.maximum(self._per_run(squares) - self._per_run(sums) ** 2, 0)
            return np.sqrt(variance.T / (self._runs * self.waves - 1)).T

        return jax.tree.map(of, self._sums, self._squares)

    def relative_error(self) -> np.ndarray:
        """That of the excess risk. It is zero below the depth at which accuracy is claimed."""
        excess = self.mean.excess_risk
        return np.where(excess > deepest_fall() * excess[0], self.error.excess_risk / excess, 0)

    def _per_run(self, sums: np.ndarray) -> np.ndarray:
        return (sums.T / (self._runs * self.waves)).T
