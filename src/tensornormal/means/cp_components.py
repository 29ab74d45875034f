"""Resolve the order, the signs and the rotation of CP components, and list them as parameters."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from ..components import LOG_LINK, Link, Parameter
from ..linalg import Array
from .factorization import normalize_rows
from .low_rank import compute_hosvd, compute_signs
from .results import CPModel, MeanModel

# A loading is an entry of a unit vector, so its interval lies within [-1, 1].
LOADING_LINK = Link(np.asarray, partial(np.clip, min=-1, max=1))


def compute_weights(factors: list[Array]) -> Array:
    return prod(np.hypot.reduce(factor, axis=-1) for factor in factors)


def match_components(factors: list[Array], reference: list[Array]) -> list[Array]:
    """Return `factors`, which may be a batch, in the order and with the signs of `reference`."""
    from scipy.optimize import linear_sum_assignment

    cosines = [
        normalize_rows(expected) @ normalize_rows(rows).mT
        for expected, rows in zip(reference, factors, strict=True)
    ]
    congruences: Array = np.nan_to_num(abs(np.prod(np.broadcast_arrays(*cosines), axis=0)))
    orders = np.empty((*congruences.shape[:-1], 1), int)
    for index in np.ndindex(congruences.shape[:-2]):
        orders[index][:, 0] = linear_sum_assignment(congruences[index], maximize=True)[1]
    matched = []
    for rows, expected in zip(factors, reference, strict=True):
        rows = np.take_along_axis(rows[(None,) * (orders.ndim - rows.ndim)], orders, -2)
        is_negated = np.vecdot(rows, normalize_rows(expected)) < 0
        matched.append(np.where(is_negated[..., None], -rows, rows))
    return matched


def move_signs(units: list[Array], target_mode: int) -> list[Array]:
    """Return the same components with non-negative sums in every mode but `target_mode`."""
    signs = [compute_signs(unit) for unit in units]
    signs[target_mode] = prod(signs) * signs[target_mode]
    return [unit * sign for unit, sign in zip(units, signs, strict=True)]


def rotate_matrix_components(weights: Array, units: list[Array]) -> tuple[Array, list[Array]]:
    """Return the singular values and vectors of a matrix, whose components are not unique.

    The components of any other tensor are returned unchanged.
    """
    long_modes = [mode for mode, unit in enumerate(units) if unit.shape[1] > 1]
    if len(long_modes) != 2:
        return weights, units
    signs = np.prod([unit[:, 0] for unit in units if unit.shape[1] == 1], axis=0)
    core, (left, right) = compute_hosvd(
        np.diag(weights * signs), [units[mode] for mode in long_modes]
    )
    rotated = [np.ones_like(unit) for unit in units]
    rotated[long_modes[0]] = left * np.where(core.diagonal() < 0, -1, 1)[:, None]
    rotated[long_modes[1]] = right
    return abs(core.diagonal()), rotated


def list_component_parameters(
    reference: list[Array], result: MeanModel | None, refits: list[Array] | None
) -> Iterator[Parameter]:
    """Yield the weights and loadings of `refits` or else of `reference`, in the latter's order.

    The loadings have the signs and the NaN of `result`.
    """
    factors = reference if refits is None else match_components(refits, reference)
    components, weights = range(len(reference[0])), abs(compute_weights(factors))
    yield Parameter(
        "weight",
        np.where(weights > 0, weights, np.nan),  # a constraint can remove a component
        LOG_LINK,
        columns=components,
        is_error_proportional_to_scale=True,
        is_bias_corrected=False,
    )
    for mode, rows in enumerate(factors):
        loadings, size = normalize_rows(rows), rows.shape[-1]
        if isinstance(result, CPModel):
            displayed = np.asarray(result.factors[mode]).T
            cosines = np.nansum(displayed * normalize_rows(reference[mode]), axis=1)
            loadings = np.where(np.isnan(displayed), np.nan, loadings * np.sign(cosines)[:, None])
        yield Parameter(
            "loading",
            loadings.reshape(*loadings.shape[:-2], -1),
            LOADING_LINK,
            mode=mode,
            rows=[*range(size)] * len(components),
            columns=np.repeat(components, size).tolist(),
            is_error_proportional_to_scale=True,
            is_bias_corrected=False,
        )
