"""Benchmark the simulations that calibrate the checks, and complete `tn.diagnose` calls."""

from functools import partial

import numpy as np

import tensornormal as tn
from tensornormal.diagnostics.design import CheckDesign
from tensornormal.inference.bootstrap import run_bootstrap
from tensornormal.inference.simulation import Simulation

from . import baselines
from .harness import (
    build_ar1,
    format_duration,
    load_real_data,
    measure_min_durations,
    print_header,
    print_row,
)
from .low_rank import draw_low_rank

SIMULATION_COUNT = 999


def benchmark_refits(rng):
    n, factors = 30, [build_ar1(size, 0.6) for size in (6, 5, 4)]
    fit = tn.fit(baselines.draw(n, factors, rng), sample_dim=0)
    design = CheckDesign(fit.record.model, n, n)

    def run_baseline_loop():
        for _ in range(SIMULATION_COUNT):
            x = baselines.draw(n, factors, rng)
            baselines.flip_flop(x - x.mean(axis=0))

    run_batched = partial(
        run_bootstrap,
        design.bootstrap_design,
        [design.build_statistic(lambda residual: [])],
        Simulation(SIMULATION_COUNT, rng),
    )
    (baseline_time, *tensornormal_times), _ = measure_min_durations(
        run_baseline_loop, run_batched, partial(tn.diagnose, fit)
    )
    print_header(
        f"{SIMULATION_COUNT} draws and refits of 30 x (6, 5, 4)", "method", "time", "speed-up"
    )
    print_row("a loop over the textbook flip-flop", format_duration(baseline_time), 1)
    for name, time in zip(
        ("tensornormal", "tensornormal, with all checks (`tn.diagnose`)"),
        tensornormal_times,
        strict=True,
    ):
        print_row(name, format_duration(time), f"{baseline_time / time:.1f}")


def print_timing(name, function):
    (time,), (result,) = measure_min_durations(function, repeat_count=1)
    print_row(name, format_duration(time))
    return result


def main():
    rng = np.random.default_rng(0)
    benchmark_refits(rng)
    print_header("With the defaults", "call", "time")
    for name in ("covid_serology", "sugar", "sonnblick", "irish_wind", "eeg", "beijing_air"):
        if (data := load_real_data(name)) is not None:
            values = data.values
            values = (
                values[: len(values) // 7 * 7].reshape(-1, 7, 12)
                if name == "irish_wind"
                else values
            )
            print_timing(f"`diagnose`, {name}", partial(tn.diagnose, tn.fit(values, sample_dim=0)))
    shape = (100, 100, 100)
    x = (
        draw_low_rank(shape, 3, 0.3, rng)[0]
        + baselines.draw(1, [build_ar1(size, 0.6) for size in shape], rng)[0]
    )
    selection = print_timing(f"`select_rank`, one {shape}", partial(tn.select_rank, x))
    print_timing(
        f"`diagnose`, its fit of rank {selection.rank}",
        partial(tn.diagnose, selection.fits[selection.rank]),
    )
