"""Gauss rules: for a discrete measure, and composite ones for an interval."""

from typing import Any

import numpy as np

_BREAKDOWN = 1e-13


def gauss_rule(points: np.ndarray, vectors: np.ndarray, order: int) -> tuple[np.ndarray, ...]:
    """Replace vectors on many points by vectors on a few nodes, by block Lanczos.

    `vectors` has one row per vector. For any two rows u and v, the result keeps Σ p(x) u v for
    every polynomial p of degree below 2·order. With one row, the square roots of some weights,
    the nodes and the squares of the new row are that measure's Gauss rule.
    """
    centre, radius = (points.max() + points.min()) / 2, np.ptp(points) / 2
    scaled = (points - centre) / (radius or 1.0)
    basis = np.empty((order * len(vectors), len(points)))
    size, block = 0, [row / norm for row in vectors if (norm := np.linalg.norm(row)) > 0]
    for _ in range(order):
        first = size
        for vector in block:
            for _ in range(2):  # One pass of Gram–Schmidt loses orthogonality near breakdown.
                vector = vector - (basis[:size] @ vector) @ basis[:size]
            if (norm := np.linalg.norm(vector)) > _BREAKDOWN:
                basis[size] = vector / norm
                size += 1
        block = scaled * basis[first:size]
    basis = basis[:size]
    nodes, rotation = np.linalg.eigh((basis * scaled) @ basis.T)
    nodes = np.clip(centre + radius * nodes, points.min(), points.max())
    return nodes, (vectors @ basis.T) @ rotation


def legendre_panels(edges: Any, order: int) -> tuple[Any, Any]:
    """Nodes and weights of a Gauss–Legendre rule on each panel along the last axis of `edges`."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    left, width = edges[..., :-1, None], (edges[..., 1:] - edges[..., :-1])[..., None]
    shape = (*edges.shape[:-1], -1)
    return (left + width * ((nodes + 1) / 2)).reshape(shape), (width * (weights / 2)).reshape(shape)
