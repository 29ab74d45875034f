"""Products along one axis of a tensor, with as few transposed copies as possible.

`axis` is negative (-1 is the last), so that leading axes are preserved. The first `batch` axes
index independent problems: they are not summed over, and a matrix or vector with leading axes holds
one operand per problem. Results have the dtype of the tensor.

If the tensor is on a device, products stay on that device. Sums are returned as NumPy arrays,
unless `on_device` is set.
"""

from collections.abc import Iterable
from itertools import pairwise
from math import gcd, prod
from typing import Any

import numpy as np

from .backend import (
    Array,
    cast_like,
    get_namespace,
    is_on_device,
    move_to_device,
    reshape_array,
    to_numpy,
)
from .limits import TINY

# Below this many cells in a matrix, one large BLAS call is faster than one call per matrix.
SMALL_MATRIX_CELLS = 64
# BLAS is slow on a matrix with fewer columns than this.
MIN_BLAS_COLUMNS = 10
# With fewer cells than this, reshaping costs more than it saves.
MIN_RESHAPE_CELLS = 1000
# From this length of a contiguous row, one BLAS call per row or matrix is worth its overhead.
LONG_ROW_CELLS = 64
# Summing one Gram matrix per slice is faster than a transposed copy from this ratio of columns to
# rows, because the Gram matrices are then small relative to the data.
MIN_GRAM_ASPECT_RATIO = 4
# A triangular matrix is inverted directly if its halves would have fewer rows than this, because
# the overhead of the recursion would exceed its saving.
MIN_RECURSION_ROWS = 20
# From this many matrices, vectorized substitution is faster than one LAPACK call per matrix.
MIN_SUBSTITUTION_BATCH = 16
# NumPy is slow on an inner loop over fewer cells than this. A vector is repeated along such axes,
# which merges the loops, if each copied entry is used the second number of times.
SHORT_LOOP_CELLS, MIN_REPEATED_USES = 16, 32
# Rows per step of `solve_cholesky`: enough for BLAS to be efficient, and cheap to invert.
SUBSTITUTION_BLOCK_ROWS = 32
# A product with a lower-triangular matrix of the first size or more skips its zeros, in panels of
# at least the second number of rows. Along the last axis the panels of the result are strided, and
# need the third number.
MIN_TRIANGLE_SIZE, MIN_PANEL_ROWS, MIN_STRIDED_PANEL_ROWS = 48, 16, 32
# Each panel reads the tensor again, which limits their useful number.
MAX_PANEL_COUNT = 4
# BLAS computes the rows of a product in tiles of this many, and is slow on a partial tile.
TILE_ROWS = 8
# Below this many cells in a tensor, the extra calls for panels or tiles cost more than they save.
MIN_TILED_CELLS = 1 << 14


def _reshape_around_axis(x: Array, axis: int, batch: int) -> Array:
    """Reshape `x` to (*batch_shape, outer_size, size, inner_size); `size` is that of `axis`."""
    shape = x.shape
    return reshape_array(
        x, *shape[:batch], prod(shape[batch:axis]), shape[axis], prod(shape[axis:][1:])
    )


def _swap_leading_axes(x: Array) -> Array:
    """Swap axes -3 and -2 of `x`."""
    return x.swapaxes(-3, -2) if type(x) is np.ndarray else get_namespace(x).moveaxis(x, -3, -2)


def unfold_axis(x: Array, axis: int, batch: int = 0) -> Array:
    """Return the matrix whose columns are the fibers of `x` along `axis`."""
    return reshape_array(
        _swap_leading_axes(_reshape_around_axis(x, axis, batch)),
        *x.shape[:batch],
        x.shape[axis],
        -1,
    )


