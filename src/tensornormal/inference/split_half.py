"""Split samples into halves, and fit the components to each half independently."""

from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np

from ..data.stack import Stack
from ..errors import InputError
from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions, Status
from ..linalg import Array
from ..means.external import ExternalMean, align_factorization, wrap_refit_function
from ..means.factorization import Factorization
from .subsets import extract_factorization, refit_subset

# Congruences need only a few digits.
REFIT_OPTIONS = OptimizerOptions(tol=1e-7, max_iter=200)

Split = tuple[Array, Array]


def draw_splits(groups: list[Array], count: int, rng: np.random.Generator) -> list[Split]:
    """Return `count` distinct splits of the `groups` of indices, or all if there are no more."""
    size, is_even = len(groups) // 2, len(groups) % 2 == 0

    def identify_split(chosen: frozenset[int]) -> frozenset[int]:
        """Return the same half for a split and for its mirror image."""
        return frozenset(range(len(groups))) - chosen if is_even and 0 not in chosen else chosen

    halves: dict[frozenset[int], None] = {}
    if comb(len(groups), size) // (1 + is_even) <= count:
        subsets = map(frozenset, combinations(range(len(groups)), size))
        halves = dict.fromkeys(map(identify_split, subsets))
    else:
        while len(halves) < count:
            halves[identify_split(frozenset(rng.permutation(len(groups))[:size].tolist()))] = None
    indices = np.concat(groups)
    firsts = (np.sort(np.concat([groups[index] for index in half])) for half in halves)
    return [(first, np.setdiff1d(indices, first)) for first in firsts]


def fit_half(
    data: Stack, model: Model, axis: int, indices: Array, rng: np.random.Generator
) -> tuple[Factorization | None, bool]:
    """Return the components of the slices at `indices`, if any, and whether they converged."""
    if isinstance(model.mean, ExternalMean):
        return _call_refit_function(model.mean, _select_slices(data, axis, indices)), True
    if not (optimum := refit_subset(data.values, model, axis, indices, REFIT_OPTIONS, rng)):
        return None, False
    factorization = extract_factorization(optimum.model, ~np.isnan(data.values.take(indices, axis)))
    has_diverged = optimum.model.mean.has_diverged(optimum.model.covariance)
    return factorization, optimum.status == Status.CONVERGED and not has_diverged


def _select_slices(data: Stack, axis: int, indices: Array) -> Stack:
    frame_axis = data.mode_axes[axis - 1] if axis else data.sample_axes[0]
    frame, shape = data.frame, [*data.frame.shape]
    shape[frame_axis] = len(indices)
    coords = frame.coords
    if frame.is_labeled:
        coords = coords.isel({frame.dims[frame_axis]: indices}, missing_dims="ignore")
    frame = replace(frame, shape=tuple(shape), coords=coords)
    return replace(data, values=data.values.take(indices, axis), frame=frame)


def _call_refit_function(mean: ExternalMean, half: Stack) -> Factorization:
    if mean.refit_function is None:
        raise InputError(
            "Split-half validation of an external decomposition needs its refit function. Pass "
            "tn.External(decomposition, refit=...), or tn.load(path, refit=...)."
        )
    refit_function = wrap_refit_function(mean.refit_function.function, half)
    try:
        result = refit_function.decompose_values(half.values)
    except Exception as error:  # the user's function can raise anything
        raise InputError(
            f"For half of the samples, refit raised {type(error).__name__}: {error}. It must "
            "accept data with fewer samples."
        ) from error
    factorization = align_factorization(result.factorization, result.tensor, half)
    expected = mean.factorization
    if not (factorization and expected and factorization.core.shape == expected.core.shape):
        raise InputError(
            f"For half of the samples, refit returned a result of the form {result.name!r}, but "
            f"the mean is {mean.name!r}. Return a decomposition of the same form and ranks."
        )
    return factorization
