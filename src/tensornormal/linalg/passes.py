"""Passes over in-memory, device or chunked data. All streaming goes through `reduce_blocks`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from math import prod
from operator import add
from typing import Any

import numpy as np

from .backend import Array, get_namespace, is_chunked, is_on_device, to_numpy
from .parallel import is_one_block, limit_blas_threads, map_blocks, split_into_blocks, split_rows

# The results of this many chunks are combined at a time, which bounds the number in memory.
FAN_IN = 4
# NumPy sums rows with fewer cells than this slowly, so they are averaged by a matrix product.
SHORT_ROW_CELLS = 128
# An average reads strided blocks, so it uses few and large ones to offset the cost of each.
MAX_AVERAGE_BLOCKS = 4
MIN_AVERAGE_BLOCK_CELLS = 1 << 20


def reduce_blocks[Result](
    function: Callable[[Array, slice], Result],
    combine: Callable[[Result, Result], Result],
    data: Array,
    min_cells: int = 0,
    on_device: bool = False,
) -> Result:
    """Evaluate `function(block, rows)` on each block of `data`, and `combine` results in order.

    For chunked data both functions are sent to the workers, so neither may reference `data`.

    Args:
        min_cells: The minimum number of cells for which a block is efficient.
        on_device: Whether `function` accepts device arrays. If not, it receives NumPy arrays.
    """
    if is_one_block(data):
        return function(data, slice(0, len(data)))

    def process_block(chunk: Array, row_offset: int, rows: slice) -> Result:
        block = chunk[rows, ...] if on_device else to_numpy(chunk[rows, ...])
        return function(block, slice(row_offset + rows.start, row_offset + rows.stop))

    def process_chunk(chunk: Array, row_offset: int) -> Result:
        with limit_blas_threads():
            blocks = split_into_blocks(chunk, min_cells)
            return reduce(combine, map(partial(process_block, chunk, row_offset), blocks))

    if is_chunked(data):
        return _reduce_on_scheduler(process_chunk, combine, data)
    return reduce(
        combine,
        map_blocks(partial(process_block, data, 0), split_into_blocks(data, min_cells), data),
    )


def _reduce_on_scheduler(process_chunk: Any, combine: Any, data: Array) -> Any:
    from dask.delayed import delayed

    delayed_process, delayed_combine = (
        delayed(function, traverse=False)
        for function in (process_chunk, lambda *results: reduce(combine, results))
    )
    row_counts = data.chunks[0]
    chunks = zip(
        data.to_delayed().ravel(), accumulate(row_counts, initial=0), row_counts, strict=False
    )
    results = [
        delayed_process(chunk, row_offset) for chunk, row_offset, row_count in chunks if row_count
    ]
    while len(results) > 1:
        results = [
            delayed_combine(*results[start : start + FAN_IN])
            for start in range(0, len(results), FAN_IN)
        ]
    with limit_blas_threads():  # one limit for all of a local scheduler's threads
        return results[0].compute()


def add_arrays(terms: Sequence[Array]) -> Array:
    """Return the sum of `terms`. Those on the host may be in float32, and are added in float64."""
    return sum(terms, 0.0 if is_on_device(terms[0]) else np.float64(0))


def add_lists(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    """Add two lists of arrays elementwise, in float64."""
    return [np.add(*pair, dtype=np.float64) for pair in zip(first, second, strict=True)]


def concatenate_blocks(
    function: Callable[[Array, slice], Array], data: Array, on_device: bool = False
) -> Array:
    """Concatenate the results of `function(block, rows)` for each block of `data`."""
    if is_one_block(data):
        return function(data, slice(0, len(data)))
    results = reduce_blocks(
        lambda block, rows: [function(block, rows)], add, data, on_device=on_device
    )
    return results[0] if len(results) == 1 else get_namespace(results[0]).concat(results)


def take_cells(data: Array, index: Sequence[Array]) -> Array:
    """Return `data[tuple(index)]`. The observation indices, `index[0]`, must be sorted."""
    if isinstance(data, np.ndarray):
        return data[tuple(index)]

    def process_block(block: Array, rows: slice) -> Array:
        is_in_block = (rows.start <= index[0]) & (index[0] < rows.stop)
        return block[
            (
                index[0][is_in_block] - rows.start,
                *(axis_index[is_in_block] for axis_index in index[1:]),
            )
        ]

    return concatenate_blocks(process_block, data)


def average_observations(data: Array, order: int) -> Array:
    """Average over the axis before the last `order` axes, in float64.

    For a single observation the result may be a view of `data`. Only the averages of a batch stay
    on a device.
    """
    observation_count = data.shape[-order - 1]
    if is_on_device(data) and data.ndim > order + 1:
        return get_namespace(data).mean(data, axis=-order - 1)
    if is_chunked(data) or is_on_device(data):
        return (
            reduce_blocks(_sum_block, add, data, prod(data.shape), on_device=True)
            / observation_count
        )
    if observation_count == 1:
        return np.ascontiguousarray(data.squeeze(-order - 1), np.float64)
    if data.ndim > order + 1:
        return data.mean(axis=-order - 1, dtype=np.float64)
    if (
        data.dtype == np.float64
        and data.flags.c_contiguous
        and data.size < SHORT_ROW_CELLS * observation_count
    ):
        return (np.ones(observation_count) @ data.reshape(observation_count, -1)).reshape(
            data.shape[1:]
        ) / observation_count
    average = np.empty(data.shape[1:])
    # Split along the first mode, so that no thread needs a separate accumulator.
    min_cells = max(data.size // MAX_AVERAGE_BLOCKS, MIN_AVERAGE_BLOCK_CELLS)
    blocks = split_rows((data.shape[1], data.size // data.shape[1]), min_cells)
    map_blocks(lambda block: data[:, block].sum(0, np.float64, average[block]), blocks)
    average /= observation_count
    return average


def _sum_block(block: Array, rows: slice) -> Array:
    xp = get_namespace(block)
    return to_numpy(xp.sum(block, axis=0, dtype=xp.float64))
