"""Starting points for CP."""

from collections.abc import Callable
from contextlib import suppress
from math import prod

import numpy as np

from ..linalg import TINY, Array, sum_squares, unfold_axis
from .als import ALSState, Sweep, run_als
from .cp import build_cp_sweep, rescale_factors
from .solvers import ModeSolver
from .tucker import (
    build_tucker_sweep,
    compute_leading_rows,
    compute_leading_subspaces,
    project_modes,
    restore_core,
)

# The number of starts that are compared, because CP has local optima.
START_COUNT = 12
# A tensor with fewer cells is searched directly, without compression to a core.
MAX_UNCOMPRESSED_CELLS = 5000
# Sweeps converge slowly if the congruence matrix has an eigenvalue below this.
COLLINEARITY_THRESHOLD = 0.5
# The core has this many dimensions more than the rank, to retain weak components.
EXTRA_CORE_RANK = 2
# Tolerances relative to the residual's energy: to compare starts, to treat two as the same optimum,
# and to refine the best on the core, where sweeps are cheap.
SEARCH_TOLERANCE, TIE_TOLERANCE, CORE_TOLERANCE = 1e-5, 1e-3, 1e-7
# The residual's energy is a difference, so below this fraction of the total it is round-off.
ENERGY_RESOLUTION = 1e-14
# Limits on the cost of a start, which the caller refines.
MAX_ALGEBRAIC_SWEEPS, MAX_SEARCH_SWEEPS, MAX_CORE_SWEEPS = 50, 200, 300


def initialize_cp(tensor: Array, rank: int, rng: np.random.Generator) -> list[Array]:
    """Return the best of several starts, found on a compressed core if the tensor is large."""
    if tensor.size <= MAX_UNCOMPRESSED_CELLS:
        return _run_multistart(tensor, rank, rng)
    bases, core = compute_leading_subspaces(
        tensor, [rank] * tensor.ndim, rng, extra_rank=EXTRA_CORE_RANK
    )
    factors = _run_multistart(core, rank, rng)
    congruences: Array = prod(rows @ rows.T / np.vecdot(rows, rows).clip(TINY) for rows in factors)
    has_valid_tucker_ranks = all(size**2 <= core.size for size in core.shape)
    if (
        has_valid_tucker_ranks
        and np.linalg.eigvals(congruences).real.min() < COLLINEARITY_THRESHOLD
    ):
        # Many sweeps are needed. With refined subspaces, most of them can run on the core.
        (*refined_bases, unfolded), explained, _ = build_tucker_sweep(tensor, tensor.ndim)(bases)
        start = [
            rows @ old @ new.T for rows, old, new in zip(factors, bases, refined_bases, strict=True)
        ]
        bases, core = refined_bases, restore_core(unfolded, explained, core.shape)
        factors = run_als(
            build_cp_sweep(core, [ModeSolver()] * core.ndim),
            start,
            build_convergence_test(CORE_TOLERANCE, explained),
            MAX_CORE_SWEEPS,
        ).factors
    return [rows @ basis for rows, basis in zip(factors, bases, strict=True)]


def bound_lower_rank_distances(factors: list[Array]) -> Array:
    """Return the squared distance of each mode's unfolding to a matrix of lower rank.

    Each is a lower bound for the tensor, which components that cancel each other cannot inflate.
    """
    grams = [rows @ rows.T for rows in rescale_factors(factors, for_sweeps=False)]
    other_grams: list[Array] = [
        prod(grams[:index] + grams[index + 1 :]) for index in range(len(grams))
    ]
    return np.linalg.eigvals(np.matmul(grams, other_grams)).real.min(axis=-1)


def build_convergence_test(tolerance: float, total: float) -> Callable[[ALSState], Array]:
    """Return a test that the remaining gain is at most `tolerance` times the residual energy."""
    return lambda state: (
        state.remaining_improvement
        <= tolerance * np.maximum(total - state.explained, ENERGY_RESOLUTION * total)
    )


