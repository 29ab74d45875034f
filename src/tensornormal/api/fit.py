"""Fit a model."""

import warnings
from collections.abc import Sequence
from inspect import signature
from typing import Any

from ..errors import ConvergenceWarning
from ..results.fit import FitRecord
from .fit_request import NOT_CONVERGED_PREFIXES, FitRequest
from .result import Fit


def fit(
    data: Any,
    sample_dim: int | str | None = None,
    mean: Any = "free",
    covariance: Any = "auto",
    rng: Any = 0,
    *,
    scale: float | None = None,
    family: str = "normal",
    df: float | None = None,
    missing: Any = None,
    clusters: Any = None,
    nonseparable: str | Sequence[str] | None = None,
    tol: float = 1e-9,
    max_iter: int = 1000,
) -> Fit:
    """Fit a tensor-normal model by maximum likelihood.

    Args:
        data: A NumPy, masked, Dask, PyTorch or CuPy array, an xarray, pandas or pyttb object, or
            a list of these. NaN marks a missing cell.
        sample_dim: The name or axis of the independent observations. With None the data is one
            tensor.
        mean: "free", "zero", "constant", a known array, or one of `Linear`, `Additive`, `Groups`,
            `Regression`, `CP`, `Tucker` and `External`.
        covariance: One entry for all modes, a list with one for each, or a dict by mode. An entry
            is "auto", "full", "shrunk", "diagonal", "ar1", "exchangeable", "identity", an `AR`,
            a `Matern`, a known matrix, or its diagonal as a vector or a number.
        rng: A seed or a Generator, for the random starts of a low-rank mean.
        scale: The variance that multiplies the factors, if it is known.
        family: "normal", or "t" to weight each observation, so that outliers have little influence.
        df: The degrees of freedom of the t family, if they are known.
        missing: The code or codes that mark missing cells. `[]` declares that there are none.
        clusters: A coordinate name, or one label for each observation. Observations that share a
            label may be dependent, which standard errors, intervals and tests then allow for.
        nonseparable: "nugget", "two_terms", "cell_variance", "core", or a list of them. Each
            extends the covariance beyond one Kronecker product.
        tol: How far the log-likelihood may end below its maximum, per cell.
        max_iter: The maximum number of sweeps over the data.

    Raises:
        InputError: If the data or an option cannot be used.
        IllPosedError: If the model has no usable maximum on this data.
    """
    request = FitRequest.from_arguments(
        data,
        sample_dim,
        mean,
        covariance,
        rng,
        scale=scale,
        family=family,
        df=df,
        missing=missing,
        clusters=clusters,
        nonseparable=nonseparable,
        tol=tol,
        max_iter=max_iter,
    )
    return wrap_fit(request.build_record())


def create_fit_request(*arguments: Any, **options: Any) -> FitRequest:
    """Validate the arguments of `fit`, with its defaults for those that are omitted."""
    bound = signature(fit).bind(*arguments, **options)
    bound.apply_defaults()
    return FitRequest.from_arguments(**bound.arguments)


def build_fit_record(*arguments: Any, **options: Any) -> FitRecord:
    """Run `fit` without its `ConvergenceWarning`, for callers that read `converged`."""
    return create_fit_request(*arguments, **options).build_record()


def wrap_fit(record: FitRecord) -> Fit:
    """Return the fit of a public function, and warn its caller if it has not converged."""
    if not record.converged:
        message = next(note for note in record.notes if note.startswith(NOT_CONVERGED_PREFIXES))
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return Fit(record)
