"""Random fitting problems, and the properties that every fit must have.

`python tests/random_models.py START STOP` checks a range of seeds and lists the failures.
"""

import sys
import warnings
from dataclasses import dataclass, replace

import dense
import numpy as np
import pytest
from scipy import linalg, stats

import tensornormal as tn

CELLWISE_MEANS = ["free", "groups", "regression"]
SHARED_MEANS = ["zero", "known", "constant", "additive", "linear", "cp", "tucker"]
STRUCTURES = ["auto", "full", "shrunk", "diagonal", "ar1", "exchangeable", "identity"]
MISSING_PATTERNS = ["none", "none", "one cell", "scattered", "fibers", "slice", "observation"]
RELATIONS = ["none", "none", "none", "sum", "sparse", "generic", "flat"]


@dataclass(frozen=True)
class RandomCase:
    """Observations on axis 0, and a model for them.

    `covariates` holds the known mean, the design, the groups or the regressors. `null_direction`
    is a combination of the slices of `null_mode` that has no noise.
    """

    data: np.ndarray
    complete_data: np.ndarray
    mean: str
    covariates: object
    structures: list
    family: str
    null_mode: int
    null_direction: np.ndarray | None
    description: str

    def fit(self):
        """Return the fit, or None if the model is rejected as ill-posed."""
        specifications = {
            "known": lambda: self.covariates,
            "additive": lambda: tn.Additive(self.covariates),
            "linear": lambda: tn.Linear(self.covariates),
            "groups": lambda: tn.Groups(self.covariates),
            "regression": lambda: tn.Regression(self.covariates),
            "cp": lambda: tn.CP(1),
            "tucker": lambda: tn.Tucker(1),
        }
        mean = specifications.get(self.mean, lambda: self.mean)()
        try:
            with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
                return tn.fit(self.data, 0, mean, self.structures, family=self.family)
        except tn.IllPosedError:
            return None

    @property
    def has_observation_covariates(self):
        return self.mean in ("groups", "regression")


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, rng.choice([1, 2, 2, 2, 3])).tolist())
    while np.prod(shape) > 60:
        shape = tuple(max(size - 1, 1) for size in shape)
    observation_count = int(
        rng.choice([1, 4, 8, 20, 20, 40, 40]) if np.prod(shape) > 20 else rng.choice([20, 40])
    )
    means = SHARED_MEANS[: 7 if len(shape) > 1 else 5] + CELLWISE_MEANS * 2 * (
        observation_count > 1
    )
    mean = str(rng.choice(means))
    structures = rng.choice(STRUCTURES, len(shape)).tolist()
    if rng.random() < 0.3:
        structures = ["auto"] * len(shape)
    family = "t" if observation_count >= 20 and rng.random() < 0.2 else "normal"

    null_mode = int(np.argmax(shape))
    relation = str(rng.choice(RELATIONS)) if shape[null_mode] > 2 else "none"
    direction = draw_null_direction(relation, shape[null_mode], rng)
    noise = dense.draw_observations(
        dense.build_centered_parameters(*(dense.draw_factor(size, rng) for size in shape)),
        observation_count,
        seed,
    )
    if family == "t":
        noise *= np.sqrt(6 / rng.chisquare(6, (observation_count, *[1] * len(shape))))
    signal, covariates = draw_mean(mean, observation_count, shape, rng)
    if direction is not None:
        structures[null_mode] = str(rng.choice(STRUCTURES[:3]))
        projector = np.eye(len(direction)) - np.outer(direction, direction) / (
            direction @ direction
        )
        noise = dense.multiply_mode(noise, projector, null_mode)
        if mean in ("cp", "tucker"):
            signal = dense.multiply_mode(signal, projector, null_mode)
    pattern = str(rng.choice(MISSING_PATTERNS))
    data = np.where(draw_missing_mask(pattern, noise.shape, rng), np.nan, signal + noise)
    description = (
        f"{observation_count} x {shape}, {mean}, {structures}, {family}, {pattern}, {relation}"
    )
    return RandomCase(
        data,
        signal + noise,
        mean,
        covariates,
        structures,
        family,
        null_mode,
        direction,
        description,
    )


