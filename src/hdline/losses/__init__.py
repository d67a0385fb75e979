"""Losses, and the Gaussian means through which they enter the ODE."""

from hdline.losses.base import AbstractLoss
from hdline.losses.custom import CustomLoss
from hdline.losses.huber import Huber
from hdline.losses.least_squares import LeastSquares
from hdline.losses.logistic import Logistic
from hdline.losses.phase_retrieval import PhaseRetrieval

__all__ = ["AbstractLoss", "CustomLoss", "Huber", "LeastSquares", "Logistic", "PhaseRetrieval"]
