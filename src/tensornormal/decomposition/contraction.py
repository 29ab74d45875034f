"""Contract a tensor with the components of a decomposition, and reconstruct it from them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from math import prod

import numpy as np

from ..linalg import Array, multiply_axis, reshape_array


def compute_khatri_rao(factors: Sequence[Array]) -> Array:
    """Return for each component the flattened outer product of its rows."""
    return reduce(_multiply_pair, factors)


def _multiply_pair(first: Array, second: Array) -> Array:
    products = first[..., None] * second[..., None, :]
    return reshape_array(products, *products.shape[:-2], -1)


@lru_cache(256)
def _split_modes(sizes: tuple[int, ...], modes: range) -> tuple[range, range, tuple[int, int]]:
    """Split `modes` into two ranges with similar cell counts; return both and the counts."""
    sizes = sizes[modes.start : modes.stop]
    split_index = min(
        range(1, len(sizes)), key=lambda index: prod(sizes[:index]) + prod(sizes[index:])
    )
    return (
        modes[:split_index],
        modes[split_index:],
        (prod(sizes[:split_index]), prod(sizes[split_index:])),
    )


def _get_sizes(factors: Sequence[Array]) -> tuple[int, ...]:
    return tuple([factor.shape[-1] for factor in factors])


def _multiply_modes(factors: Sequence[Array], modes: range) -> Array:
    return compute_khatri_rao(factors[modes.start : modes.stop])


def _contract_partial(
    partial: Array, factors: list[Array], modes: range
) -> Iterator[tuple[int, Array]]:
    """Yield the contractions of `modes`, given a tensor that is contracted in all other modes."""
    if len(modes) == 1:
        yield modes[0], partial
        return
    left, right, shape = _split_modes(_get_sizes(factors), modes)
    blocks = reshape_array(partial, *partial.shape[:-1], *shape)
    yield from _contract_partial(
        (blocks @ _multiply_modes(factors, right)[..., None])[..., 0], factors, left
    )
    yield from _contract_partial(
        (_multiply_modes(factors, left)[..., None, :] @ blocks)[..., 0, :], factors, right
    )


def generate_contractions(tensor: Array, factors: list[Array]) -> Iterator[tuple[int, Array]]:
    """Yield each mode, and the tensor contracted with each component's rows in all other modes.

    Partial results are shared, so all modes together cost two passes over the tensor. The caller
    may replace a mode's factor in the list before it requests the next mode.
    """
    left, right, shape = _split_modes(_get_sizes(factors), range(len(factors)))
    matrix = reshape_array(tensor, *tensor.shape[: -len(factors)], *shape)
    yield from _contract_partial(_multiply_modes(factors, right) @ matrix.mT, factors, left)
    yield from _contract_partial(_multiply_modes(factors, left) @ matrix, factors, right)


def generate_packed_contractions(
    blocks: Array, block_mask: Array, factors: list[Array]
) -> Iterator[tuple[int, Array]]:
    """Like `generate_contractions`, for a tensor that is zero outside some blocks.

    Args:
        blocks: A row for each marked cell of `block_mask`, with the cells of the remaining modes.
        block_mask: Has the shape of the first modes.
    """
    left, right = range(block_mask.ndim), range(block_mask.ndim, len(factors))
    indices = np.flatnonzero(block_mask)
    packed = _multiply_modes(factors, right) @ blocks.mT
    partial = np.zeros((*packed.shape[:-1], block_mask.size))
    partial[..., indices] = packed
    yield from _contract_partial(partial, factors, left)
    products = _multiply_modes(factors, left).take(indices, -1)
    yield from _contract_partial(products @ blocks, factors, right)


def reconstruct_cp(factors: Sequence[Array]) -> Array:
    """Return the sum of the components' outer products."""
    sizes = _get_sizes(factors)
    left, right, _ = _split_modes(sizes, range(len(factors)))
    matrix = _multiply_modes(factors, left).mT @ _multiply_modes(factors, right)
    return matrix.reshape(*matrix.shape[:-2], *sizes)


def reconstruct_tucker(core: Array, factors: Sequence[Array]) -> Array:
    for axis in range(-1, -len(factors) - 1, -1):
        core = multiply_axis(core, factors[axis].mT, axis)
    return core