def is_near_global_optimum(state: ALSState, total: float) -> bool:
    """No other optimum can be better if the residual is smaller than every component."""
    return bool(bound_lower_rank_distances(state.factors).max() > total - state.explained)


def fit_algebraic_start(
    tensor: Array, rank: int, rng: np.random.Generator, max_sweeps: int
) -> ALSState:
    """Sweep from the algebraic start, without constraints. Raise `LinAlgError` if there is none."""
    return run_als(
        build_cp_sweep(tensor, [ModeSolver()] * tensor.ndim),
        _compute_algebraic_start(tensor, rank, rng),
        build_convergence_test(SEARCH_TOLERANCE, sum_squares(tensor)),
        max_sweeps,
    )


def _run_multistart(tensor: Array, rank: int, rng: np.random.Generator) -> list[Array]:
    total = sum_squares(tensor)
    starts = [rng.standard_normal((START_COUNT, rank, size)) for size in tensor.shape]
    with suppress(np.linalg.LinAlgError):
        algebraic_fit = fit_algebraic_start(tensor, rank, rng, MAX_ALGEBRAIC_SWEEPS)
        if is_near_global_optimum(algebraic_fit, total):
            return algebraic_fit.factors
        for start, factor in zip(starts, algebraic_fit.factors, strict=True):
            start[0] = factor
    return select_best_start(build_cp_sweep(tensor, [ModeSolver()] * tensor.ndim), starts, total)


def select_best_start(sweep: Sweep, starts: list[Array], total: float) -> list[Array]:
    """Sweep a batch of `starts` on a tensor with the sum of squares `total`; return the best."""

    def has_converged_leader(state: ALSState) -> bool:
        second, first = np.argsort(state.explained)[-2:]
        is_converged = build_convergence_test(SEARCH_TOLERANCE, total)(state)
        is_tie = state.explained[first] - state.explained[second] <= TIE_TOLERANCE * (
            total - state.explained[first]
        )
        return bool(is_converged[first] and (is_tie or is_converged.mean() > 0.5))

    state = run_als(sweep, starts, has_converged_leader, MAX_SEARCH_SWEEPS)
    return [factor[state.explained.argmax()] for factor in state.factors]


def _compute_algebraic_start(tensor: Array, rank: int, rng: np.random.Generator) -> list[Array]:
    """Return factors that are exact without noise, from the eigenvectors of a pair of slices."""
    order = tensor.ndim
    pair = sorted(np.argsort(tensor.shape)[-2:])
    if min(tensor.shape[mode] for mode in pair) < rank or tensor.size < 2 * prod(
        tensor.shape[mode] for mode in pair
    ):
        raise np.linalg.LinAlgError("there is no pair of slices of this rank")
    bases = [compute_leading_rows(unfold_axis(tensor, axis), rank) for axis in range(-order, 0)]
    core = np.moveaxis(project_modes(tensor, bases, pair), pair, (0, 1))
    slices = core.reshape(rank * rank, -1)
    leading = compute_leading_rows(slices.T, rank)
    # The first slice is the best conditioned; a random second one separates the components.
    first, second = (
        slices @ weights for weights in (leading[0], rng.standard_normal(len(leading)) @ leading)
    )
    values, vectors = np.linalg.eig(
        second.reshape(rank, rank) @ np.linalg.inv(first.reshape(rank, rank))
    )
    columns = np.where(values.imag < 0, vectors.imag, vectors.real)
    remainder = np.linalg.solve(columns, core.reshape(rank, -1)).reshape(core.shape)
    units = [
        compute_leading_rows(unfold_axis(remainder, axis, 1), 1)[:, 0]
        for axis in range(1 - order, 0)
    ]
    factors = units[1:]
    factors.insert(pair[0], columns.T @ bases[pair[0]])
    factors.insert(pair[1], units[0] @ bases[pair[1]])
    return factors
