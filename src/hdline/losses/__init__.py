"""Losses, and the Gaussian means through which they enter the ODE."""

from hdline.losses.base import AbstractLoss
from hdline.losses.least_squares import LeastSquares
from hdline.losses.logistic import Logistic

__all__ = ["AbstractLoss", "LeastSquares", "Logistic"]
