"""Compare the nugget fit with L-BFGS on PyTorch's automatic gradients of the same likelihood."""

from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

import numpy as np

import tensornormal as tn
from tensornormal.covariance.nonseparable.two_terms import Nugget
from tensornormal.estimation.optimizer import OptimizerOptions
from tensornormal.estimation.problem import create_problem
from tensornormal.estimation.reweighting import repeat_fit

from .harness import (
    build_ar1,
    format_duration,
    load_real_data,
    measure_min_durations,
    print_header,
    print_row,
    print_speedup_summary,
)

# The shapes of the simulated data, with the observations first, and the nugget's average variance.
CASES = [((200, 10, 15), 0.3), ((100, 8, 12, 20), 0.3), ((100, 40, 60), 0.3), ((500, 20, 30), 1.0)]
# Each method may end this far below the maximum, per cell. L-BFGS is told the maximum.
TOLERANCE = 1e-7
MAX_EVALUATION_COUNT = 700


def draw_data(shape, nugget_variance):
    """Return correlated noise plus a nugget, each with unequal variances along every mode."""
    rng = np.random.default_rng(0)
    signal, nugget = rng.standard_normal((2, *shape))
    for axis, size in enumerate(shape[1:], 1):
        root = np.linalg.cholesky(build_ar1(size, 0.8)) * rng.lognormal(0, 0.3, (size, 1))
        signal = np.moveaxis(np.tensordot(root, signal, (1, axis)), 0, axis)
        nugget *= rng.lognormal(0, 0.3, (size, *[1] * (len(shape) - axis - 1)))
    return signal + nugget_variance**0.5 * nugget


def fit_by_scoring(data, start):
    result = repeat_fit(create_problem(data), start, OptimizerOptions(TOLERANCE))
    return result.log_likelihood, result.sweep_count


def fit_by_lbfgs(data, start, target, is_preconditioned):
    """Optimize the log-Cholesky roots and log variances, until the likelihood reaches `target`.

    If `is_preconditioned`, the roots are relative to those of `start`.
    """
    import torch

    residuals = torch.tensor(data - data.mean(axis=0))
    first, second = start.covariance.list_terms()
    order = len(first.factors)
    roots, deviations = [], []
    for dense, diagonal in zip(first.factors, second.factors, strict=True):
        roots.append(torch.tensor(dense.build_root_matrix() * first.scale ** (0.5 / order)))
        deviations.append(torch.tensor(diagonal.deviations * second.scale ** (0.5 / order)))
    if is_preconditioned:
        triangles = [torch.zeros_like(root) for root in roots]
    else:
        triangles = [torch.linalg.cholesky(root @ root.T).contiguous() for root in roots]
        triangles = [each.tril(-1) + each.diagonal().log().diag() for each in triangles]
        roots = [torch.eye(len(root), dtype=root.dtype) for root in roots]
    triangles = [triangle.requires_grad_() for triangle in triangles]
    logs = [torch.zeros_like(vector, requires_grad=True) for vector in deviations]
    history = []

    def compute_loss():
        optimizer.zero_grad()
        rotated, eigenvalues, log_det = residuals, [], 0.0
        for root, triangle, deviation, log in zip(roots, triangles, deviations, logs, strict=True):
            scales = deviation * log.exp()
            scaled = root @ (triangle.tril(-1) + triangle.diagonal().exp().diag()) / scales[:, None]
            values, vectors = torch.linalg.eigh(scaled @ scaled.T)
            rotated = torch.tensordot(rotated, vectors / scales[:, None], ([1], [0]))
            eigenvalues.append(values)
            log_det = log_det + 2 * scales.log().mean()
        spectrum = 1 + reduce(lambda x, y: x[..., None] * y, eigenvalues)
        loss = log_det + (spectrum.log() + rotated.square().mean(0) / spectrum).mean()
        loss = (loss + np.log(2 * np.pi)) / 2
        history.append(-loss.item())
        if history[-1] > target:
            raise StopIteration
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS(
        triangles + logs,
        max_iter=MAX_EVALUATION_COUNT,
        max_eval=MAX_EVALUATION_COUNT,
        tolerance_grad=0,
        tolerance_change=1e-15,
        line_search_fn="strong_wolfe",
    )
    with suppress(StopIteration):
        optimizer.step(compute_loss)
    return max(history), len(history)


def list_data_sets():
    for shape, nugget_variance in CASES:
        yield "simulated", draw_data(shape, nugget_variance)
    if (serology := load_real_data("covid_serology")) is not None:
        yield "covid_serology", serology.values
        yield "sugar", load_real_data("sugar").dropna("emission").values


def main():
    print_header(
        "Nugget, from the same start: time (sweeps or evaluations)",
        *("Data", "Shape", "Scoring", "L-BFGS", "Speed-up", "Preconditioned L-BFGS", "Speed-up"),
    )
    speedups = []
    for name, values in list_data_sets():
        data = values.astype(float)
        separable = tn.fit(data, 0, covariance="full").record.model
        start = replace(separable, covariance=Nugget.extend(separable.covariance))
        maximum, sweep_count = fit_by_scoring(data, start)
        fit_by_lbfgs(data, start, -np.inf, False)  # PyTorch loads its optimizers on first use
        (ours, *durations), (_, *results) = measure_min_durations(
            partial(fit_by_scoring, data, start),
            *(
                partial(fit_by_lbfgs, data, start, maximum - TOLERANCE, flag)
                for flag in (False, True)
            ),
            repeat_count=1,
        )
        cells = [f"{format_duration(ours)} ({sweep_count})"]
        for duration, (reached, count) in zip(durations, results, strict=True):
            deficit = maximum - reached
            note = f", ends {deficit:.0e} lower" if deficit > TOLERANCE else ""
            cells += [f"{format_duration(duration)} ({count}{note})", f"{duration / ours:.1f}"]
        print_row(name, " x ".join(map(str, data.shape)), *cells)
        speedups.append(np.divide(durations, ours))
    standard, preconditioned = np.transpose(speedups)
    print_speedup_summary(standard)
    print_speedup_summary(preconditioned, "Speed-up over the preconditioned method")
