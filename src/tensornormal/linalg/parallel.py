"""Process cache-sized blocks of observations in parallel, one block per thread.

BLAS parallelizes products of narrow matrices poorly, and elementwise operations not at all. So it
is limited to one thread while the worker threads of this module each process a block.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from math import prod
from threading import Lock
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from .backend import Array, get_namespace, is_chunked, is_on_device

# 1 MB in float64, so that a block stays in a core's cache between operations.
BLOCK_CELLS = 1 << 17
# A copy does little work per cell, so it needs larger blocks to offset the scheduling overhead.
COPY_BLOCK_CELLS = 1 << 19
# A device parallelizes internally, and each call to it has a high fixed cost.
DEVICE_BLOCK_CELLS = 1 << 26
# Each thread holds a few copies of its block; this keeps their total below the size of the data.
BLOCKS_PER_THREAD = 5


def split_rows(shape: tuple[int, ...], min_cells: int = 0) -> list[slice]:
    """Split axis 0 of `shape` into nearly equal blocks of about `max(BLOCK_CELLS, min_cells)`."""
    row_count = shape[0]
    block_count = -(-prod(shape) // max(BLOCK_CELLS, min_cells))
    # Round up to an even count, which divides evenly between two cores.
    block_count = min(row_count, block_count + block_count % 2 if block_count > 1 else 1)
    return [
        slice(row_count * index // block_count, row_count * (index + 1) // block_count)
        for index in range(block_count)
    ]


def is_one_block(data: Array) -> bool:
    return type(data) is np.ndarray and (data.size <= BLOCK_CELLS or len(data) < 2)


def split_into_blocks(data: Array, min_cells: int = 0) -> list[slice]:
    if is_on_device(data):
        min_cells = max(min_cells, DEVICE_BLOCK_CELLS)
    return split_rows(data.shape, min_cells)


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _WorkerPool:
    """The worker threads. They are used instead of BLAS threads while `limiters` is not empty."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.thread_count = 1
        self.executor = ThreadPoolExecutor(os.process_cpu_count(), "tensornormal")
        self.limiters: set[Any] = set()


_pool = _WorkerPool()
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=lambda: _WorkerPool.__init__(_pool))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that its idle threads do not busy-wait on the workers' cores.

    A limit is per thread in MKL and per process in OpenBLAS, and in both only the thread that set
    it can restore it. A caller that finds a limit of 1 therefore neither sets nor restores one.
    """
    limiter = None
    try:
        with _pool.lock:
            thread_counts = [
                library.num_threads for library in _get_blas_controller().lib_controllers
            ]
            if not _pool.limiters:
                # Taking the count from BLAS respects OMP_NUM_THREADS and the like.
                _pool.thread_count = min(thread_counts, default=1)
            if max(thread_counts, default=1) > 1:
                limiter = _get_blas_controller().limit(limits=1)
                _pool.limiters.add(limiter)
        yield
    finally:
        if limiter is not None:
            # Leaving the limiter's context restores the limits, and lets other threads set them.
            with _pool.lock, limiter:
                _pool.limiters.discard(limiter)


def limit_blas_threads_for(data: Array) -> AbstractContextManager[None]:
    """Return `limit_blas_threads()` for repeated passes over the NumPy array `data`.

    One large observation cannot be split into blocks, so BLAS keeps its threads in that case.
    """
    is_split = isinstance(data, np.ndarray) and (len(data) > 1 or data.size <= BLOCK_CELLS)
    return limit_blas_threads() if is_split else nullcontext()


def map_blocks[Block, Result](
    function: Callable[[Block], Result], blocks: Sequence[Block], data: Array = None
) -> list[Result]:
    """Apply `function` to each of `blocks`, in parallel unless `data` is on a device."""
    if len(blocks) < 2 or is_on_device(data):
        return [function(block) for block in blocks]
    results: list[Any] = [None] * len(blocks)
    pending_indices = iter(range(len(blocks)))

    def process_blocks() -> None:
        try:
            with limit_blas_threads():
                for index in pending_indices:
                    results[index] = function(blocks[index])
        finally:
            # After an error or Ctrl-C, exhaust the iterator so that the other threads stop.
            for _ in pending_indices:
                pass

    with limit_blas_threads():
        thread_count = min(_pool.thread_count, max(2, len(blocks) // BLOCKS_PER_THREAD))
        futures = [
            _pool.executor.submit(copy_context().run, process_blocks)
            for _ in range(thread_count - 1)
        ]
        try:
            process_blocks()
        finally:
            for future in futures:
                if not future.cancel():
                    future.result()
    return results


def apply_blockwise(
    function: Callable[[Array, slice], Array], x: Array, out: Array = None
) -> Array:
    """Evaluate `function(block, rows)` on each block of `x`, and return the results as one array.

    If `x` is split, the results are written to `out`, by default a float64 array of the same shape.
    """
    if type(x) is not np.ndarray or is_one_block(x):
        return function(x, slice(None))
    out = np.empty(x.shape) if out is None else out
    map_blocks(lambda rows: np.copyto(out[rows], function(x[rows], rows)), split_rows(x.shape))
    return out


def copy_blocks(data: Array) -> Array:
    """Return a contiguous copy of `data`, made in parallel. Chunked data is returned unchanged."""
    if is_chunked(data):
        return data
    if is_on_device(data):
        return get_namespace(data).asarray(data, copy=True)
    copy = np.empty(data.shape, data.dtype)
    map_blocks(
        lambda rows: np.copyto(copy[rows], data[rows]), split_rows(data.shape, COPY_BLOCK_CELLS)
    )
    return copy
