"""Benchmark CP and Tucker fits against TensorLy and pyttb.

Each peer library is run with several options. Its time is that of the fastest run whose error is
within `MAX_ERROR_RATIO` of the error of `tn.fit`, or else that of its most accurate run.
"""

import warnings
from contextlib import redirect_stdout
from functools import partial
from time import perf_counter

import numpy as np
import pyttb
import tensorly as tl
from tensorly.decomposition import parafac, tucker

import tensornormal as tn

from . import baselines
from .harness import (
    build_ar1,
    format_duration,
    load_real_data,
    measure_min_durations,
    print_header,
    print_row,
    print_speedup_summary,
)

SIZES = [((100, 100, 100), 5), ((200, 150, 120), 8), ((300, 300, 300), 5), ((40, 35, 30, 45), 4)]
# Peer runs with an error up to this multiple of the error of `tn.fit` count as equally accurate.
MAX_ERROR_RATIO = 1.0001
# A slower peer is timed only once, because timing noise is small relative to its duration.
MAX_REPEATED_SECONDS = 2


def draw_low_rank(shape, rank, congruence, rng):
    """Return a tensor of unit RMS, and its factors, whose columns have cosine `congruence`."""
    mixing = np.linalg.cholesky(congruence + (1 - congruence) * np.eye(rank)).T
    factors = [np.linalg.qr(rng.standard_normal((size, rank))).Q @ mixing for size in shape]
    tensor = tl.cp_to_tensor((np.linspace(1.5, 1, rank), factors))
    return tensor / np.sqrt(np.mean(tensor**2)), factors


def build_cp_peers(x, rank):
    tensor, options = pyttb.tensor(x), {"n_iter_max": 300, "tol": 1e-7, "random_state": 0}
    start = [np.random.default_rng(0).random((size, rank)) for size in x.shape]
    run_als = partial(pyttb.cp_als, tensor, rank, stoptol=1e-6, maxiters=300, printitn=0)
    return [
        partial(parafac, x, rank, init="random", **options),
        partial(parafac, x, rank, init="random", linesearch=True, **options),
        partial(parafac, x, rank, init="svd", svd="randomized_svd", linesearch=True, **options),
        partial(run_als, init=pyttb.ktensor(start)),
        partial(run_als, init="nvecs"),
    ]


def build_tucker_peers(x, ranks):
    run_als = partial(pyttb.tucker_als, pyttb.tensor(x), ranks, stoptol=1e-6, printitn=0)
    return [
        partial(tucker, x, ranks, init="random", tol=1e-6, random_state=0),
        partial(tucker, x, ranks, svd="randomized_svd", tol=1e-6, random_state=0),
        partial(run_als, init="random"),
        partial(run_als, init="nvecs"),
    ]


def compute_error(x, result):
    reconstruction = result[0].full().double() if isinstance(result, tuple) else result.to_tensor()
    return np.sqrt(np.nansum((x - reconstruction) ** 2))


def compare_with_peers(x, run_fit, peers):
    """Return the best peer's time, the time of `run_fit`, and its error divided by that peer's."""
    (tensornormal_time,), (fit,) = measure_min_durations(run_fit)
    fit_error, runs = np.sqrt(np.nansum(fit.residuals**2)), []
    for peer in peers:
        start = perf_counter()
        with redirect_stdout(None):
            result = peer()
        runs.append((perf_counter() - start, compute_error(x, result), peer))
    peer_time, peer_error, peer = min(
        runs, key=lambda run: (max(run[1], MAX_ERROR_RATIO * fit_error), run[0])
    )
    if peer_time < MAX_REPEATED_SECONDS:
        with redirect_stdout(None):
            peer_time = min(peer_time, *measure_min_durations(peer, repeat_count=2)[0])
    return peer_time, tensornormal_time, fit_error / peer_error


def benchmark_least_squares(title, cases, model, build_peers):
    print_header(title, "case", "best peer", "tensornormal", "speed-up", "error / peer's")
    speedups = []
    for name, x, rank in cases:
        run_fit = partial(tn.fit, x, mean=model(rank), covariance="identity")
        peer_time, tensornormal_time, error_ratio = compare_with_peers(
            x, run_fit, build_peers(x, rank)
        )
        speedups.append(peer_time / tensornormal_time)
        print_row(
            name,
            format_duration(peer_time),
            format_duration(tensornormal_time),
            f"{peer_time / tensornormal_time:.1f}",
            f"{error_ratio:.6f}",
        )
    print_speedup_summary(speedups)


def generate_problems():
    rng = np.random.default_rng(0)
    for shape, rank in SIZES:
        for congruence, kind in ((0.0, "separated"), (0.9, "collinear")):
            x = draw_low_rank(shape, rank, congruence, rng)[0] + 0.1 * rng.standard_normal(shape)
            yield f"{shape}, rank {rank}, {kind}", x, rank
    if (amino := load_real_data("amino")) is not None:
        yield "amino, rank 3", amino.values.astype(float), 3


def benchmark_joint_fit():
    rng = np.random.default_rng(1)
    print_header(
        "Default joint CP fit, AR(1) noise",
        "case",
        "plain parafac",
        "tensornormal",
        "time / parafac's",
    )
    for shape, rank in SIZES:
        noise = baselines.draw(1, [build_ar1(size, 0.6) for size in shape], rng)[0]
        x = draw_low_rank(shape, rank, 0.3, rng)[0] + 0.5 * noise
        functions = partial(parafac, x, rank), partial(tn.fit, x, mean=tn.CP(rank))
        (peer_time, tensornormal_time), _ = measure_min_durations(*functions, repeat_count=1)
        print_row(
            f"{shape}, rank {rank}",
            format_duration(peer_time),
            format_duration(tensornormal_time),
            f"{tensornormal_time / peer_time:.2f}",
        )


def main():
    warnings.simplefilter("ignore")
    benchmark_least_squares("Least-squares CP", generate_problems(), tn.CP, build_cp_peers)
    cases = ((name, x, [rank] * x.ndim) for name, x, rank in generate_problems())
    benchmark_least_squares("Least-squares Tucker", cases, tn.Tucker, build_tucker_peers)
    benchmark_joint_fit()
