"""Benchmark the public operations against their peers, on tiny and large data."""

import io
import subprocess
import sys
import warnings
from contextlib import chdir
from functools import cached_property, partial, reduce
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr
from scipy.stats import matrix_normal, multivariate_t
from sklearn.covariance import LedoitWolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from tensorly.decomposition import parafac, tucker

import tensornormal as tn
from tensornormal.sklearn import TensorCovariance, TensorLDA

from . import baselines
from .fit import draw_random_factor
from .harness import (
    format_duration,
    measure_min_durations,
    print_header,
    print_row,
)
from .low_rank import draw_low_rank
from .missing_cells import fit_masked_parafac, mask_cells

TINY_SHAPE, LARGE_SHAPE = (30, 5, 4), (4000, 28, 22)
SIMULATION_COUNT = 19


class Case:
    """Data and baseline implementations for two modes, the only order that SciPy supports."""

    def __init__(self, n, *shape):
        self.n, self.shape, self.rng = n, shape, np.random.default_rng(0)
        self.mean = self.rng.random(shape)
        self.factors = [draw_random_factor(size, self.rng) for size in shape]
        self.distribution = tn.TensorNormal(self.mean, self.factors)
        self.scipy = matrix_normal(self.mean, *self.factors)
        self.x = self.distribution.sample(n, self.rng)
        self.incomplete, self.rows = mask_cells(self.x, 0.05, self.rng), self.x.reshape(n, -1)
        self.groups, self.covariates = np.arange(n) % 3, self.rng.random((n, 2))
        self.tensor = draw_low_rank(self.x.shape, 3, 0.3, self.rng)[0] + 0.1 * (self.x - self.mean)
        self.fit, self.dense = tn.fit(self.x, 0), reduce(np.kron, self.factors)
        self.roots = [np.linalg.cholesky(factor) for factor in self.factors]
        self.whiteners = [*map(np.linalg.inv, self.roots)]

    @cached_property
    def checks(self):
        return tn.diagnose(self.fit, n_simulations=SIMULATION_COUNT)

    def whiten_data(self):
        return baselines.multiply_modes(self.x - self.mean, self.whiteners)

    def compute_scatter(self, mode=0):
        whiteners = [
            None if index == mode else whitener for index, whitener in enumerate(self.whiteners)
        ]
        whitened = baselines.multiply_modes(self.x - self.mean, whiteners)
        whitened = np.moveaxis(whitened, mode + 1, 0).reshape(self.shape[mode], -1)
        return whitened @ whitened.T

    def compute_gradient(self):
        inverses = [*map(np.linalg.inv, self.factors)]
        mean = inverses[0] @ (self.x - self.mean).sum(axis=0) @ inverses[1]
        return mean, [
            (inverse @ self.compute_scatter(mode) @ inverse - self.x.size / len(inverse) * inverse)
            / 2
            for mode, inverse in enumerate(inverses)
        ]

    def compute_conditional_means(self):
        """Impute from the dense precision, which is faster than the covariance for few NaNs."""
        precision = reduce(np.kron, map(np.linalg.inv, self.factors))
        filled = (self.incomplete - self.mean).reshape(self.n, -1)
        for cells in filled:
            missing_mask = np.isnan(cells)
            cells[missing_mask] = 0
            cells[missing_mask] = -np.linalg.solve(
                precision[np.ix_(missing_mask, missing_mask)], precision[missing_mask] @ cells
            )
        return filled

    def fit_regression(self, design):
        """Fit `design` by least squares across observations, then run the flip-flop."""
        residuals = self.rows - design @ np.linalg.lstsq(design, self.rows)[0]
        return baselines.flip_flop(residuals.reshape(self.x.shape))

    def run_refits(self):
        for _ in range(SIMULATION_COUNT):
            x = baselines.draw(self.n, self.factors, self.rng)
            baselines.flip_flop(x - x.mean(axis=0))