def draw_null_direction(relation, size, rng):
    weights = {
        "sum": np.ones(size),
        "sparse": np.append([1, -0.5, -0.5], np.zeros(max(size - 3, 0))),
        "generic": rng.choice([-1, 1], size) * rng.uniform(0.5, 2, size),
        "flat": np.eye(size)[0],
    }
    return rng.permutation(weights[relation]) if relation in weights else None


def draw_mean(mean, observation_count, shape, rng):
    """Return the true mean of each observation, and `RandomCase.covariates`."""
    vectors, covariates = np.ix_(*(rng.normal(1, 1, size) for size in shape)), None
    if mean in ("free", "known"):
        signal = covariates = rng.normal(size=shape)
    elif mean == "groups":
        covariates = np.arange(observation_count) % 2
        signal = rng.normal(size=(2, *shape))[covariates]
    elif mean == "regression":
        covariates = rng.normal(size=observation_count)
        signal = 1 + np.multiply.outer(covariates, rng.normal(size=shape))
    elif mean == "additive":
        covariates = [mode for mode in range(len(shape)) if rng.random() < 0.7]
        signal = sum((vectors[mode] for mode in covariates), start=2.0)
    elif mean == "linear":
        covariates = np.stack([np.ones(shape), rng.normal(size=shape)], axis=-1)
        signal = covariates @ [2.0, 1.0]
    elif mean in ("cp", "tucker"):
        signal = np.prod(np.broadcast_arrays(*vectors), axis=0)
        signal *= 5 / np.sqrt(np.mean(signal**2))
    else:
        signal = 2.0 * (mean == "constant")
    return np.broadcast_to(signal, (observation_count, *shape)), covariates


