"""Choose each mode's structure by a criterion, one mode at a time given the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, log, prod

from ..covariance.base import SeparableCovariance
from ..covariance.factors.base import Factor
from ..linalg import Array, add_lists, compute_gram, compute_gram_root, reduce_blocks
from .criteria import Criterion
from .model import Model

# A limit on the sweeps over the modes, in case the selection cycles.
MAX_SWEEPS = 8
# The residual is processed in blocks of at least this many cells, to amortize the cost per block.
BLOCK_CELLS = 1 << 22
# A root of the Gram matrix replaces the fibers if that is cheaper: with more than this many fibers
# per slice, on a mode below this size.
MIN_COMPRESSION_RATIO, MAX_COMPRESSED_SIZE = 4, 500
# Losses that differ by less than this per cell are tied.
LOSS_TOLERANCE = 1e-9
# A factor with local updates gets up to this many, until one gains less than this many nats.
MAX_LOCAL_UPDATES, LOCAL_UPDATE_TOLERANCE = 20, 1.0


def select_structures(
    residual: Array,
    model: Model,
    candidates: Mapping[int, Sequence[Factor]],
    criterion: Criterion,
    cell_count: int,
    is_near_optimum: bool,
) -> Model:
    """Return `model` with the best candidate structures, each fitted to `residual`.

    Args:
        candidates: For each mode that is to be updated, an initial factor of each structure.
        cell_count: The number of cells that the criterion counts.
        is_near_optimum: Whether `model` is near its maximum, so that one sweep can confirm it.
    """
    for sweep in range(MAX_SWEEPS):
        previous_names = list_structure_names(model)
        for mode, factors in candidates.items():
            model = replace(
                model,
                covariance=_select_factor(residual, model, mode, factors, criterion, cell_count),
            )
        if (sweep or is_near_optimum) and list_structure_names(model) == previous_names:
            break
    return model


def list_structure_names(model: Model) -> list[str]:
    return [factor.name for factor in model.covariance.separable_part.factors]


def _select_factor(
    residual: Array,
    model: Model,
    mode: int,
    factors: Sequence[Factor],
    criterion: Criterion,
    cell_count: int,
) -> SeparableCovariance:
    covariance = model.covariance.require_separable("The selection of structures")
    axis, rank = covariance.get_axis(mode), covariance.ranks[mode]
    fiber_count = residual.shape[0] * covariance.rank / rank

    def compute_block_statistics(
        factors: Sequence[Factor], block: Array, rows: slice
    ) -> list[Array]:
        fibers, fiber_axis = covariance.whiten(block, skip=mode), axis
        size = covariance.shape[mode]
        is_compressible = MIN_COMPRESSION_RATIO * size < prod(fibers.shape) / size
        if len(factors) > 1 and is_compressible and size < MAX_COMPRESSED_SIZE:
            # The root has fewer fibers and the same scatter.
            fibers, fiber_axis = compute_gram_root(compute_gram(fibers, axis)), -2
        return [
            initial_factor.compute_statistic(
                initial_factor.whiten(fibers, fiber_axis) if initial_factor.is_dense else fibers,
                fiber_axis,
            )
            for initial_factor in factors
        ]

    def compute_statistics(factors: Sequence[Factor]) -> list[Array]:
        compute_block = partial(compute_block_statistics, factors)
        sums = reduce_blocks(compute_block, add_lists, residual, BLOCK_CELLS, on_device=True)
        return [total / fiber_count for total in sums]

    def approach_maximum(factor: Factor) -> Factor:
        for _ in range(MAX_LOCAL_UPDATES if factor.has_local_update else 0):
            update = factor.update_parameters(compute_statistics([factor])[0], model.free_scale)
            factor = update.factor
            if not update.gain * cell_count > LOCAL_UPDATE_TOLERANCE:
                break
        return factor

    factors = [*map(approach_maximum, factors)]
    statistics = compute_statistics(factors)
    best_covariance, lowest_loss = covariance, inf
    for initial_factor, statistic in zip(factors, statistics, strict=True):
        factor, mean_square, _, is_valid = initial_factor.update_parameters(
            statistic, model.free_scale
        )
        if not (is_valid and mean_square > 0):
            continue  # this structure has no maximum here
        residual_term = log(mean_square) if model.free_scale else mean_square
        scale = covariance.scale * (mean_square if model.free_scale else 1)
        candidate = covariance.with_factor(mode, factor).with_scale(scale)
        loss = cell_count * (factor.log_det / rank + residual_term)
        loss += criterion.compute_penalty(replace(model, covariance=candidate), cell_count)
        # Structures can coincide, as on a mode of size 2; then the earlier one is kept.
        if loss < lowest_loss - LOSS_TOLERANCE * cell_count:
            best_covariance, lowest_loss = candidate, loss
    return best_covariance
