"""Slow, simple reference implementations and data generators, independent of the package.

Cells are flattened with the first mode fastest, and observations lie on axis 0.
"""

from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import optimize

LOG_2PI = np.log(2 * np.pi)


class Parameters(NamedTuple):
    """The arguments of a tensor-normal distribution."""

    mean: np.ndarray
    covariances: list
    scale: float


def get_parameters(distribution):
    factors = [np.asarray(factor) for factor in distribution.covariances]
    return Parameters(np.asarray(distribution.mean), factors, distribution.scale)


# Problems


def draw_factor(size, rng, condition=20.0):
    """Return a covariance with random eigenvectors and the condition number `condition`."""
    eigenvectors = np.linalg.qr(rng.standard_normal((size, size))).Q
    matrix = (eigenvectors * np.geomspace(1, condition, size)) @ eigenvectors.T / condition**0.5
    return (matrix + matrix.T) / 2


def build_ar1(size, rho):
    return float(rho) ** abs(np.subtract.outer(np.arange(size), np.arange(size)))


def build_exchangeable(size, rho):
    return (1 - rho) * np.eye(size) + rho


def draw_parameters(shape, seed=0, condition=20.0):
    rng = np.random.default_rng(seed)
    return Parameters(
        rng.standard_normal(shape), [draw_factor(size, rng, condition) for size in shape], 1.7
    )


def build_centered_parameters(*factors):
    return Parameters(np.zeros([len(matrix) for matrix in factors]), list(factors), 1.0)


def draw_observations(parameters, n, seed=1):
    x = np.random.default_rng(seed).standard_normal((n, *parameters.mean.shape))
    for mode, matrix in enumerate(parameters.covariances):
        x = multiply_mode(x, np.linalg.cholesky(matrix), mode)
    return np.ascontiguousarray(parameters.mean + parameters.scale**0.5 * x)


def draw_data(n, shape, seed=0, condition=20.0):
    return draw_observations(draw_parameters(shape, seed, condition), n, seed + 1000)


def draw_labeled_data(n=30, seed=0):
    """Return `n` trials of 4 channels by 5 times."""
    coords = {
        "trial": 100 + np.arange(n),
        "channel": ["Fz", "Cz", "Pz", "Oz"],
        "time": 0.5 * np.arange(5),
    }
    return xr.DataArray(draw_data(n, (4, 5), seed), coords)


# The dense Gaussian


def flatten_observations(x):
    return np.array([observation.ravel(order="F") for observation in np.asarray(x)])


def compute_kronecker_product(matrices):
    return reduce(np.kron, matrices[::-1])


def build_covariance(parameters):
    return parameters.scale * compute_kronecker_product(parameters.covariances)


def compute_matrix_power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


def compute_squared_norms(parameters, x):
    residual = flatten_observations(x - parameters.mean)
    return (residual * np.linalg.solve(build_covariance(parameters), residual.T).T).sum(axis=1)


def compute_log_densities(parameters, x):
    log_det = np.linalg.slogdet(build_covariance(parameters)).logabsdet
    return -(parameters.mean.size * LOG_2PI + log_det + compute_squared_norms(parameters, x)) / 2


def whiten_observations(parameters, x):
    whitened = flatten_observations(x - parameters.mean) @ compute_matrix_power(
        build_covariance(parameters), -0.5
    )
    return np.array([row.reshape(parameters.mean.shape, order="F") for row in whitened])


def compute_scatter(parameters, x, mode):
    """Return the sum of y yᵀ over a mode's fibers, whitened by the scale and the other factors."""
    factors = [
        np.eye(len(factor)) if index == mode else factor
        for index, factor in enumerate(parameters.covariances)
    ]
    fibers = unfold_mode(whiten_observations(parameters._replace(covariances=factors), x), mode)
    return fibers @ fibers.T


def compute_kl_divergence(parameters, other):
    ratio = np.linalg.solve(build_covariance(other), build_covariance(parameters))
    shift = compute_squared_norms(other, parameters.mean[None])[0]
    return (ratio.trace() - len(ratio) - np.linalg.slogdet(ratio).logabsdet + shift) / 2


# Mode by mode, for problems too large for the dense Gaussian


def unfold_mode(x, mode):
    return np.moveaxis(x, mode + 1, 0).reshape(x.shape[mode + 1], -1)


def multiply_mode(x, matrix, mode):
    return np.moveaxis(np.tensordot(matrix, x, (1, mode + 1)), 0, mode + 1)


