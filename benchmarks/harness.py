"""Measure time and memory, and print Markdown tables."""

import os
import tracemalloc
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter, sleep

import numpy as np

import tensornormal as tn

# The pause before each function, in which the threads of the previous one stop busy-waiting.
COOLDOWN_SECONDS = 0.15


def measure_min_durations(*functions, repeat_count=3, min_seconds=0.3):
    """Return the minimum time and the result of each of `functions`.

    Each function is called repeatedly for `min_seconds`, `repeat_count` times. The functions are
    interleaved, so that variation in machine load affects them equally.
    """
    times, results = [np.inf] * len(functions), [None] * len(functions)
    for _ in range(repeat_count):
        for index, function in enumerate(functions):
            sleep(COOLDOWN_SECONDS)
            loop_start = perf_counter()
            while True:
                results[index] = None
                start = perf_counter()
                results[index] = function()
                times[index] = min(times[index], perf_counter() - start)
                if perf_counter() - loop_start > min_seconds:
                    break
    return times, results


def measure_peak_bytes(function):
    """Return the peak memory that `function` allocates, in bytes."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def build_ar1(size, rho):
    """Return the AR(1) correlation matrix with lag-1 correlation `rho`."""
    return rho ** abs(np.subtract.outer(np.arange(size), np.arange(size)))


def load_real_data(name):
    """Read data set `name` from the directory TENSORNORMAL_DATA; None if that is not set."""
    directory = os.environ.get("TENSORNORMAL_DATA")
    return tn.read(Path(directory, f"{name}.nc")) if directory else None


def format_duration(seconds):
    for unit, unit_seconds in (("s", 1), ("ms", 1e-3)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def print_header(title, *columns):
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_speedup_summary(speedups, title="Speed-up"):
    print(f"\n{title}: geometric mean {geometric_mean(speedups):.1f}, minimum {min(speedups):.1f}.")