def multiply_axis(x: Array, matrix: Array, axis: int) -> Array:
    """Multiply every fiber of `x` along `axis` by `matrix`."""
    matrix, batch = cast_like(matrix, x), matrix.ndim - 2
    if not batch and type(x) is np.ndarray:
        if axis > -3 and x.size < MIN_RESHAPE_CELLS:
            return x @ matrix.T if axis == -1 else matrix @ x
        if len(matrix) >= MIN_TRIANGLE_SIZE and (panels := _list_panels(x, matrix, axis)):
            return _multiply_panels(x, matrix, axis, panels)
    reshaped = _reshape_around_axis(x, axis, batch)
    *batch_shape, outer_size, size, inner_size = reshaped.shape
    if inner_size == 1:
        product = reshaped[..., 0] @ matrix.mT
    elif inner_size >= MIN_BLAS_COLUMNS or outer_size < MIN_BLAS_COLUMNS:
        product = matrix[..., None, :, :] @ reshaped
    elif size * inner_size < SMALL_MATRIX_CELLS:
        kronecker_matrix = matrix.mT[..., None, :, None] * cast_like(np.eye(inner_size)[:, None], x)
        product = reshape_array(reshaped, *batch_shape, outer_size, -1) @ reshape_array(
            kronecker_matrix, *batch_shape, size * inner_size, -1
        )
    else:
        product = _swap_leading_axes(
            reshape_array(
                matrix @ unfold_axis(x, axis, batch), *batch_shape, -1, outer_size, inner_size
            )
        )
    return reshape_array(product, *x.shape[:axis], matrix.shape[-2], *x.shape[axis:][1:])


def _list_panels(x: Array, matrix: Array, axis: int) -> list[tuple[int, int]]:
    """Return ranges of rows of `matrix` that are zero beyond their last column; [] if too few."""
    size, inner_size = len(matrix), prod(x.shape[axis:][1:])
    min_rows = MIN_PANEL_ROWS if inner_size > 1 else MIN_STRIDED_PANEL_ROWS
    count = min(size // min_rows, MAX_PANEL_COUNT)
    is_wide = x.size >= max(MIN_TILED_CELLS, MIN_GRAM_ASPECT_RATIO * matrix.size)
    if count < 2 or not is_wide or 1 < inner_size < LONG_ROW_CELLS or matrix[0, -1]:
        return []
    starts = [round(size * index / count / TILE_ROWS) * TILE_ROWS for index in range(count)]
    panels = [*pairwise([*starts, size])]
    is_triangular = matrix.shape[1] == size and not any(
        matrix[start:stop, stop:].any() for start, stop in panels[:-1]
    )
    return panels if is_triangular else []


def _multiply_panels(x: Array, matrix: Array, axis: int, panels: list[tuple[int, int]]) -> Array:
    reshaped = _reshape_around_axis(x, axis, 0)
    product = np.empty(reshaped.shape, x.dtype)
    fibers, out = (
        (reshaped[..., 0].T, product[..., 0].T) if reshaped.shape[-1] == 1 else (reshaped, product)
    )
    for start, stop in panels:
        np.matmul(matrix[start:stop, :stop], fibers[..., :stop, :], out=out[..., start:stop, :])
    return product.reshape(x.shape)


def compute_gram(x: Array, axis: int, batch: int = 0, on_device: bool = False) -> Array:
    """Return the sum of the outer products of the fibers of `x` along `axis`."""
    reshaped = _reshape_around_axis(x, axis, batch)
    *batch_shape, outer_size, size, inner_size = reshaped.shape
    is_host = type(x) is np.ndarray
    if is_host and size < TILE_ROWS and x.size >= MIN_TILED_CELLS:
        # Cutting each row into segments gives a taller matrix, which fills the tiles.
        segment_count = gcd(inner_size, TILE_ROWS // 2)
        if segment_count > 1 and inner_size >= segment_count * 4 * LONG_ROW_CELLS:
            segments = reshaped.reshape(*batch_shape, outer_size, size * segment_count, -1)
            return _sum_segments(compute_gram(segments, -2, batch), size)
    if outer_size == 1 or inner_size == 1:
        fibers = reshaped[..., 0, :, :] if outer_size == 1 else reshaped[..., 0].mT
        gram = _multiply_by_transpose(fibers)
    elif inner_size >= max(MIN_GRAM_ASPECT_RATIO * size, LONG_ROW_CELLS):
        gram = _sum_axes(reshaped @ reshaped.mT, -3)
    elif is_host and inner_size < MIN_BLAS_COLUMNS and size * inner_size < SMALL_MATRIX_CELLS:
        rows = reshaped.reshape(*batch_shape, outer_size, -1)
        gram = _sum_segments(_multiply_by_transpose(rows.mT), size)
    else:
        gram = _multiply_by_transpose(unfold_axis(x, axis, batch))
    return gram if on_device or is_host else to_numpy(gram)


def _multiply_by_transpose(rows: Array) -> Array:
    # Unlike `matmul`, `dot` releases the GIL even if the result is small.
    is_matrix = type(rows) is np.ndarray and rows.ndim == 2 and rows.flags.forc
    return rows.dot(rows.T) if is_matrix else rows @ rows.mT


def _sum_segments(gram: Array, size: int) -> Array:
    """Return the Gram matrix of `size` rows, from the `gram` of their consecutive segments."""
    count = gram.shape[-1] // size
    return gram.reshape(*gram.shape[:-2], size, count, size, count).trace(axis1=-3, axis2=-1)


def _sum_axes(x: Array, axis: int | tuple[int, ...]) -> Array:
    return x.sum(axis) if type(x) is np.ndarray else get_namespace(x).sum(x, axis=axis)


def get_diagonal(matrices: Array) -> Array:
    """Return the diagonal of each matrix as a NumPy array."""
    if type(matrices) is np.ndarray:
        return matrices.diagonal(0, -2, -1)
    return to_numpy(get_namespace(matrices).linalg.diagonal(matrices))


def compute_gram_root(matrix: Array) -> Array:
    """Return R such that R Rᵀ = `matrix`, which may be singular or badly scaled."""
    scales = np.sqrt(matrix.diagonal().clip(TINY))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scales / scales[:, None])
    return scales[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))


