"""Measure how often the 95% confidence intervals of a fit contain the true parameters."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

import tensornormal as tn

from .harness import build_ar1, print_header, print_row
from .real_sets import TOLERANCE

RHO, SCALE, SAMPLE_COUNT = 0.6, 2.0, 20


class Setting(NamedTuple):
    mean: str
    n: int = 30
    df: float | None = None
    missing_fraction: float = 0.0
    model_count: int = 400
    simulation_count: int = 99
    size: int = 3
    structure: str = "full"
    cluster_size: int = 1
    family: str | None = None


SETTINGS = [
    Setting("free"),
    Setting("free", n=100, df=8, family="normal"),
    Setting("free", n=40, cluster_size=4),
    Setting("CP", model_count=100),
    Setting("regression", model_count=100),
    Setting("additive", model_count=100),
    Setting("free", n=100, df=5),
    Setting("free", missing_fraction=0.1, model_count=50, simulation_count=19),
    Setting("free", n=8),
    Setting("free", n=10, size=12, model_count=100),
    Setting("free", n=10, size=12, model_count=100, structure="shrunk"),
]


class TrueMean(NamedTuple):
    option: Any
    values: np.ndarray
    parameters: dict[str, np.ndarray]


def build_true_mean(name, n, shape):
    rng = np.random.default_rng(0)
    if name == "free":
        values = rng.normal(size=shape)
        return TrueMean("free", values, {})
    if name == "regression":
        dose, (intercept, slope) = rng.normal(size=n), rng.normal(size=(2, *shape))
        values = intercept + np.multiply.outer(dose, slope)
        return TrueMean(tn.Regression(dose), values, {})
    if name == "additive":
        rows, columns = np.array([-1, 0.2, 0.8]), np.array([0.5, -0.5, 1, -1])
        return TrueMean(tn.Additive(), 3 + np.add.outer(rows, columns), {})
    # Positive columns and well-separated weights already follow the conventions of a fit.
    factors = [np.transpose([np.linspace(1, 0.1, d), np.linspace(0.1, 1, d)]) for d in (*shape, 3)]
    factors, weights = (
        [factor / np.linalg.norm(factor, axis=0) for factor in factors],
        np.array([20.0, 10.0]),
    )
    values = np.einsum("r,ir,jr,kr->ijk", weights, *factors)
    loadings = np.concat([factor.T.ravel() for factor in factors])
    return TrueMean(tn.CP(2), values, {"weight": weights, "loading": loadings})


def measure_coverage(setting):
    """Return, by parameter name, the fraction of intervals that cover the truth in each model."""
    shape, upper_indices = (setting.size, 4), np.triu_indices(setting.size, 1)
    mean, correlations = (
        build_true_mean(setting.mean, setting.n, shape),
        build_ar1(setting.size, 0.5),
    )
    variances = np.linspace(0.5, 1.5, setting.size)
    first_factor = correlations * np.sqrt(np.outer(variances, variances))
    true_parameters = mean.parameters | {
        "scale": SCALE,
        "variance": variances,
        "covariance": first_factor[upper_indices],
        "correlation": correlations[upper_indices],
        "rho": RHO,
        "df": setting.df,
    }
    order = 3 if setting.mean == "CP" else 2
    factors = [first_factor, build_ar1(4, RHO), np.eye(3)][:order]
    structures, zero_mean = (
        [setting.structure, "ar1", "identity"][:order],
        np.zeros((*shape, 3)[:order]),
    )
    if setting.df:
        noise, family = tn.TensorT(zero_mean, factors, SCALE, df=setting.df), "t"
    else:
        noise, family = tn.TensorNormal(zero_mean, factors, SCALE), "normal"
    if setting.family == "normal":  # the normal family estimates the variance of the t noise
        family, true_parameters["scale"] = "normal", SCALE * setting.df / (setting.df - 2)
    clusters = np.arange(setting.n) // setting.cluster_size if setting.cluster_size > 1 else None
    covered_fractions = defaultdict(list)
    for seed in range(setting.model_count):
        rng = np.random.default_rng([1, seed])
        data = noise.sample(setting.n, rng)
        if clusters is not None:
            data = (data + noise.sample(setting.n, rng)[clusters]) / 2**0.5
        data += mean.values
        data[rng.random(data.shape) < setting.missing_fraction] = np.nan
        fit = tn.fit(
            data, 0, mean.option, structures, family=family, clusters=clusters, tol=TOLERANCE
        )
        table = fit.confidence_intervals(n_simulations=setting.simulation_count, rng=rng, n_jobs=1)
        table = table[table.parameter != "coefficient"]  # `standard_errors.py` measures these
        for name, intervals in table.groupby("parameter", sort=False):
            value = np.ravel(true_parameters[name])
            covered_fractions[name].append(
                np.mean((intervals["lower"] <= value) & (value <= intervals["upper"]))
            )
    return covered_fractions


def print_coverage_row(setting):
    noise = f"t, df {setting.df}" if setting.df else "normal"
    if setting.missing_fraction:
        noise += f", {setting.missing_fraction:.0%} missing"
    if setting.family:
        noise += f", fitted as {setting.family}"
    if setting.cluster_size > 1:
        noise += f", clusters of {setting.cluster_size}"
    entries = (
        f"{name} {100 * np.mean(fractions):.1f}"
        for name, fractions in measure_coverage(setting).items()
    )
    first_mode = f"{setting.size}, {setting.structure}"
    print_row(setting.mean, first_mode, setting.n, noise, setting.model_count, ", ".join(entries))


def measure_loading_coverage(is_separable, seed):
    """Return the coverage of the loadings of one tensor, with and without `sample_mode`."""
    rng, shape = np.random.default_rng([4, seed]), (SAMPLE_COUNT, 8, 6)
    peaks = [
        np.exp(-(np.subtract.outer(np.linspace(0, 1, size), [0.3, 0.7]) ** 2) / 0.1)
        for size in shape[1:]
    ]
    loadings = [peak / np.linalg.norm(peak, axis=0) for peak in peaks]
    scores, noise = rng.uniform(0, 1, (SAMPLE_COUNT, 2)) * [30, 15], rng.normal(0, 0.3, shape)
    if not is_separable:  # each sample has its own peak shapes, and noise that grows with them
        shapes = loadings[0] * (1 + 0.2 * rng.normal(size=(SAMPLE_COUNT, *loadings[0].shape)))
        noise += np.einsum("ir,ijr,kr->ijk", scores, shapes - loadings[0], loadings[1])
    data = np.einsum("ir,jr,kr->ijk", scores, *loadings) + noise
    fit = tn.fit(data, mean=tn.CP(2), covariance="identity", tol=TOLERANCE)
    truth, fractions = np.concat([loading.T for loading in loadings], axis=None), []
    for sample_mode in 0, None:
        table = fit.confidence_intervals(0.95, 39, rng, sample_mode=sample_mode, n_jobs=1)
        intervals = table[(table.parameter == "loading") & (table["mode"] != 0)]
        fractions.append(np.mean((intervals["lower"] <= truth) & (truth <= intervals["upper"])))
    return fractions


def print_loading_coverage(model_count=100):
    print_header("Coverage of the loadings of one tensor, in %", "Noise", "Bootstrap", "Simulation")
    for name, is_separable in ("white", True), ("peak shapes vary between samples", False):
        fractions = [measure_loading_coverage(is_separable, seed) for seed in range(model_count)]
        print_row(name, *(f"{100 * fraction:.1f}" for fraction in np.mean(fractions, axis=0)))


def print_coverage(settings=SETTINGS):
    print_header(
        "Coverage of 95% intervals, in %",
        *("Mean", "First mode", "n", "Noise", "Models", "Coverage"),
    )
    for setting in settings:
        print_coverage_row(setting)


def main():
    print_coverage()
    print_loading_coverage()