def generate_distribution_operations(case):
    distribution, x = case.distribution, case.x
    t_distribution = tn.TensorT(case.mean, case.factors, df=5)
    dense_t = multivariate_t(case.mean.ravel(), case.dense, 5)
    build_scipy = partial(matrix_normal, case.mean, *case.factors)
    yield "`TensorNormal`", partial(tn.TensorNormal, case.mean, case.factors), "SciPy", build_scipy
    yield "`logpdf`", partial(distribution.logpdf, x), "SciPy", partial(case.scipy.logpdf, x)
    yield (
        "`sample`",
        partial(distribution.sample, case.n, case.rng),
        "SciPy",
        partial(case.scipy.rvs, case.n, case.rng),
    )
    yield "`entropy`", distribution.entropy, "SciPy", case.scipy.entropy
    compute_norms = partial(distribution.mahalanobis_squared, x)
    yield (
        "`mahalanobis_squared`",
        compute_norms,
        "NumPy",
        lambda: (case.whiten_data() ** 2).sum(axis=(1, 2)),
    )
    yield "`whiten`", partial(distribution.whiten, x), "NumPy", case.whiten_data
    yield (
        "`colorize`",
        partial(distribution.colorize, x),
        "NumPy",
        lambda: baselines.multiply_modes(x, case.roots) + case.mean,
    )
    yield "`scatter`", partial(distribution.scatter, x, 0), "NumPy", case.compute_scatter
    yield (
        "`gradient`",
        lambda: [*distribution.gradient(x).covariances],
        "NumPy",
        case.compute_gradient,
    )
    yield (
        "`dense_covariance`",
        distribution.dense_covariance,
        "NumPy",
        partial(np.kron, *case.factors[::-1]),
    )
    yield "`kl_divergence`", partial(distribution.kl_divergence, case.fit.distribution), None, None
    yield "`normalized`", distribution.normalized, None, None
    yield (
        "`condition`, `impute`",
        lambda: distribution.condition(case.incomplete).mean,
        "NumPy",
        case.compute_conditional_means,
    )
    yield (
        "`TensorT.logpdf`",
        partial(t_distribution.logpdf, x),
        "SciPy",
        partial(dense_t.logpdf, case.rows),
    )
    yield (
        "`TensorT.sample`",
        partial(t_distribution.sample, case.n, case.rng),
        "SciPy",
        partial(dense_t.rvs, case.n),
    )


def generate_fit_operations(case):
    x, fit, fit_least_squares = (
        case.x,
        partial(tn.fit, case.x, 0),
        partial(tn.fit, covariance="identity"),
    )
    regression_design = np.column_stack([np.ones(case.n), case.covariates])
    yield "`fit`", fit, "flip-flop", lambda: baselines.flip_flop(x - x.mean(axis=0))
    for name, mean, design in (
        ("Groups", tn.Groups(case.groups), np.eye(3)[case.groups]),
        ("Regression", tn.Regression(case.covariates), regression_design),
    ):
        yield (
            f"`fit`, `{name}`",
            partial(fit, mean),
            "flip-flop",
            partial(case.fit_regression, design),
        )
    yield "`fit`, `Additive`", partial(fit, tn.Additive()), None, None
    yield "`fit`, `Linear`", partial(fit, tn.Linear(case.rng.random((*case.shape, 3)))), None, None
    yield "`fit`, AR(1)", partial(fit, covariance="ar1"), None, None
    yield "`fit`, t family", partial(fit, family="t"), None, None
    yield "`fit`, missing cells", partial(tn.fit, case.incomplete, 0), None, None
    tensor, incomplete_tensor = case.tensor, mask_cells(case.tensor, 0.2, case.rng)
    for name, data, mean, peer in (
        (
            "`CP`",
            tensor,
            tn.CP(3),
            partial(parafac, tensor, 3, init="random", tol=1e-7, random_state=0),
        ),
        (
            "`CP`, missing cells",
            incomplete_tensor,
            tn.CP(3),
            partial(fit_masked_parafac, incomplete_tensor, 3, init="random", tol=1e-7),
        ),
        (
            "`Tucker`",
            tensor,
            tn.Tucker(3),
            partial(tucker, tensor, [3] * 3, init="random", random_state=0),
        ),
    ):
        yield (
            f"`fit`, least-squares {name}",
            partial(fit_least_squares, data, mean=mean),
            "TensorLy",
            peer,
        )
    yield "`fit`, joint `CP`", partial(tn.fit, tensor, mean=tn.CP(3)), None, None
    yield (
        "`fit`, `External`",
        partial(tn.fit, tensor, mean=tn.External(tensor - 0.1 * (x - case.mean))),
        None,
        None,
    )
    yield "`score`", partial(case.fit.score, x), "SciPy", partial(case.scipy.logpdf, x)
    yield "`summary`", case.fit.summary, None, None
    peer_lda = LinearDiscriminantAnalysis("lsqr", "auto")
    lda_fits = (
        partial(TensorLDA(calibrate=False).fit, x, case.groups),
        partial(peer_lda.fit, case.rows, case.groups),
    )
    yield "`TensorLDA`, uncalibrated", lda_fits[0], "scikit-learn", lda_fits[1]
    fit_ledoit_wolf = partial(LedoitWolf().fit, case.rows)
    yield "`TensorCovariance`", partial(TensorCovariance().fit, x), "scikit-learn", fit_ledoit_wolf


