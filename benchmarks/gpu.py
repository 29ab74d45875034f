"""Benchmark data on a CUDA device, against the baselines there and tensornormal on the host."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np

import tensornormal as tn

from . import baselines
from .fit import draw_random_factor
from .harness import (
    format_duration,
    measure_min_durations,
    print_header,
    print_row,
    print_speedup_summary,
)

SHAPES = [
    (100, 10, 10, 10),
    (200, 64, 64),
    (500, 64, 20, 30),
    (10, 128, 128, 64),
    (100000, 20, 30),
    (300, 24, 18, 20, 16),
    (1000, 400, 300),
    (2000, 50, 50, 50),
]
# The second is the shape of the EEG data set.
SIMULATION_SHAPES = [(30, 6, 5, 4), (100, 64, 64)]
SIMULATION_COUNT = 999


def get_device_converters():
    """Return, for each installed GPU library, the function that copies an array to the GPU."""
    if not find_spec("torch") or not (torch := import_module("torch")).cuda.is_available():
        return {}
    print(f"\nGPU: {torch.cuda.get_device_name()}.")
    converters = {"PyTorch": partial(torch.asarray, device="cuda")}
    return converters | ({"CuPy": import_module("cupy").asarray} if find_spec("cupy") else {})


def draw_problem(n, shape, to_device, rng):
    """Return a distribution and `n` draws from it, colorized on the device to save time."""
    factors = [draw_random_factor(size, rng) for size in shape]
    distribution = tn.TensorNormal(rng.random(shape), factors)
    return distribution, distribution.colorize(
        to_device(rng.standard_normal((n, *shape), np.float32))
    )


def compute_textbook_logpdf(x, mean, inverse_roots):
    whitened = baselines.multiply_modes(x - mean, inverse_roots)
    return -0.5 * (whitened**2).reshape(len(x), -1).sum(1)


def run_synchronized(function, *arguments):
    """Call `function`, and wait for the device by reading the result on the host."""
    return float(function(*arguments).sum())


def benchmark_fits_and_densities(converters, rng):
    title = "Fit and `logpdf`: the time on the GPU, and its speed-up"
    columns = "fit", "over textbook", "over host", "`logpdf`", "over textbook", "over host"
    print_header(title, "n x shape", "library", *columns)
    speedups = []
    for n, *shape in SHAPES:
        distribution, x = draw_problem(n, shape, converters["PyTorch"], rng)
        x = x.cpu().numpy()
        inverse_roots = [
            np.linalg.inv(np.linalg.cholesky(factor)) for factor in distribution.covariances
        ]
        host_times, (host_fit, _) = measure_min_durations(
            partial(tn.fit, x, 0), partial(distribution.logpdf, x), repeat_count=2
        )
        for name, to_device in converters.items():
            device_data = to_device(x)
            times, (fit, baseline_log_likelihood, *_) = measure_min_durations(
                partial(tn.fit, device_data, 0),
                partial(baselines.flip_flop, device_data - device_data.mean(0)),
                partial(run_synchronized, distribution.logpdf, device_data),
                partial(
                    run_synchronized,
                    compute_textbook_logpdf,
                    device_data,
                    to_device(np.array(distribution.mean)),
                    [*map(to_device, inverse_roots)],
                ),
                repeat_count=2,
                min_seconds=0.1,
            )
            assert (
                fit.log_likelihood
                > max(baseline_log_likelihood, host_fit.log_likelihood) - 1e-8 * x.size
            )
            cells = []
            for tensornormal_time, baseline_time, host_time in zip(
                times[::2], times[1::2], host_times, strict=True
            ):
                cells += (
                    format_duration(tensornormal_time),
                    f"{baseline_time / tensornormal_time:.1f}",
                    f"{host_time / tensornormal_time:.1f}",
                )
            print_row(f"{n} x {tuple(shape)}", name, *cells)
            speedups.append(times[1] / times[0])
    print_speedup_summary(speedups, "Speed-up of the fit over the textbook on the GPU")


def benchmark_simulations(converters, rng):
    title = f"`tn.diagnose` of a fit, with {SIMULATION_COUNT} simulations"
    print_header(title, "n x shape", "library", "all host cores", "GPU", "speed-up")
    for n, *shape in SIMULATION_SHAPES:
        x = draw_problem(n, shape, np.asarray, rng)[1]
        fits = [tn.fit(to_device(x), 0) for to_device in (np.asarray, *converters.values())]
        (host_time, *times), _ = measure_min_durations(
            *(partial(tn.diagnose, fit, n_simulations=SIMULATION_COUNT) for fit in fits),
            repeat_count=2,
        )
        for name, time in zip(converters, times, strict=True):
            durations = map(format_duration, (host_time, time))
            print_row(f"{n} x {tuple(shape)}", name, *durations, f"{host_time / time:.1f}")


def main():
    if not (converters := get_device_converters()):
        print("\nThe GPU benchmarks need PyTorch and a CUDA device.")
        return
    rng = np.random.default_rng(0)
    benchmark_fits_and_densities(converters, rng)
    benchmark_simulations(converters, rng)