def invert_triangle(lower: Array) -> Array:
    """Invert the lower-triangular matrices `lower` by recursion on their diagonal blocks.

    NumPy has only the general inverse, which is slower.
    """
    if is_on_device(lower):
        return get_namespace(lower).linalg.inv(lower)
    half = lower.shape[-1] // 2
    if half < MIN_RECURSION_ROWS:
        is_small_batch = prod(lower.shape[:-2]) < MIN_SUBSTITUTION_BATCH
        # An upper triangle needs no pivoting, so the zeros of its inverse are exact.
        return np.linalg.inv(lower.mT).mT if is_small_batch else _invert_by_rows(lower)
    inverse = np.zeros_like(lower)
    top_inverse = inverse[..., :half, :half] = invert_triangle(lower[..., :half, :half])
    bottom_inverse = inverse[..., half:, half:] = invert_triangle(lower[..., half:, half:])
    inverse[..., half:, :half] = -bottom_inverse @ (lower[..., half:, :half] @ top_inverse)
    return inverse


def _invert_by_rows(lower: Array) -> Array:
    """Invert a batch of small lower-triangular matrices by forward substitution."""
    inverse, reciprocals = np.zeros_like(lower), 1 / lower.diagonal(0, -2, -1)
    scaled_lower = lower * -reciprocals[..., None]
    for row in range(lower.shape[-1]):
        inverse[..., row, None, :row] = (
            scaled_lower[..., row, None, :row] @ inverse[..., :row, :row]
        )
        inverse[..., row, row] = reciprocals[..., row]
    return inverse