def generate_inference_operations(case):
    simulation_options, candidate_fits = (
        {"n_simulations": SIMULATION_COUNT},
        {0: tn.fit(case.x, 0, covariance="ar1"), 1: case.fit},
    )
    yield (
        "`diagnose`",
        partial(tn.diagnose, case.fit, **simulation_options),
        "flip-flop",
        case.run_refits,
    )
    yield (
        "`confidence_intervals`",
        partial(case.fit.confidence_intervals, **simulation_options),
        "flip-flop",
        case.run_refits,
    )
    yield (
        "`compare`",
        partial(tn.compare, candidate_fits, **simulation_options),
        "flip-flop",
        case.run_refits,
    )
    yield (
        "`select_rank`",
        partial(tn.select_rank, case.tensor, [2, 3], n_simulations=39),
        None,
        None,
    )
    yield "`to_html`", partial(case.checks.to_html, "report.html"), None, None
    yield "`plot`", lambda: case.checks.plot().savefig(io.BytesIO()), None, None


def build_python_command(*arguments):
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def generate_file_operations(case):
    case.fit.save("saved.tnfit")
    np.savez("saved.npz", x=case.x)
    xr.DataArray(case.x).to_netcdf("x.nc")
    xr.DataArray(case.incomplete).to_netcdf("incomplete.nc")
    yield "`save`", partial(case.fit.save, "fit.tnfit"), "NumPy", partial(np.savez, "x.npz", case.x)
    yield "`load`", partial(tn.load, "saved.tnfit"), "NumPy", lambda: np.load("saved.npz")["x"]
    yield "`read`, NetCDF", partial(tn.read, "x.nc"), "xarray", partial(xr.load_dataarray, "x.nc")
    import_tensornormal, import_scipy = (
        build_python_command("-c", f"import {name}") for name in ("tensornormal", "scipy.linalg")
    )
    yield "`import`", import_tensornormal, "`scipy.linalg`", import_scipy
    for arguments in (
        "--help",
        "fit x.nc --sample-dim 0 -o fit.tnfit",
        f"report x.nc --sample-dim 0 --simulations {SIMULATION_COUNT}",
        f"check saved.tnfit incomplete.nc --simulations {SIMULATION_COUNT}",
        "impute incomplete.nc --model saved.tnfit -o filled.nc",
    ):
        command = build_python_command(
            "-c", "from tensornormal.cli import main; main()", *arguments.split()
        )
        yield f"`tensornormal {arguments.split()[0]}`", command, None, None


def measure_operations(generate_operations, shape):
    """Return, by operation, the peer's name, the time and the speed-up."""
    results = {}
    with TemporaryDirectory() as directory, chdir(directory):
        for name, operation, peer_name, peer in generate_operations(Case(*shape)):
            functions = [operation, peer] if peer else [operation]
            times, _ = measure_min_durations(*functions, repeat_count=2, min_seconds=0.15)
            ratio = f"{times[1] / times[0]:.1f}" if peer else ""
            results[name] = peer_name or "", format_duration(times[0]), ratio
    return results


def main(
    groups=(
        generate_distribution_operations,
        generate_fit_operations,
        generate_inference_operations,
        generate_file_operations,
    ),
):
    warnings.simplefilter("ignore")
    print_header("Every operation", "operation", "peer", "tiny", "speed-up", "large", "speed-up")
    for generate_operations in groups:
        tiny, large = (
            measure_operations(generate_operations, shape) for shape in (TINY_SHAPE, LARGE_SHAPE)
        )
        for name, (_, *large_cells) in large.items():
            print_row(name, *tiny[name], *large_cells)
