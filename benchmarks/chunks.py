"""Benchmark chunked fits: against the flip-flop in memory, and on a Zarr store of 8 GB."""

import pickle
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from time import perf_counter

import dask.array as da
import numpy as np
import xarray as xr
from dask.callbacks import Callback

import tensornormal as tn

from . import baselines
from .fit import AR1_SHAPES, RANDOM_FACTOR_SHAPES
from .harness import (
    build_ar1,
    format_duration,
    measure_min_durations,
    print_header,
    print_row,
    print_speedup_summary,
)

STORE_SHAPE = (8000, 50, 50, 50)
STORE_CHUNK_ROWS = 32


class PassCounter(Callback):
    """Records the result size, in bytes, of each Dask computation that reads every chunk."""

    def __init__(self, chunk_count):
        self.chunk_count, self.result_bytes = chunk_count, []

    def _finish(self, graph, state, failed):
        if len(state["finished"]) >= self.chunk_count:
            self.result_bytes.append(len(pickle.dumps([*state["cache"].values()])))


def benchmark_in_memory():
    rng = np.random.default_rng(0)
    print_header(
        "A Dask array of 8 chunks", "n x shape", "flip-flop", "tensornormal", "speed-up", "passes"
    )
    speedups = []
    for n, *shape in [*AR1_SHAPES[1:], *RANDOM_FACTOR_SHAPES[-4:]]:
        data = baselines.draw(n, [build_ar1(size, 0.7) for size in shape], rng)
        chunked = da.from_array(data, (-(-n // 8), *shape))
        run_baseline, run_fit = (
            partial(baselines.flip_flop, data - data.mean(axis=0)),
            partial(tn.fit, chunked, 0),
        )
        (baseline_time, tensornormal_time), (baseline_log_likelihood, fit) = measure_min_durations(
            run_baseline, run_fit
        )
        assert fit.log_likelihood > baseline_log_likelihood - 1e-9 * data.size
        with PassCounter(chunked.npartitions) as passes:
            run_fit()
        speedups.append(baseline_time / tensornormal_time)
        cells = (
            format_duration(baseline_time),
            format_duration(tensornormal_time),
            f"{baseline_time / tensornormal_time:.1f}",
            len(passes.result_bytes),
        )
        print_row(f"{n} x {tuple(shape)}", *cells)
    print_speedup_summary(speedups)


def write_store(path):
    distribution = tn.TensorNormal(
        np.zeros(STORE_SHAPE[1:]), [build_ar1(size, 0.7) for size in STORE_SHAPE[1:]]
    )
    draws = da.map_blocks(
        lambda block_id: distribution.sample(STORE_CHUNK_ROWS, rng=block_id[0]),
        chunks=(
            (STORE_CHUNK_ROWS,) * (STORE_SHAPE[0] // STORE_CHUNK_ROWS),
            *((size,) for size in STORE_SHAPE[1:]),
        ),
        meta=np.empty((0, 0, 0, 0)),
    )
    xr.DataArray(draws, name="x").to_zarr(path, mode="w", consolidated=False)


def fit_store(path):
    data, start = xr.open_zarr(path, consolidated=False).x, perf_counter()
    with PassCounter(data.data.npartitions) as passes:
        fit = tn.fit(data, sample_dim=0)
    seconds = perf_counter() - start
    assert abs(fit.distribution.covariances[0] - build_ar1(STORE_SHAPE[1], 0.7)).max() < 0.01
    start = perf_counter()
    data.sum(skipna=False).compute()
    peak_memory_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, perf_counter() - start, peak_memory_bytes, passes.result_bytes


def benchmark_on_disk():
    print_header(
        "A Zarr store",
        "n x shape",
        "fit",
        "one sum over it",
        "peak memory",
        "passes",
        "sweep's result",
    )
    # Each step runs in a new process, so that the peak memory is that of the fit alone.
    executor = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as path, executor:
        executor.submit(write_store, path).result()
        seconds, read_seconds, peak_memory_bytes, result_bytes = executor.submit(
            fit_store, path
        ).result()
    name = f"{STORE_SHAPE[0]} x {STORE_SHAPE[1:]}, {8e-9 * np.prod(STORE_SHAPE):.0f} GB"
    print_row(
        name,
        format_duration(seconds),
        format_duration(read_seconds),
        f"{peak_memory_bytes / 1e9:.2f} GB",
        len(result_bytes),
        f"{result_bytes[-1] / 1e3:.0f} kB",
    )


def main():
    benchmark_in_memory()
    benchmark_on_disk()
