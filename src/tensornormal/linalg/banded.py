"""Banded matrices, at a cost that is linear in their size.

`bands[..., k, j]` is the entry (j + k, j) of a lower-triangular or symmetric matrix, as in LAPACK,
and is zero where j + k is past the last row. Leading axes hold one matrix per batch member.
"""

from collections.abc import Callable
from math import prod, sqrt
from typing import Any

import numpy as np

from .backend import Array, cast_like, is_on_device, to_numpy
from .products import MIN_BLAS_COLUMNS, broadcast_along_axis, invert_triangle, multiply_axis

# A recursion stops when its coefficients are below this value, and so below round-off.
NEGLIGIBLE_COEFFICIENT = 1e-18
# Above this root of the condition number, the elliptic modulus rounds to 1.
MAX_CONDITION_ROOT = 1e7
# The quadrature is exact to round-off with this many nodes per unit of log(4 * that root), plus
# the extra ones.
NODES_PER_LOG_CONDITION, EXTRA_NODE_COUNT = 4, 4
# Rows per tile of a banded matrix. Fewer skip more zeros, and make BLAS less efficient.
TILE_ROW_COUNT = 32
# LAPACK solves for one column at a time. From this many, products of tiles are faster.
MIN_PANEL_COLUMN_COUNT = 128


def _build_index(axis: int, *bounds: int | None) -> tuple[Any, ...]:
    return (..., slice(*bounds), *[slice(None)] * (-axis - 1))


def multiply_bands(x: Array, bands: Array, axis: int, transposed: bool = False) -> Array:
    """Multiply the fibers of `x` by the lower-triangular matrix `bands`, or by its transpose."""
    product = x * broadcast_along_axis(bands[..., 0, :], axis, x)
    for lag in range(1, min(bands.shape[-2:])):
        earlier, later = _build_index(axis, None, -lag), _build_index(axis, lag, None)
        target, source = (earlier, later) if transposed else (later, earlier)
        product[target] += x[source] * broadcast_along_axis(bands[..., lag, :-lag], axis, x)
    return product


def multiply_banded_matrix(x: Array, matrix: Array, width: int | None, axis: int) -> Array:
    """Like `multiply_axis`, for a square `matrix` that is zero beyond `width` off-diagonals.

    The zeros are skipped if they are most of the matrix. A `width` of None means that it is dense.
    """
    size, inner_size = matrix.shape[-1], prod(x.shape[axis:][1:])
    suits_blas = (
        type(x) is np.ndarray and matrix.ndim == 2 and not 1 < inner_size < MIN_BLAS_COLUMNS
    )
    if width is None or 2 * (TILE_ROW_COUNT + 2 * width) > size or not suits_blas:
        return multiply_axis(x, matrix, axis)
    matrix, fibers = cast_like(matrix, x), x.reshape(prod(x.shape[:axis]), size, inner_size)
    if inner_size == 1:
        fibers = fibers[..., 0].T
    product = np.empty_like(fibers)
    for start in range(0, size, TILE_ROW_COUNT):
        rows = slice(start, start + TILE_ROW_COUNT)
        columns = slice(max(start - width, 0), rows.stop + width)
        np.matmul(matrix[rows, columns], fibers[..., columns, :], out=product[..., rows, :])
    return (product.T if inner_size == 1 else product).reshape(x.shape)


def run_recursion(x: Array, coefficients: Array, axis: int) -> Array:
    """Add `coefficients[t]` times the new slice t - 1 to each slice t of `x`, in place.

    The odd slices follow a recursion of half the length, so the total cost is two passes.
    """
    if x.shape[axis] < 2 or not abs(coefficients[..., 1:]).max() > NEGLIGIBLE_COEFFICIENT:
        return x
    odd, odd_coefficients = x[_build_index(axis, 1, None, 2)], coefficients[..., 1::2]
    odd += x[_build_index(axis, None, -1, 2)] * broadcast_along_axis(odd_coefficients, axis, x)
    run_recursion(odd, odd_coefficients * coefficients[..., :-1:2], axis)
    if x.shape[axis] > 2:
        even_coefficients = broadcast_along_axis(coefficients[..., 2::2], axis, x)
        x[_build_index(axis, 2, None, 2)] += x[_build_index(axis, 1, -1, 2)] * even_coefficients
    return x


