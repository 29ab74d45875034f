"""Fit a model to data: choose the procedure, run it, and describe the result."""

from dataclasses import replace

import numpy as np

from ..means.base import Mean
from .joint_fit import Estimate, fit_jointly
from .optimizer import OptimizerOptions, Status
from .problem import Problem
from .reweighting import exclude_gross_outliers
from .specification import ModelSpec
from .support.restriction import check_known_support
from .two_stage import fit_in_two_stages


def fit_model(
    problem: Problem,
    mean: Mean,
    spec: ModelSpec,
    options: OptimizerOptions,
    rng: np.random.Generator,
) -> Estimate:
    """Fit a model to `problem`, which holds the data.

    `mean` is an approximate least-squares estimate. Of a low-rank mean, only the ranks are used.
    To refit the result to other data, call `repeat_fit`.
    """
    procedure = fit_in_two_stages if mean.has_loadings and spec.auto_modes else fit_jointly
    estimate = procedure(problem, mean, spec, options, rng)
    model = check_known_support(problem, estimate.optimum.model, spec)
    optimum = estimate.optimum._replace(model=model)
    if not estimate.is_exact:
        optimum = exclude_gross_outliers(problem, optimum, options)
    covariance = model.first_stage.covariance
    is_diverging = optimum.status == Status.STOPPED and model.mean.is_diverging(covariance)
    if is_diverging or model.mean.has_diverged(covariance):
        optimum = optimum._replace(remaining_gain=np.inf, status=Status.STOPPED)
    notes = estimate.notes + model.mean.describe_degeneracy(covariance) + problem.list_notes(model)
    return replace(estimate, optimum=optimum, notes=notes)