def solve_cholesky(root: Array, right_hand_sides: Array) -> Array:
    """Solve L Lᵀ x = `right_hand_sides` for L = `root`, by blocked substitution."""
    solution = right_hand_sides.copy()
    blocks = [
        slice(start, start + SUBSTITUTION_BLOCK_ROWS)
        for start in range(0, root.shape[-1], SUBSTITUTION_BLOCK_ROWS)
    ]
    inverses = [invert_triangle(root[..., block, block]) for block in blocks]
    for block, inverse in zip(blocks, inverses, strict=True):
        solved_terms = root[..., block, : block.start] @ solution[..., : block.start, :]
        solution[..., block, :] = inverse @ (solution[..., block, :] - solved_terms)
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        solved_terms = root[..., block.stop :, block].mT @ solution[..., block.stop :, :]
        solution[..., block, :] = inverse.mT @ (solution[..., block, :] - solved_terms)
    return solution


def compute_slice_products(
    x: Array, axis: int, lag: int = 0, batch: int = 0, on_device: bool = False
) -> Array:
    """Return the inner product of slices i and i + `lag` for each i: a Gram matrix diagonal."""
    reshaped = _reshape_around_axis(x, axis, batch)
    first, second = reshaped[..., : reshaped.shape[-2] - lag, :], reshaped[..., lag:, :]
    if is_on_device(reshaped):
        sums = _sum_axes(first * second, (-3, -1))
        return sums if on_device else to_numpy(sums)
    if reshaped.shape[-1] >= LONG_ROW_CELLS:
        return np.vecdot(first, second).sum(axis=-2)
    return np.einsum("...pdq,...pdq->...dq", first, second).sum(axis=-1)


def sum_row_squares(rows: Array) -> Array:
    """Return the sum of squares along the last axis, on the device of `rows`."""
    if is_on_device(rows):  # a GPU parallelizes a sum better than a few long inner products
        return get_namespace(rows).sum(rows * rows, axis=-1)
    if rows.shape[-1] < SHORT_LOOP_CELLS and rows.size > MIN_RESHAPE_CELLS:
        return np.square(rows) @ np.ones(rows.shape[-1], rows.dtype)
    return np.vecdot(rows, rows)


def sum_squares(x: Array, batch: int = 0) -> Any:
    if not batch and not is_on_device(x):
        return float(np.vdot(x, x))
    return to_numpy(sum_row_squares(reshape_array(x, *x.shape[:batch], -1)))[()]


def broadcast_along_axis(vector: Array, axis: int, x: Array) -> Array:
    """Reshape `vector` to broadcast along `axis` of `x`, and cast it to the dtype of `x`."""
    batch_shape = vector.shape[:-1]
    padding = [1] * (x.ndim + axis - len(batch_shape)) if batch_shape else []
    reshaped = cast_like(vector.reshape(*batch_shape, *padding, -1, *[1] * (-axis - 1)), x)
    inner_shape = x.shape[axis:][1:]
    if (
        type(x) is np.ndarray
        and 1 < prod(inner_shape) < SHORT_LOOP_CELLS
        and x.size > MIN_REPEATED_USES * reshaped.size * prod(inner_shape)
    ):
        return np.broadcast_to(reshaped, reshaped.shape[: axis + 1] + inner_shape).copy()
    return reshaped


def broadcast_batch_scalars(scalars: Any, x: Array) -> Array:
    """Reshape `scalars`, one per batch member, to broadcast against `x`."""
    if isinstance(scalars, float):
        return float(scalars)
    return cast_like(np.reshape(scalars, np.shape(scalars) + (1,) * (x.ndim - np.ndim(scalars))), x)


def take_slices(x: Array, indices: Array, axis: int) -> Array:
    """Return the slices of `x` at `indices` along `axis`."""
    return get_namespace(x).take(x, move_to_device(indices, x), axis=axis)


def compute_outer_product(vectors: Iterable[Array]) -> Array:
    """Return the outer product of `vectors`: a rank-1 tensor with one axis per vector."""
    tensor, *other_vectors = vectors
    for axis_count, vector in enumerate(other_vectors, 1):
        tensor = tensor[..., None] * vector[..., *[None] * axis_count, :]
    return tensor