def run_reverse_recursion(x: Array, coefficients: Array, axis: int) -> Array:
    """Return the result of the transpose of `run_recursion`. `x` is not modified."""
    values = np.flip(to_numpy(x), axis).copy()
    run_recursion(values, np.roll(coefficients[..., ::-1], 1, axis=-1), axis)
    return cast_like(np.flip(values, axis), x)


def _join_members(bands: Array) -> Array:
    """Return the bands of the block-diagonal matrix of all batch members."""
    return np.moveaxis(bands, -2, 0).reshape(bands.shape[-2], -1)


def _split_members(joined: Array, shape: tuple[int, ...]) -> Array:
    return np.moveaxis(joined.reshape(shape[-2], *shape[:-2], shape[-1]), 0, -2)


def solve_bands(x: Array, bands: Array, axis: int, transposed: bool = False) -> Array:
    """Invert `multiply_bands`."""
    from scipy.linalg.lapack import dtbtrs

    batch_shape, size = bands.shape[:-2], bands.shape[-1]
    if is_on_device(x) and prod(x.shape) > prod(batch_shape) * size**2:
        # LAPACK runs on the host, so transfer the inverse, which is smaller than `x`.
        identity = np.broadcast_to(np.eye(size), (*batch_shape, size, size))
        return multiply_axis(x, solve_bands(identity, bands, -2, transposed), axis)
    fibers = np.moveaxis(to_numpy(x), axis, -1)
    rows = fibers.reshape(prod(batch_shape), -1, size).swapaxes(0, 1)
    solution, _ = dtbtrs(
        _join_members(bands),
        rows.reshape(len(rows), -1).T,
        uplo="L",
        trans="T" if transposed else "N",
    )
    fibers = solution.T.reshape(rows.shape).swapaxes(0, 1).reshape(fibers.shape)
    return cast_like(np.moveaxis(fibers, -1, axis), x)


def factorize_bands(bands: Array) -> Array:
    """Return the bands of the Cholesky root L of a symmetric matrix L Lᵀ."""
    from scipy.linalg import cholesky_banded

    root = cholesky_banded(_join_members(bands), lower=True, check_finite=False)
    return _split_members(root, bands.shape)


def solve_factorized_bands(x: Array, root: Array, axis: int) -> Array:
    """Apply the inverse of L Lᵀ, for the `root` L from `factorize_bands`."""
    if (
        root.ndim == x.ndim == -axis == 2
        and x.shape[1] >= MIN_PANEL_COLUMN_COUNT
        and type(x) is np.ndarray
    ):
        return _solve_by_panels(x, root)
    return solve_bands(solve_bands(x, root, axis), root, axis, transposed=True)


def _solve_by_panels(x: Array, root: Array) -> Array:
    """Like `solve_factorized_bands` for the columns of a matrix, by matrix products."""
    panels = _build_panels(root, max(len(root) - 1, TILE_ROW_COUNT))
    width = panels.shape[-1]
    inverses = invert_triangle(panels[:, :width])
    gains = panels[:, width:] @ inverses
    blocks = np.pad(x, ((0, -len(x) % width), (0, 0))).reshape(len(panels), width, -1)
    for index in range(1, len(blocks)):
        blocks[index] -= gains[index - 1] @ blocks[index - 1]
    blocks = inverses.mT @ inverses @ blocks
    for index in reversed(range(len(blocks) - 1)):
        blocks[index] -= gains[index].T @ blocks[index + 1]
    return blocks.reshape(-1, x.shape[1])[: len(x)]


