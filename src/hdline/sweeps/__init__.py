"""Grids of predictions, simulations or tuned optima, and what can be read off them."""

from hdline.sweeps.laws import Frontier, frontier, late_slope

__all__ = ["Frontier", "frontier", "late_slope"]
