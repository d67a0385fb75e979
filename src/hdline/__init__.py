"""Predict how an optimiser will train, without running it."""

# Lazy, so that the command can configure JAX, or print its help, before JAX loads.
lazy from hdline import plot, problems, schedules, sweeps, theory
lazy from hdline.losses import (
    AbstractLoss,
    CustomLoss,
    Huber,
    LeastSquares,
    Logistic,
    PhaseRetrieval,
)
lazy from hdline.losses.law import Gaussian
lazy from hdline.optimisers import SGD, AbstractOptimiser, Dana, Ema, ScheduleFree, TailAverage
lazy from hdline.optimisers.training import reported_params, to_optax
lazy from hdline.prediction.predict import predict
lazy from hdline.problems import DataProblem, Problem
lazy from hdline.problems.observables import Observables
lazy from hdline.results import Curve, Status
lazy from hdline.rules import (
    AbstractRule,
    AbstractSchedule,
    AdaGradNorm,
    Constant,
    DAdaptation,
    DoG,
    LineSearch,
    Polyak,
    RMSpropNorm,
    Schedule,
)
lazy from hdline.sgd.simulate import simulate
lazy from hdline.support.checks import parameter
lazy from hdline.sweeps.sweep import sweep
lazy from hdline.tuning.result import Tuned
lazy from hdline.tuning.tune import tune

__all__ = [
    "SGD",
    "AbstractLoss",
    "AbstractOptimiser",
    "AbstractRule",
    "AbstractSchedule",
    "AdaGradNorm",
    "Constant",
    "Curve",
    "CustomLoss",
    "DAdaptation",
    "Dana",
    "DataProblem",
    "DoG",
    "Ema",
    "Gaussian",
    "Huber",
    "LeastSquares",
    "LineSearch",
    "Logistic",
    "Observables",
    "PhaseRetrieval",
    "Polyak",
    "Problem",
    "RMSpropNorm",
    "Schedule",
    "ScheduleFree",
    "Status",
    "TailAverage",
    "Tuned",
    "parameter",
    "plot",
    "predict",
    "problems",
    "reported_params",
    "schedules",
    "simulate",
    "sweep",
    "sweeps",
    "theory",
    "to_optax",
    "tune",
]
