"""The data and the public operations whose growth `growth.py` measures.

An operation is a function of a `Case`. It may use the case's cached properties, which are computed
before it is timed.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import pyplot
from scipy.signal import lfilter

import tensornormal as tn
from tensornormal import plots
from tensornormal.sklearn import TensorCovariance, TensorLDA

DIMS = ("sample", "time", "site")
SIMULATIONS = {"n_simulations": 19, "n_jobs": 1}
# The powers of n and of the length of the mode, in the time that the mathematics needs.
LINEAR, CUBIC = (1, 1), (1, 3)
RANK = 3


@dataclass
class Case:
    """Observations of time x site, with AR(1) noise in time. Time gets the factor `structure`."""

    shape: tuple[int, int, int]
    missing_fraction: float
    structure: object

    sample_dim = "sample"

    def draw_values(self, rng):
        noise = lfilter([0.8], [1, -0.6], rng.standard_normal(self.shape), axis=1)
        return noise + 0.5 * noise.mean(axis=2, keepdims=True)

    @cached_property
    def data(self):
        rng = np.random.default_rng(0)
        values = self.draw_values(rng)
        values[rng.random(self.shape) < self.missing_fraction] = np.nan
        return xr.DataArray(values, [*zip(DIMS, map(np.arange, self.shape), strict=True)], name="x")

    @property
    def groups(self):
        return np.arange(self.shape[0]) % 2

    @property
    def options(self):
        covariance = {"time": self.structure, "site": "full"}
        return {"sample_dim": self.sample_dim, "covariance": covariance}

    def fit_model(self, **options):
        return tn.fit(self.data, **self.options | options)

    @cached_property
    def fit(self):
        return self.fit_model()

    @cached_property
    def group_fit(self):
        return self.fit_model(mean=tn.Groups(self.groups))

    @cached_property
    def cluster_fit(self):
        return self.fit_model(mean=tn.Groups(self.groups), clusters=np.arange(self.shape[0]) // 2)

    @cached_property
    def constant_fit(self):
        return self.fit_model(mean="constant")

    @cached_property
    def series_fit(self):
        """A fit to the first site, as one tensor."""
        return tn.fit(self.data[..., 0], None, "constant", ["identity", self.structure])

    @cached_property
    def checks(self):
        return tn.diagnose(self.fit, **SIMULATIONS)

    @cached_property
    def files(self):
        """Write the data in several formats to the working directory, and return their paths."""
        directory = Path("_".join(map(str, (*self.shape, self.missing_fraction))))
        (directory / "samples").mkdir(parents=True, exist_ok=True)
        self.data.to_netcdf(directory / "x.nc")
        dated = self.data.assign_coords(time=pd.date_range("2000-01-01", periods=self.shape[1]))
        table = dated.to_dataframe().dropna().reset_index()
        table.to_csv(directory / "long.csv", index=False)
        table.to_parquet(directory / "long.parquet")
        dated.to_series().unstack().to_csv(directory / "wide.csv")
        for index, sample in enumerate(self.data):
            sample.to_pandas().rename_axis(None).to_csv(directory / f"samples/{index}.csv")
        return directory


class TensorCase(Case):
    """One tensor of low rank plus white noise, whose first mode holds the n samples."""

    sample_dim = None

    def draw_values(self, rng):
        signal = np.einsum("ir,jr,kr", *(rng.exponential(size=(size, RANK)) for size in self.shape))
        return signal + 0.1 * signal.std() * rng.standard_normal(self.shape)

    @property
    def options(self):
        return {"mean": tn.CP(RANK), "covariance": self.structure}


def evaluate_density(case):
    distribution = case.fit.distribution
    densities = distribution.logpdf(case.data), case.fit.score(case.data)
    return densities, distribution.mahalanobis_squared(case.data)


def compute_derivatives(case):
    distribution = case.fit.distribution
    return distribution.scatter(case.data, "time"), [*distribution.gradient(case.data).covariances]


def transform_data(case):
    distribution, data = case.fit.distribution, case.data.fillna(0)
    return distribution.colorize(distribution.whiten(data)), distribution.sample(len(data), 0)


def describe_distribution(case):
    distribution = case.fit.distribution
    return distribution.entropy(), distribution.variances, distribution.normalized()


def build_distributions(case):
    fitted = case.fit.distribution
    arguments = fitted.mean, [*fitted.covariances]
    return tn.TensorNormal(*arguments), tn.TensorT(*arguments, df=5)


def describe_fit(case):
    fit = case.fit
    return fit.summary(), fit.fitted, fit.residuals, fit.weights, fit.explained_variance_ratio


def read_conditional(conditional):
    return conditional.mean, conditional.std, conditional.interval(), conditional.sample(2, 0)


def predict_later_steps(case):
    return read_conditional(case.constant_fit.predict({"time": case.shape[1] + np.arange(5)}))


def check_later_steps(case):
    later = case.data[..., 1].drop_vars("site").assign_coords(time=case.data.time + case.shape[1])
    return case.series_fit.score(later), tn.diagnose(case.series_fit, later, **SIMULATIONS)


def read_checks(case):
    checks = case.checks
    return checks.table, checks.outliers, checks.whitened


def draw_plots(case):
    case.checks.plot()
    for draw in plots.correlation, plots.residual_covariance, plots.slice_energies:
        pyplot.close(draw(case.checks, "time").figure)


def save_and_load(case):
    for has_data in True, False:
        case.fit.save("saved.tnfit", data=has_data)
        tn.load("saved.tnfit")


def fit_estimators(case):
    values, covariance = case.data.values, [case.structure, "full"]
    TensorCovariance(covariance=covariance).fit(values).score_samples(values)
    TensorLDA(covariance=covariance).fit(values, case.groups).predict_proba(values)


def project_samples(case):
    projection = case.fit.project_samples(case.data)
    return projection.scores, projection.standard_errors, projection.p_values


def read_components(case):
    pyplot.close(plots.loadings(case.fit, "time").figure)
    return case.fit.mean_model, case.fit.component_variance_ratios


def fit_with(**options):
    return lambda case: case.fit_model(**options)


def fit_linear_mean(case):
    design = np.random.default_rng(0).random((*case.shape[1:], 3))
    return case.fit_model(mean=tn.Linear(design))


def fit_regression(case):
    return case.fit_model(mean=tn.Regression(np.random.default_rng(0).random((case.shape[0], 2))))


def read_file(name, **options):
    return lambda case: tn.read(case.files / name, **options)


GENERAL_OPERATIONS = {
    "`fit`": fit_with(),
    "`fit`, t family": fit_with(family="t"),
    '`fit`, `"cell_variance"`': fit_with(nonseparable="cell_variance", tol=1e-4),
    '`fit`, `"core"`': fit_with(nonseparable="core", tol=1e-4),
    "`logpdf`, `mahalanobis_squared`, `score`": evaluate_density,
    "`whiten`, `colorize`, `sample`": transform_data,
    "`kl_divergence`": lambda case: case.fit.distribution.kl_divergence(case.fit.distribution),
    "`condition`": lambda case: read_conditional(case.fit.distribution.condition(case.data)),
    "`impute`": lambda case: read_conditional(case.fit.impute()),
    "`test_effect`": lambda case: case.group_fit.test_effect(n_permutations=99),
    "`confidence_intervals`": lambda case: case.fit.confidence_intervals(n_simulations=9, n_jobs=1),
    "`diagnose`": lambda case: tn.diagnose(case.fit, **SIMULATIONS),
    "`save`, `load`": save_and_load,
}
STRUCTURED_OPERATIONS = {
    "`fit`, `Groups`": lambda case: case.fit_model(mean=tn.Groups(case.groups)),
    "`fit`, `Regression`": fit_regression,
    "`fit`, `Additive`": fit_with(mean=tn.Additive()),
    "`fit`, `Linear`": fit_linear_mean,
    "`summary`, `fitted`, `residuals`, `weights`": describe_fit,
    "`entropy`, `variances`, `normalized`": describe_distribution,
    "`standard_errors`": lambda case: case.group_fit.mean_model.standard_errors,
    "`standard_errors`, `clusters`": lambda case: case.cluster_fit.mean_model.standard_errors,
    "`predict`": predict_later_steps,
    "`score` and `diagnose` of later dates": check_later_steps,
    "`compare`": lambda case: tn.compare({0: case.constant_fit, 1: case.fit}, **SIMULATIONS),
    "`table`, `outliers`, `whitened`": read_checks,
    "`plot`, `plots`": draw_plots,
    "`to_html`": lambda case: case.checks.to_html("report.html"),
    "`TensorCovariance`, `TensorLDA`": fit_estimators,
}
DENSE_OPERATIONS = {
    "`TensorNormal`, `TensorT`": build_distributions,
    "`scatter`, `gradient`": compute_derivatives,
    "`dense_covariance`": lambda case: case.fit.distribution.dense_covariance(),
    "`mode_covariances`": lambda case: [*case.checks.mode_covariances],
}
EXTENSION_OPERATIONS = {
    '`fit`, `"nugget"`': fit_with(nonseparable="nugget", tol=1e-4),
    '`fit`, `"two_terms"`': fit_with(nonseparable="two_terms", tol=1e-4),
    "`select_model`": lambda case: tn.select_model(case.data, tol=1e-4, n_jobs=1, **case.options),
}
FIT_OPERATIONS = {"`fit`": fit_with()}
TENSOR_OPERATIONS = {
    "`fit`, `CP`": fit_with(),
    "`fit`, non-negative `CP`": fit_with(mean=tn.CP(RANK, nonnegative=True)),
    "`fit`, `Tucker`": fit_with(mean=tn.Tucker(RANK)),
    "`fit`, `External`": lambda case: case.fit_model(mean=tn.External(case.fit.fitted)),
    "`mean_model`, `component_variance_ratios`, `loadings`": read_components,
    "`project_samples`": project_samples,
    "`validate_split_half`": lambda case: tn.validate_split_half(case.fit, n_splits=2),
    "`impute`, `CP`": GENERAL_OPERATIONS["`impute`"],
    "`confidence_intervals`, `CP`": GENERAL_OPERATIONS["`confidence_intervals`"],
    "`diagnose`, `CP`": GENERAL_OPERATIONS["`diagnose`"],
}
AUTO_TENSOR_OPERATIONS = {
    "`fit`, `CP`": fit_with(),
    "`select_rank`": lambda case: tn.select_rank(case.data, [RANK], n_simulations=39, n_jobs=1),
}
FILE_OPERATIONS = {
    "`read`, NetCDF": read_file("x.nc"),
    "`read`, long CSV": read_file("long.csv", dims=DIMS),
    "`read`, long Parquet": read_file("long.parquet", dims=DIMS),
    "`read`, wide CSV": read_file("wide.csv", dims=DIMS[:2]),
    "`read`, a file for each sample": read_file("samples", dims=DIMS),
}
LONG_SHAPE, SHORT_SHAPE = (20, 100, 4), (80, 8, 4)
# The type of the data, its usual shape, the factor of time, the operations and their powers.
SUITES = [
    (Case, LONG_SHAPE, "ar1", GENERAL_OPERATIONS | STRUCTURED_OPERATIONS, LINEAR),
    *(
        (Case, LONG_SHAPE, structure, FIT_OPERATIONS, LINEAR)
        for structure in ("diagonal", "exchangeable", tn.AR(3), tn.Matern(0.5))
    ),
    (Case, SHORT_SHAPE, "full", GENERAL_OPERATIONS | DENSE_OPERATIONS, CUBIC),
    *(
        (Case, SHORT_SHAPE, structure, FIT_OPERATIONS, CUBIC)
        for structure in ("auto", "shrunk", tn.Matern(1.5))
    ),
    (Case, (60, 5, 3), "full", EXTENSION_OPERATIONS, CUBIC),
    (TensorCase, (20, 40, 10), "diagonal", TENSOR_OPERATIONS, LINEAR),
    (TensorCase, (20, 20, 10), "auto", AUTO_TENSOR_OPERATIONS, (3, 3)),
    (Case, (30, 100, 4), "", FILE_OPERATIONS, LINEAR),
]
