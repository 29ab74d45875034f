"""Benchmark non-negative CP against TensorLy, in CPU time.

TensorLy gets the best of several starts, and is stopped at the first iteration that reaches the
error of `tn.fit` within a margin, which no stopping rule could know. `tn.fit` runs to its default
tolerance, and its time includes the search for a start.
"""

import warnings
from functools import partial
from time import process_time

import numpy as np
import tensorly as tl
from tensorly.decomposition import non_negative_parafac, non_negative_parafac_hals

import tensornormal as tn

from .harness import (
    format_duration,
    load_real_data,
    print_header,
    print_row,
    print_speedup_summary,
)

# The shape, the rank, and a peak's standard deviation over the distance between peaks.
PEAK_CASES = [((60, 120, 40), 4, 0.5), ((60, 120, 40), 4, 1.0), ((100, 150, 80), 6, 0.7)]
NOISE_FRACTION, MISSING_FRACTION = 0.05, 0.2
# The relative excess of the peer's error: that of `tn.fit`'s own tolerance, and a loose one.
ERROR_MARGINS = (1e-9, 1e-4)
STARTS = [
    {"init": "svd"},
    {"init": "svd", "svd": "randomized_svd", "random_state": 0},
    {"init": "random", "random_state": 0},
]
# The peer is stopped after about this multiple of the time of `tn.fit`, which bounds the speed-up.
MAX_SPEEDUP = 25.0
# The number of iterations from which the peer's time per iteration is estimated.
PILOT_ITERATION_COUNT = 20


def draw_peaks(shape, rank, width, rng):
    """Return random concentrations times overlapping Gaussian peaks in two modes, plus noise."""
    factors = [rng.random((shape[0], rank))]
    for size in shape[1:]:
        positions = np.linspace(-2, rank + 1, size)[:, None]
        factors.append(np.exp(-(((positions - rng.permutation(rank)) / width) ** 2) / 2))
    signal = tl.cp_to_tensor((None, factors))
    return signal + NOISE_FRACTION * np.sqrt(np.mean(signal**2)) * rng.standard_normal(shape)


def load_array(name):
    data = load_real_data(name)
    if data is not None and "owner_excluded" in data.coords:
        data = data[~data.owner_excluded.values.astype(bool)]
    return None if data is None else np.ascontiguousarray(data, float)


def generate_problems(missing_fraction):
    rng = np.random.default_rng(0)
    for shape, rank, width in PEAK_CASES:
        x = draw_peaks(shape, rank, width, rng)
        x[rng.random(shape) < missing_fraction] = np.nan
        yield f"peaks {shape}, rank {rank}, width {width}", x, rank
    for name, rank in ("amino", 3), ("dorrit", 4), ("sugar", 4), ("il2", 3):
        if (x := load_array(name)) is None:
            continue
        if missing_fraction and np.isnan(x).any():
            yield f"{name}, rank {rank}", x, rank
        elif not missing_fraction:  # HALS takes no mask, so both get the same imputed values
            fitted = tn.fit(x, mean=tn.CP(rank, nonnegative=True), covariance="identity").fitted
            yield f"{name}, rank {rank}", np.where(np.isnan(x), fitted, x), rank


def measure_cpu_time(function, repeat_count=1):
    times = []
    for _ in range(repeat_count):
        start = process_time()
        result = function()
        times.append(process_time() - start)
    return min(times), result


def compute_error(x, decomposition):
    return np.sqrt(np.nansum((x - decomposition.to_tensor()) ** 2))


def measure_peer(decompose, x, target_errors, timeout):
    """Return the time at which `decompose` reaches each target error; infinite after `timeout`."""
    run = partial(decompose, tol=1e-300, return_errors=True)
    start_time = measure_cpu_time(partial(run, n_iter_max=0), 2)[0]
    # The errors that a stopping rule needs are not charged to the peer.
    pilot_time = measure_cpu_time(partial(decompose, n_iter_max=PILOT_ITERATION_COUNT, tol=0), 2)[0]
    iteration_time = (pilot_time - start_time) / PILOT_ITERATION_COUNT
    count = max(int((timeout - start_time) / iteration_time), 1)
    result, errors = run(n_iter_max=count)
    # The reported errors are relative to the tensor's norm.
    errors = np.array(errors) * compute_error(x, result) / errors[-1]
    times = start_time + iteration_time * np.arange(1, len(errors) + 1)
    return [times[errors <= target].min(initial=np.inf) for target in target_errors]


def build_hals(x, rank):
    return partial(non_negative_parafac_hals, x, rank)


def build_masked(x, rank):
    # The mean is a better first imputation than zero.
    filled = np.nan_to_num(x, nan=np.nanmean(x))
    return partial(non_negative_parafac, filled, rank, mask=1.0 - np.isnan(x))


def compare_with_peer(title, problems, build_peer):
    columns = [f"speed-up, error within {margin:g}" for margin in ERROR_MARGINS]
    print_header(title, "case", "tensornormal", *columns)
    rows = []
    for name, x, rank in problems:
        mean = tn.CP(rank, nonnegative=True)
        time, fit = measure_cpu_time(partial(tn.fit, x, mean=mean, covariance="identity"), 3)
        target_errors = np.sqrt(np.nansum(fit.residuals**2)) * np.add(1, ERROR_MARGINS)
        speedups = np.full(len(target_errors), MAX_SPEEDUP)
        for options in STARTS:
            decompose = partial(build_peer(x, rank), **options)
            peer_times = measure_peer(decompose, x, target_errors, speedups.max() * time)
            speedups = np.minimum(speedups, np.divide(peer_times, time))
        rows.append(speedups)
        cells = (f"over {each:.0f}" if each == MAX_SPEEDUP else f"{each:.1f}" for each in speedups)
        print_row(name, format_duration(time), *cells)
    for column, speedups in zip(columns, np.transpose(rows), strict=True):
        print_speedup_summary(speedups, column.capitalize())


def main():
    warnings.simplefilter("ignore")
    compare_with_peer("Non-negative CP against HALS", generate_problems(0), build_hals)
    compare_with_peer(
        "Non-negative CP with missing cells", generate_problems(MISSING_FRACTION), build_masked
    )
