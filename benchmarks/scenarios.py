"""The correct and the misspecified models on which the checks are calibrated."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import chi2

import tensornormal as tn

from . import baselines
from .harness import build_ar1

SMALL_SHAPE, LARGE_SHAPE = (6, 5, 4), (20, 15, 12)


def build_ar1_factor(size, rng):
    return build_ar1(size, 0.6)


def draw_full_factor(size, rng):
    loadings = rng.standard_normal((size, 2 * size)) * rng.uniform(0.5, 2, (size, 1))
    return loadings @ loadings.T / (2 * size)


def build_varied_factor(size, rng):
    """Return a different covariance structure for each mode of `LARGE_SHAPE`."""
    return {20: build_ar1(size, 0.7), 15: np.diag(rng.uniform(0.3, 3, size))}.get(
        size, np.eye(size)
    )


def build_mixed_factor(size, rng):
    """Return an AR(1), a mildly unequal diagonal or a full factor, which BIC tends to simplify."""
    if size == 8:
        return build_ar1(size, 0.6)
    return np.diag(rng.uniform(0.5, 2, size)) if size == 6 else draw_full_factor(size, rng)


@dataclass(frozen=True)
class Scenario:
    """A generator of `n` observations, a perturbation of their noise, and the model to fit.

    The length of `name` is part of the random seed, so changing it changes the results.
    """

    name: str
    n: int = 30
    shape: tuple = SMALL_SHAPE
    build_factor: Callable = build_ar1_factor
    mean: str = "free"
    options: dict = field(default_factory=dict)
    missing_fraction: float = 0.0
    held_out_count: int = 0
    has_known_parameters: bool = False
    df: float = 0.0  # the degrees of freedom of t-distributed observations; 0 for normal ones
    perturb_noise: Callable = lambda noise, rng, draw_noise: noise

    def build_case(self, rng):
        """Return the arguments of `tn.diagnose`: a model, new data or None, and options."""
        factors = [self.build_factor(size, rng) for size in self.shape]
        count = self.n + self.held_out_count
        noise = self.perturb_noise(
            baselines.draw(count, factors, rng),
            rng,
            lambda other_factors: baselines.draw(count, other_factors, rng),
        )
        if self.df:
            noise *= np.sqrt(self.df / rng.chisquare(self.df, (count, *[1] * len(self.shape))))
        signal, mean, covariates = self._draw_mean(count, rng)
        data = np.where(rng.random(noise.shape) < self.missing_fraction, np.nan, signal + noise)
        if self.has_known_parameters:
            return tn.TensorNormal(signal, factors), data, {}
        train_data, sample_dim = (data[: self.n], 0) if self.n > 1 else (data[0], None)
        fit = tn.fit(train_data, sample_dim, mean, **self.options)
        return (fit, data[self.n :], covariates) if self.held_out_count else (fit, None, {})

    def _draw_mean(self, count, rng):
        """Return the true mean, its specification, and the covariates of held-out observations."""
        if self.mean == "regression":
            covariates = rng.standard_normal((count, 2))
            signal = np.tensordot(covariates, rng.standard_normal((2, *self.shape)), 1)
            new_options = {"covariates": covariates[self.n :]}
            return signal, tn.Regression(covariates[: self.n]), new_options
        if self.mean == "groups":
            groups = np.arange(count) * 3 // count
            return rng.standard_normal((3, *self.shape))[groups], tn.Groups(groups), {}
        if self.mean == "additive":
            return sum(np.ix_(*map(rng.standard_normal, self.shape))), tn.Additive(), {}
        if self.mean in ("cp", "tucker"):
            core = rng.standard_normal((2, 2, 2)) / 2
            if self.mean == "cp":
                core[:] = 0
            core[0, 0, 0] = core[1, 1, 1] = 1.5
            factors = [rng.standard_normal((size, 2)) for size in self.shape]
            signal = np.einsum("abc,ia,jb,kc->ijk", core, *factors)
            return signal, tn.CP(2) if self.mean == "cp" else tn.Tucker(2), {}
        signal = rng.standard_normal(self.shape)  # drawn for every mean, as later draws follow it
        return signal if self.mean == "free" else np.zeros(self.shape), self.mean, {}

    def compute_naive_p_value(self, model, new_data, checks):
        """Return the p-value of a textbook χ² test, or NaN if none applies.

        For `new_data`, the statistic is Q. For the training data, it is the likelihood ratio for
        separability of the last two modes, which requires full factors and no missing cells.
        """
        if self.df:
            return np.nan
        if new_data is not None:
            return chi2.sf(checks.table.statistic["norm"], np.isfinite(new_data).sum())
        if self.options.get("covariance") != "full" or self.missing_fraction or self.n == 1:
            return np.nan
        data = model.fitted + model.residuals
        mean = model.fitted.reshape(*data.shape[:-2], -1)
        try:
            merged_fit = tn.fit(data.reshape(mean.shape), 0, mean, "full")
        except tn.IllPosedError:
            return np.nan
        extra_parameter_count = (
            merged_fit.n_parameters - tn.fit(data, 0, model.fitted, "full").n_parameters
        )
        return chi2.sf(
            2 * (merged_fit.log_likelihood - model.log_likelihood), extra_parameter_count
        )


FULL, AR1, SHRUNK = ({"covariance": structure} for structure in ("full", "ar1", "shrunk"))
T_FAMILY = {"family": "t"}
ONE_LARGE_TENSOR = {"n": 1, "shape": LARGE_SHAPE}
ONE_SMALL_TENSOR = {"n": 1, "shape": (8, 6, 5), "build_factor": build_mixed_factor}

TRUE_MODELS = [
    Scenario("30 x (6, 5, 4), known parameters", has_known_parameters=True),
    Scenario(
        "30 x (6, 5, 4), known parameters, 20% NaNs",
        has_known_parameters=True,
        missing_fraction=0.2,
    ),
    Scenario("30 x (6, 5, 4), free mean, full", build_factor=draw_full_factor, options=FULL),
    Scenario("60 x (8, 6), groups, full", 60, (8, 6), draw_full_factor, "groups", FULL),
    Scenario("30 x (6, 5, 4), free mean, AR(1)", options=AR1),
    Scenario("30 x (6, 5, 4), free mean, shrunk", options=SHRUNK),
    Scenario("30 x (6, 5, 4), regression, auto", build_factor=draw_full_factor, mean="regression"),
    Scenario("10 x (6, 5, 4), CP mean, full", 10, mean="cp", options=FULL),
    Scenario("30 x (6, 5, 4), free mean, auto, 20% NaNs", missing_fraction=0.2),
    Scenario("30 x (6, 5, 4), free mean, auto, 15 held out", held_out_count=15),
    Scenario(
        "30 x (6, 5, 4), regression, AR(1), 15 held out",
        mean="regression",
        options=AR1,
        held_out_count=15,
    ),
    Scenario(
        "30 x (6, 5, 4), free mean, auto, 15 held out, 10% NaNs",
        held_out_count=15,
        missing_fraction=0.1,
    ),
    Scenario("30 x (6, 5, 4), t(5) data, t family, free mean", df=5, options=T_FAMILY),
    Scenario(
        "60 x (8, 6), t(5) data, t family, groups",
        60,
        (8, 6),
        mean="groups",
        df=5,
        options=T_FAMILY,
    ),
    Scenario(
        "30 x (6, 5, 4), t(5) data, t family, 15 held out",
        df=5,
        options=T_FAMILY,
        held_out_count=15,
    ),
    Scenario(
        "30 x (6, 5, 4), t(5) data, t family, 10% NaNs",
        df=5,
        options=T_FAMILY,
        missing_fraction=0.1,
    ),
    Scenario(
        "one (20, 15, 12), additive mean, auto",
        **ONE_LARGE_TENSOR,
        build_factor=build_varied_factor,
        mean="additive",
    ),
    Scenario("one (20, 15, 12), CP mean, auto", **ONE_LARGE_TENSOR, mean="cp"),
    Scenario("one (20, 15, 12), CP mean, shrunk", **ONE_LARGE_TENSOR, mean="cp", options=SHRUNK),
    Scenario(
        "one (20, 15, 12), Tucker mean, AR(1)", **ONE_LARGE_TENSOR, mean="tucker", options=AR1
    ),
    Scenario(
        "one (20, 15, 12), CP mean, AR(1), 5% NaNs",
        **ONE_LARGE_TENSOR,
        mean="cp",
        options=AR1,
        missing_fraction=0.05,
    ),
    Scenario("one (8, 6, 5), mixed factors, zero mean, auto", **ONE_SMALL_TENSOR, mean="zero"),
    Scenario(
        "one (8, 6, 5), mixed factors, constant mean, auto", **ONE_SMALL_TENSOR, mean="constant"
    ),
    Scenario("one (8, 6, 5), mixed factors, CP mean, auto", **ONE_SMALL_TENSOR, mean="cp"),
]


def add_kronecker_term(noise, rng, draw_noise):
    return noise + 0.3 * draw_noise([build_ar1(size, -0.6) for size in noise.shape[1:]])


def add_nugget(noise, rng, draw_noise):
    return noise + 0.05**0.5 * rng.standard_normal(noise.shape)


def scale_cells(noise, rng, draw_noise):
    return noise * np.exp(0.2 * rng.standard_normal(noise.shape[1:]))


def draw_t_cells(noise, rng, draw_noise):
    roots = [np.linalg.cholesky(build_ar1(size, 0.6)) for size in noise.shape[1:]]
    return baselines.multiply_modes(rng.standard_t(5, noise.shape), roots)


def build_doubling(*index):
    def perturb_noise(noise, rng, draw_noise):
        noise[index] *= 2
        return noise

    return perturb_noise


def shift_cell(noise, rng, draw_noise):
    noise[3, 2, 2, 1] += 2
    return noise


def correlate_observations(noise, rng, draw_noise):
    return np.tensordot(np.linalg.cholesky(build_ar1(len(noise), 0.05)), noise, 1)


def add_component(noise, rng, draw_noise):
    vectors = [rng.standard_normal(size) for size in noise.shape[1:]]
    term = np.einsum("i,j,k->ijk", *vectors)
    return noise + 0.15 * term / np.sqrt(np.mean(term**2))


MISSPECIFIED_MODELS = [
    (
        Scenario(
            "s.d. 5% too small, known parameters",
            has_known_parameters=True,
            perturb_noise=lambda x, *_: 1.05 * x,
        ),
        "norm",
    ),
    (
        Scenario("exchangeable fitted to AR(1) 0.6", options={"covariance": "exchangeable"}),
        "mode_covariance",
    ),
    (
        Scenario("a second Kronecker term, 0.3 of the s.d.", perturb_noise=add_kronecker_term),
        "separability",
    ),
    (
        Scenario(
            "the same, one tensor",
            **ONE_LARGE_TENSOR,
            mean="zero",
            options=AR1,
            perturb_noise=add_kronecker_term,
        ),
        "separability",
    ),
    (
        Scenario(
            "the same, one tensor, auto",
            **ONE_LARGE_TENSOR,
            mean="zero",
            perturb_noise=add_kronecker_term,
        ),
        "separability",
    ),
    (Scenario("added white noise of variance 0.05", perturb_noise=add_nugget), "nugget"),
    (
        Scenario(
            "the same, one tensor",
            **ONE_LARGE_TENSOR,
            mean="zero",
            options=AR1,
            perturb_noise=add_nugget,
        ),
        "nugget",
    ),
    (
        Scenario(
            "the same, one tensor, auto", **ONE_LARGE_TENSOR, mean="zero", perturb_noise=add_nugget
        ),
        "nugget",
    ),
    (Scenario("each cell's s.d. off by about 20%", perturb_noise=scale_cells), "cell_variance"),
    (Scenario("t(5) cells", perturb_noise=draw_t_cells), "tails"),
    (Scenario("t(5) observations, normal family", df=5), "observation"),
    (Scenario("one observation doubled", perturb_noise=build_doubling(3)), "observation"),
    (Scenario("one slice of one observation doubled", perturb_noise=build_doubling(3, 2)), "slice"),
    (Scenario("one cell moved by 2 s.d.", perturb_noise=shift_cell), "cell"),
    (Scenario("AR(1) 0.05 across observations", perturb_noise=correlate_observations), "serial"),
    (
        Scenario(
            "a missed component, 0.15 of the s.d., one tensor",
            **ONE_LARGE_TENSOR,
            mean="cp",
            perturb_noise=add_component,
        ),
        "leftover_rank",
    ),
]
