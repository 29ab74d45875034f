"""Starting points for a CP whose modes have constraints."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..linalg import TINY, Array, sum_squares
from .als import run_als
from .cp import build_compressed_cp_sweep, build_cp_sweep
from .cp_starts import (
    EXTRA_CORE_RANK,
    MAX_UNCOMPRESSED_CELLS,
    SEARCH_TOLERANCE,
    build_convergence_test,
    fit_algebraic_start,
    is_near_global_optimum,
    select_best_start,
)
from .solvers import ModeSolver
from .tucker import compute_leading_subspaces

# The number of starts that are compared. A constraint leaves fewer local optima than plain CP has.
START_COUNT = 8
# The algebraic start is refined briefly without the constraint, since that fit may diverge, and
# then with it.
MAX_UNCONSTRAINED_SWEEPS, MAX_PROJECTED_SWEEPS = 3, 6


def project_components(factors: Sequence[Array], solvers: Sequence[ModeSolver]) -> list[Array]:
    """Return feasible factors, after the changes of sign that retain most of each component."""
    positive, negative = (
        [solver.project(sign * rows) for rows, solver in zip(factors, solvers, strict=True)]
        for sign in (1, -1)
    )
    losses = np.array(
        [
            [_compute_loss(rows, kept), _compute_loss(-rows, negated)]
            for rows, kept, negated in zip(factors, positive, negative, strict=True)
        ]
    )
    is_negated = losses[:, 1] < losses[:, 0]
    # A component keeps its own sign only if an even number of its rows is negated.
    cheapest_modes = abs(losses[:, 1] - losses[:, 0]).argmin(axis=0)
    is_negated[cheapest_modes, range(len(cheapest_modes))] ^= is_negated.sum(axis=0) % 2 == 1
    return [*map(np.where, is_negated[..., None], negative, positive, strict=True)]


def _compute_loss(rows: Array, projected: Array) -> Array:
    """Return the fraction of each row's energy by which its projection differs from it."""
    return sum_squares(rows - projected, 1) / (sum_squares(rows, 1) + TINY)


def initialize_constrained_cp(
    tensor: Array, rank: int, solvers: Sequence[ModeSolver], rng: np.random.Generator
) -> list[Array]:
    """Return a fit from the algebraic start or, if another optimum may exist, the best of several.

    A large tensor is replaced by its Tucker approximation.
    """
    total, core, sweep = sum_squares(tensor), tensor, build_cp_sweep(tensor, solvers)
    bases: list[Array] = []
    if tensor.size > MAX_UNCOMPRESSED_CELLS:
        bases, core = compute_leading_subspaces(
            tensor, [rank] * tensor.ndim, rng, extra_rank=EXTRA_CORE_RANK
        )
        sweep = build_compressed_cp_sweep(core, bases, solvers)
    starts = [
        solver.project(rng.standard_normal((START_COUNT, rank, size)))
        for size, solver in zip(tensor.shape, solvers, strict=True)
    ]
    with suppress(np.linalg.LinAlgError):
        factors = fit_algebraic_start(core, rank, rng, MAX_UNCONSTRAINED_SWEEPS).factors
        for mode, basis in enumerate(bases):
            factors[mode] = factors[mode] @ basis
        is_done = build_convergence_test(SEARCH_TOLERANCE, total)
        state = run_als(sweep, project_components(factors, solvers), is_done, MAX_PROJECTED_SWEEPS)
        if is_near_global_optimum(state, total):
            return state.factors
        for start, rows in zip(starts, state.factors, strict=True):
            start[0] = rows
    return select_best_start(sweep, starts, total)
