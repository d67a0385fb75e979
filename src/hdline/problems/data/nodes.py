"""A table's modes as the ODE follows them: those with nearly equal eigenvalues move as one."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from hdline.problems.compression import USUAL_SIZE, pad
from hdline.problems.data.basis import Basis, Quadratic
from hdline.problems.data.moments import FourthMoments
from hdline.problems.modes import Modes, join, merge
from hdline.support.checks import as_floats


class HeldOut(NamedTuple):
    """The held-out risk is that of the mean iterate, plus ½ Σ λ_i·exposure_i·Var(X_i).

    The quadratic's variable is the share of each node's initial error that training has removed.
    """

    of_mean: Quadratic
    exposure: Any


class Nodes(NamedTuple):
    modes: Modes
    moments: FourthMoments | None
    held_out: HeldOut | None
    places: Any
    """For each of the basis's modes, the node along its bin's error, and the one across it.

    A bin with no teacher across its error has only the first, which is then named twice.
    """


def nodes_of(
    basis: Basis, moments: FourthMoments | None, held_out: Quadratic | None, compress: bool
) -> Nodes:
    lam, error = basis.eigenvalues, basis.error
    bins = _bins(lam) if compress else np.arange(len(lam))
    members = sparse.csr_array((np.ones(len(lam)), (np.arange(len(lam)), bins)))
    # Placing each node at its error's centre keeps both the initial risk and the distance.
    mass = np.sum(error**2, axis=1)
    mass = np.where((mass @ members)[bins] > 0, mass, 1)
    centres = (mass * lam) @ members / (mass @ members)
    first = basis._replace(eigenvalues=centres[bins]).modes()
    count = len(centres)
    own = np.append(0, 1 + bins.repeat(error.shape[1]))
    along, across = merge(first, np.searchsorted(own, np.arange(count + 1)))
    modes = pad(join([along, across.take(is_across := across.teacher != 0)]))
    places = np.stack([own, np.where(is_across[own], count + np.cumsum(is_across)[own], own)])

    def totals(values: np.ndarray) -> np.ndarray:
        """Sums along the last axis, with zero for the null space and the padding."""
        widths = [(0, 0)] * (values.ndim - 1) + [(1, len(modes.error) - count - 1)]
        return np.pad(values @ members, widths)

    def means(values: np.ndarray) -> np.ndarray:
        return totals(values / np.bincount(bins)[bins])

    binned = test = None
    if moments is not None:
        binned = moments._replace(
            forcing=means(moments.forcing), shared=means(moments.shared), own=means(moments.own)
        ).as_spline()
    if held_out is not None:
        initial, slope, curvature = held_out
        slope = -totals(np.sum(slope * error, axis=1))
        of_mean = Quadratic(initial, slope, totals(totals(curvature * (error @ error.T)).T))
        test = HeldOut(of_mean, means(np.diag(curvature) / lam))
    modes, binned, test = jax.tree.map(as_floats, (modes, binned, test))
    return Nodes(modes, binned, test, places.astype(np.int32))


def _bins(eigenvalues: np.ndarray) -> np.ndarray:
    """Each eigenvalue's bin, on the finest grid in log λ that leaves few enough bins in use."""
    if len(eigenvalues) < USUAL_SIZE:
        return np.arange(len(eigenvalues))
    depth, width = np.log(eigenvalues / eigenvalues[-1]), 1e-4
    while (bins := np.unique(np.ceil(depth / width), return_inverse=True)[1])[-1] >= USUAL_SIZE - 1:
        width *= 1.05
    return bins
