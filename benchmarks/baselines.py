"""Textbook NumPy implementations, which the benchmarks use as baselines."""

from functools import reduce
from math import prod

import numpy as np
from array_api_compat import array_namespace


def _get_namespace(x):
    return np if type(x) is np.ndarray else array_namespace(x)


def multiply_modes(x, matrices):
    """Multiply the axes of `x` after the first by `matrices`; None skips an axis."""
    xp = _get_namespace(x)
    for axis, matrix in enumerate(matrices, 1):
        if matrix is not None:
            x = xp.moveaxis(xp.tensordot(matrix, x, axes=([1], [axis])), 0, axis)
    return x


def draw(n, factors, rng):
    """Draw `n` zero-mean normal tensors with the covariance `factors`."""
    noise = rng.standard_normal((n, *(len(factor) for factor in factors)))
    return np.ascontiguousarray(multiply_modes(noise, map(np.linalg.cholesky, factors)))


def flip_flop(residuals, tol=1e-8):
    """Return the maximized log-likelihood of full factors, whitening anew for every update."""
    xp, sizes = _get_namespace(residuals), residuals.shape[1:]
    inverse_roots = [xp.eye(size, dtype=residuals.dtype, device=residuals.device) for size in sizes]
    previous_log_det = 0.0
    while True:
        for mode, size in enumerate(sizes):
            inverse_roots[mode] = None
            fibers = xp.moveaxis(multiply_modes(residuals, inverse_roots), mode + 1, 0).reshape(
                size, -1
            )
            covariance = fibers @ fibers.T / fibers.shape[1]
            inverse_roots[mode] = xp.linalg.inv(xp.linalg.cholesky(covariance))
        log_det = -2 * float(sum(xp.log(root.diagonal()).mean() for root in inverse_roots))
        if abs(log_det - previous_log_det) < tol:
            return -0.5 * prod(residuals.shape) * (1 + np.log(2 * np.pi) + log_det)
        previous_log_det = log_det


def dense_logpdf(residual, factors):
    """Return the log-density of the cells that are not NaN, from their dense covariance."""
    from scipy.linalg import solve_triangular

    observed_indices = np.flatnonzero(~np.isnan(residual))
    root = np.linalg.cholesky(reduce(np.kron, factors)[observed_indices[:, None], observed_indices])
    whitened = solve_triangular(root, residual.ravel()[observed_indices], lower=True)
    return (
        -0.5 * (whitened @ whitened + len(whitened) * np.log(2 * np.pi))
        - np.log(root.diagonal()).sum()
    )
