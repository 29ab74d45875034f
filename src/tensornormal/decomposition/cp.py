"""CP by alternating least squares.

During the sweeps, each of a component's rows has the component's weight as its norm, so that a
change of any row is measured by its effect on the tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from math import prod

import numpy as np

from ..linalg import Array
from .als import Sweep
from .contraction import generate_contractions, generate_packed_contractions
from .solvers import ModeSolver, sum_products

# Takes unit factors, and yields what `generate_contractions` does for some tensor.
Contractor = Callable[[list[Array]], Iterator[tuple[int, Array]]]

# Keeps a norm positive. Its square is still a normal float64.
TINY_NORM = 1e-150
# Below this observed fraction, copying the observed blocks of a tensor pays within a few sweeps.
MAX_PACKED_FRACTION = 0.6


def _compute_row_norms(rows: Array) -> Array:
    return np.sqrt(np.vecdot(rows, rows))[..., None] + TINY_NORM


def rescale_factors(factors: Sequence[Array], for_sweeps: bool) -> list[Array]:
    """Convert factors whose product is the tensor to the scaling `for_sweeps`, or back."""
    norms = [_compute_row_norms(factor) for factor in factors]
    units = [factor / norm for factor, norm in zip(factors, norms, strict=True)]
    if for_sweeps:
        weights = prod(norms)
        return [unit * weights for unit in units]
    return [factors[0], *units[1:]]


def estimate_coupling(factors: Sequence[Array]) -> float:
    """Estimate the convergence rate of sweeps under low noise; 0 for orthogonal components."""
    units = [factor / _compute_row_norms(factor) for factor in factors]
    return max(float(((unit @ unit.mT) ** 2).sum(axis=-1).max()) - 1 for unit in units)


def build_cp_sweep(
    tensor: Array,
    solvers: Sequence[ModeSolver],
    observed_fractions: Array | None = None,
    penalty: float = 0.0,
) -> Sweep:
    """Return a sweep over all modes, each of which has one of `solvers`.

    With missing cells, `tensor` is zero where `observed_fractions` is, and `penalty` multiplies the
    squared weights in the loss.
    """
    contract = partial(generate_contractions, tensor)
    if observed_fractions is None:
        return partial(_run_sweep, contract, _generate_shared_grams, solvers)
    pattern = _drop_repeated_slices(observed_fractions)
    if 1 < pattern.size < observed_fractions.size and pattern.mean() < MAX_PACKED_FRACTION:
        return _build_packed_sweep(tensor, solvers, pattern, penalty)
    return partial(_run_sweep, contract, partial(_generate_slice_grams, pattern, penalty), solvers)


def _build_packed_sweep(
    tensor: Array, solvers: Sequence[ModeSolver], pattern: Array, penalty: float
) -> Sweep:
    """Return a sweep that skips the missing blocks. The modes of a block are updated last."""
    modes = np.argsort(np.equal(pattern.shape, 1), kind="stable")
    pattern, batch_ndim = pattern.transpose(modes), tensor.ndim - pattern.ndim
    block_mask = pattern.squeeze() > 0
    tensor = tensor.transpose(*range(batch_ndim), *modes + batch_ndim)
    blocks = tensor[(*[slice(None)] * batch_ndim, block_mask)]
    blocks = blocks.reshape(*blocks.shape[: batch_ndim + 1], -1)
    run_permuted_sweep = partial(
        _run_sweep,
        partial(generate_packed_contractions, blocks, block_mask),
        partial(_generate_slice_grams, np.ascontiguousarray(pattern), penalty),
        [solvers[mode] for mode in modes],
    )

    def run_sweep(factors: list[Array]) -> tuple[list[Array], Array, Array]:
        permuted, explained, gain = run_permuted_sweep([factors[mode] for mode in modes])
        return [permuted[index] for index in modes.argsort()], explained, gain

    return run_sweep


def build_compressed_cp_sweep(
    core: Array, bases: Sequence[Array], solvers: Sequence[ModeSolver]
) -> Sweep:
    """Return a sweep that fits the tensor of a Tucker decomposition, without forming it."""

    def contract_core(units: list[Array]) -> Iterator[tuple[int, Array]]:
        projections = [unit @ basis.T for unit, basis in zip(units, bases, strict=True)]
        for mode, contraction in generate_contractions(core, projections):
            yield mode, contraction @ bases[mode]
            projections[mode] = units[mode] @ bases[mode].T

    return partial(_run_sweep, contract_core, _generate_shared_grams, solvers)


def _run_sweep(
    contract: Contractor,
    generate_grams: Callable[[list[Array]], Iterator[Array]],
    solvers: Sequence[ModeSolver],
    factors: list[Array],
) -> tuple[list[Array], Array, Array]:
    weights = _compute_row_norms(factors[0])
    units = [factors[0] / weights, *(rows / _compute_row_norms(rows) for rows in factors[1:])]
    gain = 0.0
    for (mode, contraction), grams in zip(contract(units), generate_grams(units), strict=True):
        rows, mode_gain = solvers[mode].solve(grams, contraction, units[mode] * weights)
        gain = gain + mode_gain
        weights = _compute_row_norms(rows)
        previous_units, units[mode] = units[mode], rows / weights
        if weights.min() == TINY_NORM:
            # A component that a constraint sets to zero keeps a direction, so that it can return.
            directions = solvers[mode].project(previous_units)
            units[mode] += directions / _compute_row_norms(directions) * (weights == TINY_NORM)
    return [unit * weights for unit in units], sum_products(rows, contraction), gain


def _generate_shared_grams(units: list[Array]) -> Iterator[Array]:
    """Yield for each mode the one Gram matrix of complete slices, from the current `units`."""
    other_grams = [unit @ unit.mT for unit in units[1:]]
    for mode in range(len(units)):
        if mode:
            other_grams[mode - 1] = units[mode - 1] @ units[mode - 1].mT
        yield reduce(np.multiply, other_grams)[..., None]


def _generate_slice_grams(
    observed_fractions: Array, penalty: float, units: list[Array]
) -> Iterator[Array]:
    """Yield for each mode the Gram matrices of its slices' observed cells."""
    rank = units[0].shape[-2]
    first, second, pair_indices = _enumerate_component_pairs(rank)

    def multiply_pairs(mode: int) -> Array:
        products = units[mode].take(first, -2) * units[mode].take(second, -2)
        is_repeated = observed_fractions.shape[mode] == 1
        return products.sum(axis=-1, keepdims=True) if is_repeated else products

    products = [*map(multiply_pairs, range(len(units)))]
    for mode, sums in generate_contractions(observed_fractions, products):
        grams = sums.take(pair_indices, -2)
        yield grams + penalty * np.eye(rank)[..., None] if penalty else grams
        if mode + 1 < len(units):
            products[mode] = multiply_pairs(mode)


def compute_observed_gram(observed_fractions: Array, factors: list[Array]) -> Array:
    """Return the inner products of the components over the observed cells."""
    first, second, pair_indices = _enumerate_component_pairs(len(factors[0]))
    products = [rows[first] * rows[second] for rows in factors]
    _, sums = next(generate_contractions(observed_fractions, products))
    return np.vecdot(sums, products[0])[pair_indices]


def _drop_repeated_slices(observed_fractions: Array) -> Array:
    """Keep one slice of each mode along which the pattern is constant, as for a missing visit."""
    for axis in range(observed_fractions.ndim):
        slices = np.moveaxis(observed_fractions, axis, 0)
        if (slices[0] == slices[-1]).all() and (slices == slices[0]).all():
            observed_fractions = observed_fractions.take([0], axis)
    return observed_fractions.astype(float, copy=False)


@lru_cache(16)
def _enumerate_component_pairs(rank: int) -> tuple[Array, Array, Array]:
    """Return both members of each pair of components, and a matrix of the pairs' indices."""
    first, second = np.triu_indices(rank)
    pair_indices = np.empty((rank, rank), int)
    pair_indices[first, second] = pair_indices[second, first] = range(len(first))
    return first, second, pair_indices
