"""The factorization of a model, and refits of it to a subset of the samples."""

from dataclasses import replace

import numpy as np

from ..covariance.factors.base import Factor
from ..covariance.factors.known_diagonal import build_known_diagonal
from ..data.frame import Frame
from ..errors import IllPosedError, InputError
from ..estimation.model import DegenerateError, Model
from ..estimation.optimizer import OptimizationResult, OptimizerOptions
from ..estimation.problem import create_problem
from ..estimation.reweighting import repeat_fit
from ..linalg import Array
from ..means.external import ExternalMean
from ..means.factorization import Factorization, build_factorization
from ..means.results import CPModel, ResultContext, TuckerModel
from ..naming import AxisNames


def extract_factorization(model: Model, observed_mask: Array) -> Factorization | None:
    """Return the components of the mean as `Fit.mean_model` reports them; None without any."""
    mean, covariance = model.mean, model.covariance
    if not mean.has_loadings:
        return mean.factorization if isinstance(mean, ExternalMean) else None
    result = mean.build_result(
        ResultContext(covariance, observed_mask, Frame(covariance.shape), (), np.False_, np.asarray)
    )
    assert isinstance(result, CPModel | TuckerModel)
    core = result.weights if isinstance(result, CPModel) else result.core
    return build_factorization(core, [columns.T for columns in result.factors])


def find_usable_samples(data: Array, axis: int) -> Array:
    """Return the indices of the slices along `axis` that have an observed, nonzero cell."""
    other_axes = tuple(other for other in range(data.ndim) if other != axis)
    return np.flatnonzero(((data > 0) | (data < 0)).any(axis=other_axes))


def refit_subset(
    data: Array,
    model: Model,
    axis: int,
    indices: Array,
    options: OptimizerOptions,
    rng: np.random.Generator | None = None,
) -> OptimizationResult | None:
    """Refit the first stage of a CP or Tucker `model` to some slices of stacked `data`.

    The result is None if the likelihood has no maximum.

    Args:
        indices: The sorted indices of the slices along `axis`.
        rng: If given, the mean starts from a search on the subset, which ignores its parameters.
    """
    problem, model = create_problem(data.take(indices, axis)), model.first_stage
    if axis:
        mode, covariance = axis - 1, model.covariance.approximate_separably()
        parameters = [*model.mean.get_parameters()]
        position = mode - len(covariance.shape)  # the factors are the last parameters
        parameters[position] = parameters[position][:, indices]
        model = replace(
            model,
            mean=model.mean.with_parameters(parameters),
            covariance=covariance.with_factor(
                mode, _select_slices(covariance.factors[mode], indices)
            ),
        )
    try:
        if rng is not None:
            model = replace(model, mean=problem.initialize_mean(model.mean, model.covariance, rng))
        optimum = repeat_fit(problem, model, options)
    except DegenerateError, IllPosedError, InputError, np.linalg.LinAlgError:
        return None
    return None if optimum.failure else optimum


def _select_slices(factor: Factor, indices: Array) -> Factor:
    """Return the same structure on `indices` if it extends to them, and else the variances."""
    return factor.extend_to(indices) or build_known_diagonal(
        factor.compute_variances()[indices], 0, AxisNames()
    )
