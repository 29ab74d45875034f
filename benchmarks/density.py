"""Benchmark `logpdf` and `sample` against `scipy.stats.matrix_normal`."""

from functools import partial

import numpy as np
from scipy.stats import matrix_normal

import tensornormal as tn

from .harness import build_ar1, format_duration, measure_min_durations, print_header, print_row

CASES = [(1, (4, 3)), (1, (20, 30)), (5000, (20, 30)), (500, (64, 64)), (100_000, (4, 3))]


def construct_and_evaluate(distribution_type, x, *parameters):
    return distribution_type(*parameters).logpdf(x)


def main():
    rng = np.random.default_rng(0)
    print_header("Density and draws", "call", "n x shape", "SciPy", "tensornormal", "speed-up")
    for n, shape in CASES:
        mean, factors = rng.random(shape), [build_ar1(size, 0.6) for size in shape]
        scipy_distribution, distribution = (
            matrix_normal(mean, *factors),
            tn.TensorNormal(mean, factors),
        )
        # `rvs` returns a strided array, on which SciPy's `logpdf` is several times slower.
        x = np.ascontiguousarray(scipy_distribution.rvs(n, rng))
        np.testing.assert_allclose(distribution.logpdf(x), scipy_distribution.logpdf(x))
        calls = {
            "logpdf": (partial(scipy_distribution.logpdf, x), partial(distribution.logpdf, x)),
            "constructor and logpdf": (
                partial(construct_and_evaluate, matrix_normal, x, mean, *factors),
                partial(construct_and_evaluate, tn.TensorNormal, x, mean, factors),
            ),
            "sample": (
                partial(scipy_distribution.rvs, n, rng),
                partial(distribution.sample, n, rng),
            ),
        }
        for name, functions in calls.items():
            (baseline_time, tensornormal_time), _ = measure_min_durations(*functions)
            print_row(
                name,
                f"{n} x {shape}",
                format_duration(baseline_time),
                format_duration(tensornormal_time),
                f"{baseline_time / tensornormal_time:.1f}",
            )
