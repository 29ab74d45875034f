"""Benchmark missing cells: the density, masked CP, large and long fits, and real data."""

import warnings
from functools import partial
from time import process_time

import numpy as np
from scipy.signal import lfilter
from tensorly.decomposition import parafac

import tensornormal as tn

from . import baselines
from .harness import (
    build_ar1,
    format_duration,
    load_real_data,
    measure_min_durations,
    measure_peak_bytes,
    print_header,
    print_row,
    print_speedup_summary,
)
from .low_rank import compare_with_peers, draw_low_rank
from .recovery import load_tensor

REPEAT_COUNT = 3


def mask_cells(x, fraction, rng):
    """Return `x` with each cell set to NaN with probability `fraction`."""
    return np.where(rng.random(x.shape) < fraction, np.nan, x)


def measure_cpu_time(function):
    start = process_time()
    function()
    return process_time() - start


def benchmark_density(rng):
    print_header(
        "Density with missing cells", "shape", "missing", "dense", "tensornormal", "speed-up"
    )
    for shape, fraction in (
        ((20, 16, 16), 0.1),
        ((25, 14, 15), 0.1),
        ((70, 70), 0.1),
        ((20, 16, 16), 0.9),
    ):
        factors = [build_ar1(size, 0.6) for size in shape]
        distribution = tn.TensorNormal(np.zeros(shape), factors)
        x = mask_cells(distribution.sample(1, rng)[0], fraction, rng)
        (baseline_time, tensornormal_time), values = measure_min_durations(
            partial(baselines.dense_logpdf, x, factors), partial(distribution.logpdf, x)
        )
        np.testing.assert_allclose(*values)
        print_row(
            shape,
            f"{fraction:.0%}",
            format_duration(baseline_time),
            format_duration(tensornormal_time),
            f"{baseline_time / tensornormal_time:.0f}",
        )


def fit_masked_parafac(x, rank, **options):
    return parafac(np.nan_to_num(x), rank, mask=~np.isnan(x), random_state=0, **options)


def benchmark_masked_cp(rng):
    print_header(
        "Least-squares CP with missing cells",
        "case",
        "TensorLy",
        "tensornormal",
        "speed-up",
        "error / peer's",
    )
    speedups = []
    cases = (
        ((50, 40, 30), 3, 0.3, 0.3),
        ((100, 100, 100), 5, 0.0, 0.1),
        ((60, 60, 60), 4, 0.8, 0.6),
        ((20, 25, 15, 18), 3, 0.5, 0.3),
    )
    for shape, rank, congruence, fraction in cases:
        x = mask_cells(
            draw_low_rank(shape, rank, congruence, rng)[0] + 0.1 * rng.standard_normal(shape),
            fraction,
            rng,
        )
        peers = [
            partial(fit_masked_parafac, x, rank, init=init, n_iter_max=500, tol=1e-7)
            for init in ("random", "svd")
        ]
        run_fit = partial(tn.fit, x, mean=tn.CP(rank), covariance="identity")
        baseline_time, tensornormal_time, error_ratio = compare_with_peers(x, run_fit, peers)
        speedups.append(baseline_time / tensornormal_time)
        name = f"{shape}, rank {rank}, {fraction:.0%} missing"
        print_row(
            name,
            format_duration(baseline_time),
            format_duration(tensornormal_time),
            f"{baseline_time / tensornormal_time:.1f}",
            f"{error_ratio:.6f}",
        )
    print_speedup_summary(speedups)


def benchmark_large_fits(rng):
    title = "A million cells, 30% missing, default covariance"
    print_header(title, "data", "CPU time", "peak memory")
    for n, shape, mean in (
        (1, (100, 100, 100), "zero"),
        (100, (25, 20, 20), "free"),
        (1000, (10, 10, 10), "free"),
    ):
        x = mask_cells(baselines.draw(n, [build_ar1(size, 0.7) for size in shape], rng), 0.3, rng)
        run_fit = partial(tn.fit, x, 0, mean)
        print_row(
            f"{n} x {shape}, {mean} mean",
            format_duration(measure_cpu_time(run_fit)),
            f"{measure_peak_bytes(run_fit) / 1e9:.2f} GB",
        )


def benchmark_long_mode(rng):
    title = "One tensor with 12 columns, 5% missing, AR(1) on the rows"
    print_header(title, "slices", "CPU time", "for each slice")
    for slice_count in 300, 1000, 3000, 30_000:
        series = lfilter([1], [1, -0.7], rng.standard_normal((slice_count, 12)), axis=0)
        x = mask_cells(series @ np.linalg.cholesky(build_ar1(12, 0.5)).T, 0.05, rng)
        run_fit = partial(tn.fit, x, mean="zero", covariance=["ar1", "full"])
        time = min(measure_cpu_time(run_fit) for _ in range(REPEAT_COUNT))
        print_row(f"{slice_count:,}", format_duration(time), format_duration(time / slice_count))


def benchmark_two_stages(rng):
    title = "CP(3) of the log counts of Shao2019"
    print_header(title, "covariance", "CPU time", "over least squares")
    fit_cp = partial(tn.fit, load_tensor("Shao2019"), None, tn.CP(3))
    fits = {f'`"{name}"`': partial(fit_cp, name) for name in ("identity", "auto")}
    times = np.min([[*map(measure_cpu_time, fits.values())] for _ in range(REPEAT_COUNT)], axis=0)
    for name, time in zip(fits, times, strict=True):
        print_row(name, format_duration(time), f"{time / times[0]:.1f}")


def benchmark_real_data(rng):
    print_header("Real data with missing cells, default covariance", "data", "model", "time")
    for name, rank in (
        ("dorrit", 4),
        ("il2", 3),
        ("sugar", 0),
        ("sonnblick", 0),
        ("beijing_air", 0),
    ):
        options = {"mean": tn.CP(rank)} if rank else {"sample_dim": 0}
        (time,), _ = measure_min_durations(
            partial(tn.fit, load_real_data(name), **options), repeat_count=1
        )
        print_row(name, f"CP({rank})" if rank else "free mean", format_duration(time))

    print_header("Logarithms of beijing_air, 2% of cells masked", "method", "RMSE")
    truth = np.log(load_real_data("beijing_air").values.astype(float))
    x = mask_cells(truth, 0.02, rng)
    imputations = {
        "conditional mean": tn.fit(x, sample_dim=0).impute().mean,
        "TensorLy's masked CP, rank 30": fit_masked_parafac(x, 30, init="random").to_tensor(),
    }
    for name, imputed in imputations.items():
        print_row(name, f"{np.sqrt(np.nanmean((imputed - truth)[np.isnan(x)] ** 2)):.3f}")


def main():
    warnings.simplefilter("ignore")
    benchmarks = [benchmark_density, benchmark_masked_cp, benchmark_large_fits, benchmark_long_mode]
    if load_real_data("il2") is not None:
        benchmarks += [benchmark_two_stages, benchmark_real_data]
    for benchmark in benchmarks:
        benchmark(np.random.default_rng(0))
