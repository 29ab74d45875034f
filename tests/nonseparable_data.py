"""Data whose covariance is not one Kronecker product, drawn from dense matrices."""

import dense
import numpy as np

SHAPE = (4, 3, 2)


def build_covariance(kind, shape=SHAPE, seed=0):
    """Return the covariance of the cells in C order. `kind` is None for a separable one."""
    rng = np.random.default_rng(seed)

    def draw_product(condition):
        factors = [dense.draw_factor(size, rng, condition) for size in shape]
        return dense.compute_kronecker_product(factors[::-1])

    product, size = draw_product(20), np.prod(shape)
    scales, directions = np.exp(0.4 * rng.standard_normal(size)), rng.standard_normal((size, 2))
    spikes = np.linalg.cholesky(product) @ directions
    return {
        None: product,
        "nugget": product + 0.5 * np.eye(size),
        "two_terms": product + draw_product(100) / 2,
        "cell_variance": product * np.outer(scales, scales),
        "core": product + spikes @ spikes.T / 2,
    }[kind]


def draw_data(kind, count, shape=SHAPE, seed=0, missing_fraction=0.0):
    rng = np.random.default_rng([seed, 1])
    root = np.linalg.cholesky(build_covariance(kind, shape, seed))
    data = 3 + (rng.standard_normal((count, len(root))) @ root.T).reshape(count, *shape)
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data)
