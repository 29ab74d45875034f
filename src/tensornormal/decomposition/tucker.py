"""Tucker by higher-order orthogonal iteration. Each basis has orthonormal rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..linalg import (
    TINY,
    Array,
    compute_gram,
    compute_slice_products,
    multiply_axis,
    sum_squares,
    unfold_axis,
)
from .als import Sweep

# A subspace is well separated if its directions have this many times the energy of the next ones.
MIN_SPECTRAL_GAP = 30
# A smaller ratio suffices to start Tucker, whose first sweep has a much larger one. CP needs the
# full ratio, because it searches within the core.
MIN_START_SPECTRAL_GAP = 6
# The randomized estimate saves time only if the mode is this many times longer than the basis.
MIN_SKETCH_REDUCTION = 4
# It samples this many fibers per unit of rank, if that reduces their number by this factor.
FIBERS_PER_RANK, MIN_SAMPLING_REDUCTION = 200, 3
# The extra columns of the sketch, which also measure the spectral gap.
OVERSAMPLING = 3


def project_modes(tensor: Array, bases: Sequence[Array], modes: Sequence[int]) -> Array:
    """Return the tensor in the coordinates of the bases of `modes`."""
    for mode in modes:
        tensor = multiply_axis(tensor, bases[mode], mode - len(bases))
    return tensor


def compute_leading_rows(fibers: Array, count: int) -> Array:
    """Return orthonormal rows that span the `count` leading left singular vectors."""
    row_count, column_count = fibers.shape[-2:]
    if row_count <= column_count:
        return np.linalg.eigh(fibers @ fibers.mT).eigenvectors[..., ::-1][..., :count].mT
    right = np.linalg.eigh(fibers.mT @ fibers).eigenvectors[..., ::-1][..., :count]
    return np.linalg.qr(fibers @ right).Q.mT


def compute_leading_subspaces(
    tensor: Array, ranks: Sequence[int], rng: np.random.Generator, extra_rank: int = 0
) -> tuple[list[Array], Array]:
    """Return the bases and core of a sequential HOSVD, with up to `extra_rank` extra rows each."""
    bases = []
    for axis, rank in enumerate(ranks, -tensor.ndim):
        size, count = tensor.shape[axis], rank + extra_rank
        if size <= count:
            bases.append(np.eye(size))
            continue
        estimate = (
            _estimate_randomized_subspace(tensor, axis, rank, count, rng)
            if size > MIN_SKETCH_REDUCTION * count
            else None
        )
        basis, tensor = estimate or _compute_exact_subspace(tensor, axis, count)
        bases.append(basis)
    return bases, tensor


def _compute_exact_subspace(tensor: Array, axis: int, count: int) -> tuple[Array, Array]:
    """Return the `count` leading rows along `axis`, and the tensor in their coordinates."""
    if tensor.shape[axis] ** 2 <= tensor.size:
        basis = np.linalg.eigh(compute_gram(tensor, axis)).eigenvectors.T[::-1][:count]
    else:
        basis = compute_leading_rows(unfold_axis(tensor, axis), count)
    return basis, multiply_axis(tensor, basis, axis)


def _estimate_randomized_subspace(
    tensor: Array, axis: int, rank: int, count: int, rng: np.random.Generator
) -> tuple[Array, Array] | None:
    """Approximate `_compute_exact_subspace` from sampled fibers; None without a spectral gap."""
    fibers = unfold_axis(tensor, axis)
    if is_sampled := fibers.shape[1] > MIN_SAMPLING_REDUCTION * (
        sample_size := FIBERS_PER_RANK * rank
    ):
        fibers = fibers.take(np.sort(rng.integers(fibers.shape[1], size=sample_size)), axis=1)
    sketch = np.linalg.qr(fibers @ rng.standard_normal((fibers.shape[1], rank + OVERSAMPLING))).Q
    left, singular_values, _ = np.linalg.svd(fibers @ np.linalg.qr(fibers.T @ sketch).Q, False)
    min_gap = MIN_START_SPECTRAL_GAP if count == rank else MIN_SPECTRAL_GAP
    if (
        len(singular_values) <= rank
        or singular_values[rank - 1] ** 2 <= min_gap * singular_values[-1] ** 2
    ):
        return None
    basis = left.T[:count]
    core = multiply_axis(tensor, basis, axis)
    if is_sampled:
        # The sample can miss a component in few fibers; the residual then exceeds its prediction.
        energies = compute_slice_products(core, axis)
        predicted_residual = (
            (sum_squares(fibers) - sum_squares(basis @ fibers)) * tensor.size / fibers.size
        )
        if (
            abs(sum_squares(tensor) - energies.sum() - predicted_residual)
            > energies[:rank].min() / 2
        ):
            return None
    return basis, core


def build_tucker_sweep(tensor: Array, order: int) -> Sweep:
    """Return a sweep over all modes, which takes two passes over the tensor.

    Its factors are the bases and then the core, with unit norm and unfolded along the last mode.
    """
    batch = tensor.ndim - order

    def run_sweep(factors: list[Array]) -> tuple[list[Array], Array, Array]:
        bases = [factors[0], *map(_orthonormalize_rows, factors[1:order])]
        gain = 0.0
        for mode, partial in _generate_partial_projections(tensor, bases, range(order)):
            fibers = unfold_axis(partial, mode - order, batch)
            old_basis = bases[mode] if mode else _orthonormalize_rows(bases[0])
            bases[mode] = new_basis = _update_basis(old_basis, fibers)
            core = new_basis @ fibers
            gain = gain + sum_squares(
                core.mT @ (new_basis - new_basis @ old_basis.mT @ old_basis), batch
            )
        explained = np.asarray(sum_squares(core, batch))
        return [*bases, core / np.sqrt(explained + TINY)[..., None, None]], explained, gain

    return run_sweep


def restore_core(unfolded: Array, explained: Array, ranks: Sequence[int]) -> Array:
    """Return the core from a sweep at its original shape and norm."""
    core = unfolded.mT * np.sqrt(explained)[..., None, None]
    return core.reshape(*explained.shape, *ranks)


def _update_basis(basis: Array, fibers: Array) -> Array:
    """Return a basis nearer to the leading one, rotated toward `basis` to allow extrapolation."""
    left, singular_values, right = np.linalg.svd(basis @ fibers, full_matrices=False)
    residual_energy = sum_squares(fibers, fibers.ndim - 2) - np.vecdot(
        singular_values, singular_values
    )
    if np.any(singular_values[..., -1] ** 2 < MIN_SPECTRAL_GAP * residual_energy):
        # A power step gains little without a spectral gap. Here it only removes round-off.
        leading = compute_leading_rows(fibers, basis.shape[-2])
        left, _, right = np.linalg.svd(
            _orthonormalize_rows(basis @ leading.mT) @ leading @ fibers, False
        )
    return _orthonormalize_rows(left @ right @ fibers.mT)


def _generate_partial_projections(
    tensor: Array, bases: list[Array], modes: range
) -> Iterator[tuple[int, Array]]:
    """Yield each of `modes`, and the tensor projected on the current bases of all the others."""
    if len(modes) == 1:
        yield modes[0], tensor
        return
    left, right = modes[: (len(modes) + 1) // 2], modes[(len(modes) + 1) // 2 :]
    yield from _generate_partial_projections(project_modes(tensor, bases, right[::-1]), bases, left)
    yield from _generate_partial_projections(project_modes(tensor, bases, left), bases, right)


def _orthonormalize_rows(rows: Array) -> Array:
    """Return the nearest matrix with orthonormal rows."""
    left, _, right = np.linalg.svd(rows, full_matrices=False)
    return left @ right
