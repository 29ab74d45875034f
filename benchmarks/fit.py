"""Benchmark `tn.fit` with its defaults against the textbook flip-flop."""

from functools import partial

import numpy as np

import tensornormal as tn

from . import baselines
from .harness import (
    build_ar1,
    format_duration,
    measure_min_durations,
    measure_peak_bytes,
    print_header,
    print_row,
    print_speedup_summary,
)

AR1_SHAPES = [
    (100, 10, 10, 10),
    (200, 64, 64),
    (50, 32, 32, 32),
    (20, 16, 16, 16, 16),
    (500, 64, 20, 30),
    (10, 128, 128, 64),
    (2000, 20, 30),
]
RANDOM_FACTOR_SHAPES = [
    (300, 7, 9, 13),
    (40, 150, 90),
    (20000, 3, 4),
    (60, 5, 6, 7, 4, 8),
    (1000, 100, 6),
    (6, 45, 70, 33),
    (120, 48, 36, 10),
    (800, 50, 90),
    (30, 12, 25, 18, 20),
    (15, 90, 110, 75),
]


def draw_random_factor(size, rng):
    """Draw a covariance matrix with correlations and unequal variances."""
    loadings = rng.standard_normal((size, 2 * size)) * rng.uniform(0.5, 2, (size, 1))
    return loadings @ loadings.T / (2 * size)


def measure_peak_flops():
    matrix = np.ones((2048, 2048), np.float32)
    (time,), _ = measure_min_durations(lambda: matrix @ matrix.T.copy())
    return 2 * len(matrix) ** 3 / time


def benchmark_fits(title, shapes, build_factor, peak_flops):
    rng = np.random.default_rng(0)
    print_header(
        title,
        "n x shape",
        "flip-flop",
        "tensornormal",
        "speed-up",
        "memory / data",
        "fraction of peak",
    )
    speedups = []
    for n, *shape in shapes:
        data = baselines.draw(n, [build_factor(size, rng) for size in shape], rng) + rng.random(
            shape
        )
        run_baseline = partial(baselines.flip_flop, data - data.mean(axis=0))
        run_fit = partial(tn.fit, data, sample_dim=0)
        (baseline_time, tensornormal_time), (baseline_log_likelihood, fit) = measure_min_durations(
            run_baseline, run_fit
        )
        assert fit.log_likelihood > baseline_log_likelihood - 1e-9 * data.size
        # A sweep needs one product (2d operations per cell) and one Gram matrix (d) per mode.
        flops = 3 * sum(shape) * data.size * fit.record.sweep_count / tensornormal_time
        memory_ratio = measure_peak_bytes(run_fit) / data.nbytes
        speedups.append(baseline_time / tensornormal_time)
        times = (
            format_duration(baseline_time),
            format_duration(tensornormal_time),
            f"{baseline_time / tensornormal_time:.1f}",
        )
        print_row(
            f"{n} x {tuple(shape)}", *times, f"{memory_ratio:.2f}", f"{flops / peak_flops:.0%}"
        )
    print_speedup_summary(speedups)


def benchmark_t_family():
    print_header("The t family against the normal one", "n x shape", "normal", "t", "ratio")
    for n, *shape in [(30, 6, 5, 4), (438, 6, 11), *AR1_SHAPES[:5], AR1_SHAPES[-1]]:
        distribution = tn.TensorT(np.zeros(shape), [build_ar1(size, 0.6) for size in shape], df=5)
        data = distribution.sample(n, rng=0)
        (normal_time, t_time), _ = measure_min_durations(
            *(partial(tn.fit, data, 0, family=name) for name in ("normal", "t"))
        )
        print_row(
            f"{n} x {tuple(shape)}",
            format_duration(normal_time),
            format_duration(t_time),
            f"{t_time / normal_time:.1f}",
        )


def main():
    peak_flops = measure_peak_flops()
    print(f"\nPeak of a float32 matrix product: {peak_flops / 1e9:.0f} GFLOP/s.")
    benchmark_fits(
        "Fit, AR(1) factors with rho 0.7",
        AR1_SHAPES,
        lambda size, rng: build_ar1(size, 0.7),
        peak_flops,
    )
    benchmark_fits("Fit, random factors", RANDOM_FACTOR_SHAPES, draw_random_factor, peak_flops)
    benchmark_t_family()