def _index_panels(band_count: int, width: int) -> tuple[Any, ...]:
    """Return the index of the bands within panels."""
    return slice(None), np.arange(band_count)[:, None] + np.arange(width), np.arange(width)


def _build_panels(root: Array, width: int) -> Array:
    """Return each diagonal block of `root`, above the block that is below it in the matrix.

    The blocks have `width` rows, at least the bandwidth. The identity pads the last one.
    """
    padded = np.pad(root, ((0, 0), (0, -root.shape[1] % width)))
    padded[0, root.shape[1] :] = 1
    panels = np.zeros((padded.shape[1] // width, 2 * width, width))
    panels[_index_panels(len(root), width)] = padded.reshape(len(root), -1, width).swapaxes(0, 1)
    return panels


def reverse_bands(bands: Array) -> Array:
    """Return the bands of the transpose, with its rows and columns in reverse order."""
    band_count, size = bands.shape[-2:]
    lags = np.arange(band_count)[:, None]
    columns = size - 1 - lags - np.arange(size)
    return bands[..., lags, columns.clip(0)] * (columns >= 0)


def compute_inverse_bands(root: Array) -> Array:
    """Return the entries of the inverse of L Lᵀ that lie within the bands of the `root` L.

    In blocks as large as the bandwidth, L is bidiagonal, and each diagonal block of the inverse is
    an affine function of the next one (Takahashi's equations).
    """
    joined = _join_members(root)
    width, size = max(len(joined) - 1, 1), joined.shape[1]
    panels = _build_panels(joined, width)
    inverses = invert_triangle(panels[:, :width])
    gains, diagonal_blocks = panels[:, width:] @ inverses, inverses.mT @ inverses
    _run_matrix_recursion(diagonal_blocks[::-1], gains[::-1])
    panels[:, :width] = diagonal_blocks
    panels[:-1, width:] = -diagonal_blocks[1:] @ gains[:-1]
    inverse = panels[_index_panels(len(joined), width)].swapaxes(0, 1).reshape(len(joined), -1)
    return _split_members(inverse[:, :size], root.shape)


def _run_matrix_recursion(blocks: Array, gains: Array) -> None:
    """Like `run_recursion`, adding Gᵀ B G for G = `gains[t]` and B = `blocks[t - 1]`."""
    if len(blocks) > 1:
        blocks[1::2] += gains[1::2].mT @ blocks[:-1:2] @ gains[1::2]
        _run_matrix_recursion(blocks[1::2], gains[:-1:2] @ gains[1::2])
        blocks[2::2] += gains[2::2].mT @ blocks[1:-1:2] @ gains[2::2]


def apply_inverse_root(
    solve_shifted: Callable[[float], Array], min_eigenvalue: float, max_eigenvalue: float
) -> Array:
    """Return M^(-1/2) x, given bounds on the eigenvalues of M and a function for (M + shift)⁻¹ x.

    M^(-1/2) is 2/π times the integral of (t² + M)⁻¹ over t > 0. Substituting an elliptic function
    for t makes the midpoint rule exact to round-off with a few dozen solves.
    """
    from scipy.special import ellipj, ellipk

    center = sqrt(min_eigenvalue * max_eigenvalue)
    condition_root = min(max_eigenvalue / center, MAX_CONDITION_ROOT)
    modulus, unit = max(1 - condition_root**-2, 0), center / condition_root
    node_count = int(NODES_PER_LOG_CONDITION * np.log(4 * condition_root)) + EXTRA_NODE_COUNT
    step = ellipk(modulus) / node_count
    sn, cn, dn, _ = ellipj((np.arange(node_count) + 0.5) * step, modulus)
    shifts, weights = unit * (sn / cn) ** 2, 2 / np.pi * step * sqrt(unit) * dn / cn**2
    pairs = zip(shifts.tolist(), weights.tolist(), strict=True)
    return sum(weight * solve_shifted(shift) for shift, weight in pairs)