def compute_log_likelihood(parameters, x):
    whitened, log_det = x - parameters.mean, np.log(parameters.scale)
    for mode, matrix in enumerate(parameters.covariances):
        root = np.linalg.cholesky(matrix)
        whitened = multiply_mode(whitened, np.linalg.inv(root), mode)
        log_det += 2 * np.log(root.diagonal()).mean()
    return -(whitened.size * (LOG_2PI + log_det) + (whitened**2).sum() / parameters.scale) / 2


def run_flip_flop(residual, sweeps=500, tol=1e-13):
    """Return the maximum log-likelihood of `residual` under full factors, and its whitening."""
    whitened, log_det = np.asarray(residual, float), 0.0
    for sweep in range(sweeps):
        previous_log_det = log_det
        for mode in range(whitened.ndim - 1):
            fibers = unfold_mode(whitened, mode)
            root = np.linalg.cholesky(fibers @ fibers.T / fibers.shape[1])
            whitened = multiply_mode(whitened, np.linalg.inv(root), mode)
            log_det += 2 * np.log(root.diagonal()).mean()
        if sweep and previous_log_det - log_det < tol:
            break
    return -whitened.size * (LOG_2PI + log_det + 1) / 2, whitened


def maximize_with_full_factors(x):
    """Return the maximum log-likelihood under a free mean and full factors."""
    x = np.asarray(x, float)
    return run_flip_flop(x - x.mean(axis=0))[0]


# Structures


def count_parameters(structure, size):
    """Return the number of parameters that `build_factor` takes."""
    if not isinstance(structure, str) or structure == "identity":
        return 0
    return {"full": size * (size + 1) // 2 - 1, "diagonal": size - 1}.get(structure, 1)


def build_factor(structure, size, parameters):
    """Return a factor from unconstrained parameters; zeros give the identity."""
    if not isinstance(structure, str):
        return structure
    if structure == "identity":
        return np.eye(size)
    if structure == "ar1":
        return build_ar1(size, np.tanh(parameters[0]))
    if structure == "exchangeable":
        return build_exchangeable(size, 1 - size / (np.exp(parameters[0]) + size - 1))
    root = np.diag(np.exp(np.append(0, parameters[: size - 1])))
    if structure == "full":
        root[np.tril_indices(size, -1)] = parameters[size - 1 :]
    return root @ root.T


def maximize_numerically(x, structures, mean="free", scale=None):
    """Return the largest dense log-likelihood that a general-purpose optimizer finds."""
    shape, rows = x.shape[1:], flatten_observations(x)
    counts = list(map(count_parameters, structures, shape, strict=True))

    def compute_loss(parameters):
        factor_parameters = np.split(parameters, np.cumsum(counts))
        matrix = compute_kronecker_product(
            list(map(build_factor, structures, shape, factor_parameters[:-1], strict=True))
        )
        precision = np.linalg.inv(matrix)
        mean_values = rows.mean(axis=0) if mean == "free" else 0.0
        if mean == "constant":
            mean_values = (precision @ rows.mean(axis=0)).sum() / precision.sum()
        mean_square = ((rows - mean_values) @ precision * (rows - mean_values)).mean()
        variance = scale or mean_square
        log_det = np.linalg.slogdet(matrix).logabsdet / len(matrix) + np.log(variance)
        return (LOG_2PI + log_det + mean_square / variance) / 2

    return -x.size * optimize.minimize(compute_loss, np.zeros(sum(counts) + 1), tol=1e-7).fun


def has_unique_maximum(residual):
    """Return whether full factors have a unique maximum, by running the flip-flop algorithm.

    At a maximum, the likelihood is constant along a change of the factors exactly when that change
    leaves the whitened residual unchanged.
    """
    try:
        _, whitened = run_flip_flop(residual, sweeps=3000, tol=1e-12)
    except np.linalg.LinAlgError:
        return False
    changes = [whitened.ravel()]
    for mode, size in enumerate(whitened.shape[1:]):
        fibers = unfold_mode(whitened, mode)
        if abs(fibers @ fibers.T / fibers.shape[1] - np.eye(size)).max() > 1e-4:
            return False
        for row, column in product(range(size), repeat=2):
            if 0 < row >= column:
                change = np.zeros((size, size))
                change[row, column] = change[column, row] = 1
                changes.append(multiply_mode(whitened, change, mode).ravel())
    return np.linalg.matrix_rank(changes, rtol=1e-4) == len(changes)