def draw_missing_mask(pattern, shape, rng):
    mask = np.zeros(shape, bool)
    if pattern == "one cell":
        mask.flat[rng.integers(mask.size)] = True
    elif pattern == "scattered":
        mask = rng.random(shape) < rng.choice([0.03, 0.1])
    elif pattern == "fibers" and len(shape) > 2:
        mask |= rng.random((*shape[:-1], 1)) < 0.15
    elif pattern == "slice" and shape[1] > 1:
        mask[: max(shape[0] // 4, 1), rng.integers(shape[1])] = True
    elif pattern == "observation" and shape[0] > 4:
        mask[rng.integers(shape[0])] = True
    return mask


def compute_dense_log_likelihood(fit, data):
    """Sum each observation's density in an orthonormal basis of its observed cells' support."""
    distribution, total = fit.distribution, 0.0
    factors = [np.nan_to_num(factor) for factor in distribution.covariances]
    eigenpairs = [np.linalg.eigh(factor) for factor in factors]
    roots = [
        (vectors * np.sqrt(abs(values)))[:, values > 1e-13 * values[-1]]
        for values, vectors in eigenpairs
    ]
    root = dense.compute_kronecker_product(roots) * distribution.scale**0.5
    for residual in dense.flatten_observations(data - fit.fitted):
        is_observed = ~np.isnan(residual)
        if not abs(root[is_observed]).any():
            continue
        basis = linalg.orth(root[is_observed], rcond=1e-7)
        reduced = basis.T @ root[is_observed]
        arguments = {"x": basis.T @ residual[is_observed]}
        if np.isfinite(fit.df):
            total += stats.multivariate_t.logpdf(**arguments, shape=reduced @ reduced.T, df=fit.df)
        else:
            total += stats.multivariate_normal.logpdf(**arguments, cov=reduced @ reduced.T)
    return total


def get_ranks(fit):
    return [np.linalg.matrix_rank(correlation, 1e-12) for correlation in get_correlations(fit)]


def get_correlations(fit):
    for factor in map(np.nan_to_num, fit.distribution.covariances):
        deviations = np.sqrt(np.where(factor.diagonal() > 0, factor.diagonal(), 1))
        yield factor / deviations / deviations[:, None]


def assert_equivalent(fit, other, data, scale=1.0, log_jacobian=0.0, check_likelihood=True):
    """Assert that `other`, fitted to `data` in other units, is the same model as `fit`."""
    assert other is not None
    assert get_ranks(other) == get_ranks(fit)
    assert other.n_parameters == fit.n_parameters
    if check_likelihood:
        expected = fit.log_likelihood - log_jacobian
        assert other.log_likelihood == pytest.approx(expected, abs=1e-4 * data.size)
    errors = abs(other.residuals / scale - fit.residuals)
    assert np.nanmax(errors) < 1e-2 * np.nanstd(data)


def check_properties(seed):
    """Assert the properties for one problem. Return whether it has a converged fit."""
    problem, rng = draw_problem(seed), np.random.default_rng([seed, 1])
    data, fit = problem.data, problem.fit()
    if fit is None:
        return False
    covariates = problem.covariates if problem.has_observation_covariates else None
    assert fit.score(data, covariates).sum() == pytest.approx(
        fit.log_likelihood, abs=1e-6 * data.size
    )
    if not fit.converged:
        return False
    expected = compute_dense_log_likelihood(fit, data)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6 * data.size)
    check_support(problem, fit)

    order = rng.permutation(len(data))
    covariates = problem.covariates[order] if covariates is not None else problem.covariates
    reordered = replace(problem, data=data[order], covariates=covariates).fit()
    assert reordered.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-4 * data.size)

    has_full_rank = get_ranks(fit) == list(data.shape[1:])
    unit, observed_mask = 10.0 ** rng.integers(-20, 20), ~np.isnan(data)
    covariates = problem.covariates * unit if problem.mean == "known" else problem.covariates
    rescaled = replace(problem, data=data * unit, covariates=covariates).fit()
    assert_equivalent(fit, rescaled, data, unit, observed_mask.sum() * np.log(unit), has_full_rank)

    if problem.mean not in ("zero", "cp", "tucker"):
        offset = 10.0 ** rng.integers(1, 7)
        covariates = problem.covariates + offset if problem.mean == "known" else problem.covariates
        shifted = replace(problem, data=data + offset, covariates=covariates).fit()
        assert_equivalent(fit, shifted, data)

    mode = problem.null_mode
    if problem.mean in ("zero", *CELLWISE_MEANS) and problem.structures[mode] in STRUCTURES[1:4]:
        units = 10.0 ** rng.uniform(-4, 4, data.shape[mode + 1])
        units = units.reshape(-1, *[1] * (data.ndim - mode - 2))
        rescaled = replace(problem, data=data * units).fit()
        assert_equivalent(
            fit, rescaled, data, units, np.sum(observed_mask * np.log(units)), has_full_rank
        )
    return True


def check_support(problem, fit):
    """With enough fibers, the fit has the true null direction and no other."""
    data, mode = problem.data, problem.null_mode
    if len(data) < 20:
        return
    expected = list(data.shape[1:])
    if problem.null_direction is not None:
        is_constant_slice = np.count_nonzero(problem.null_direction) == 1
        # A noiseless slice is dropped only if least squares fits it; it must not bias the mean.
        if is_constant_slice and problem.mean in ("constant", "additive", "linear"):
            return
        expected[mode] -= 1
    assert get_ranks(fit) == expected


if __name__ == "__main__":
    import traceback

    warnings.simplefilter("error")
    outcomes = []
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes.append("converged" if check_properties(seed) else "rejected or not converged")
        except Exception as error:
            outcomes.append("failed")
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f"{frame.name}:{frame.lineno}" for frame in frames[1:]]
            print(
                seed, draw_problem(seed).description, lines[:1] + lines[1:][-2:], repr(error)[:99]
            )
    print({outcome: outcomes.count(outcome) for outcome in set(outcomes)})
