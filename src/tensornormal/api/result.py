"""The result of a fit, and loading one from a file."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from ..data.frame import Tensor
from ..data.validation import parse_generator, parse_integer
from ..inference.intervals import choose_interval_simulation_count
from ..inference.simulation import Simulation
from ..linalg import get_namespace, subtract_float64
from ..means.results import MeanModel
from ..report.progress import show_progress
from ..results.continuation import build_given_data, find_continuation, refuse_new_labels
from ..results.effect import build_effect_record
from ..results.fit import FitRecord
from ..results.fit_summary import build_fit_summary
from ..results.intervals import build_interval_table
from ..results.prediction import build_prediction_record
from ..results.projection import build_projection_record
from ..results.summary import Summary
from .conditional import Conditional
from .display import Summarized
from .effect import Effect
from .projection import Projection
from .tensor_normal import TensorNormal
from .tensor_t import TensorT
from .validation import parse_job_count, parse_level, parse_simulation_count

# Fewer refits give no usable estimate of a parameter's bias and standard deviation.
MIN_INTERVAL_SIMULATION_COUNT = 9


class Fit(Summarized):
    """A fitted model, with its own copy of the data unless that is chunked. `fit` returns one."""

    def __init__(self, record: FitRecord) -> None:
        self.record = record

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood at the fitted parameters."""
        return self.record.log_likelihood

    @property
    def n_parameters(self) -> int:
        """The number of free parameters of the mean and the covariance."""
        return self.record.parameter_count

    @property
    def converged(self) -> bool:
        """Whether the maximum was reached to within the tolerance."""
        return self.record.converged

    @property
    def notes(self) -> list[str]:
        """Every choice that was made automatically, and every anomaly found in the data."""
        return self.record.notes

    @notes.setter
    def notes(self, notes: list[str]) -> None:
        self.record.notes = notes

    @cached_property
    def distribution(self) -> TensorNormal | TensorT:
        """The normalized distribution. Its mean is zero if the mean varies by observation."""
        record = self.record.distribution
        return (TensorT if record.family.is_heavy_tailed else TensorNormal).from_record(record)

    @property
    def mean_model(self) -> MeanModel | None:
        """The parameters of the mean; None if it was given."""
        return self.record.build_mean_model(self.record.data)

    @property
    def fitted(self) -> Tensor:
        """The mean of every observation, shaped and labeled like the data."""
        data = self.record.data
        zeros = get_namespace(data.values).zeros_like(data.values)
        return data.restore_layout(subtract_float64(zeros, -self.record.compute_mean_values()))

    @property
    def residuals(self) -> Tensor:
        """The data minus `fitted`; NaN at missing cells."""
        self.record.require_data()
        data = self.record.data
        return data.restore_layout(
            subtract_float64(data.values, self.record.model.mean.get_values())
        )

    @property
    def explained_variance_ratio(self) -> float:
        """One minus the residuals' sum of squares over that of the data, on the observed cells."""
        return self.record.explained_variance.total

    @property
    def component_variance_ratios(self) -> Tensor | None:
        """Each component's part of `explained_variance_ratio`; the parts sum to it.

        It is shaped like the weights of a CP mean or the core of a Tucker mean, and is None for
        other means.
        """
        return self.record.label_component_variances()

    @property
    def df(self) -> float:
        """The degrees of freedom of the t family; infinite for the normal one."""
        return self.record.df

    @property
    def weights(self) -> Tensor:
        """The weight of each observation: near 0 for an outlier; 1 under the normal family."""
        return self.record.data.wrap_observation_values(self.record.compute_weights())

    @property
    def aic(self) -> float:
        """Akaike's information criterion; lower is better."""
        return self.record.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, whose sample size is the number of cells."""
        return self.record.bic

    def score(self, new_data: Any, covariates: Any = None) -> Tensor:
        """Return the log-density of each new observation.

        Args:
            new_data: Laid out like the data of the fit, or one observation. For a fit to one
                tensor it may hold only new labels of one mode, such as later dates. The result is
                then their log-density given the training data.
            covariates: The groups, covariates, design or known mean of the new observations, if
                the mean depends on them and they are not coordinates of the data.
        """
        if continuation := find_continuation(self.record, new_data, covariates):
            return continuation.stack.wrap_observation_values(continuation.compute_log_densities())
        refuse_new_labels(self.record, new_data)
        evaluation, _ = self.record.evaluate_new_data(new_data, covariates)
        return evaluation.stack.wrap_observation_values(evaluation.compute_log_densities())

    def impute(self, new_data: Any = None, covariates: Any = None) -> Conditional:
        """Return the distribution of the missing cells given the observed ones.

        By default it imputes the training data. The arguments are as for `score`. The first use of
        `std`, `interval` or `sample` calibrates them by cross-validation, with a few refits.
        """
        return Conditional(build_given_data(self.record, new_data, covariates).conditional)

    def predict(self, coords: Any, new_data: Any = None, covariates: Any = None) -> Conditional:
        """Return the distribution of the cells at `coords`, given the observed cells.

        The first use of `std`, `interval` or `sample` calibrates them on held-out slices, with a
        few refits.

        Args:
            coords: The labels to predict along one or more modes, as in xarray's `coords=`, with
                any coordinates that a `Matern` factor needs. They may be old or new, in any order.
                The other modes keep all their slices. Without labels, slices have their indices.
            new_data: Other observations to condition on, in place of the training data. For a
                fit to one tensor, it may instead hold new slices, which are added to that data.
            covariates: The design of a `Linear` mean or the values of a known one at the requested
                cells, if it varies along a mode with new labels. Otherwise as for `score`.
        """
        return Conditional(build_prediction_record(self.record, coords, new_data, covariates))

    def project_samples(self, new_data: Any, mode: int | str | None = None) -> Projection:
        """Estimate the scores of new samples on the loadings of a CP or Tucker mean.

        Each sample is fitted to its observed cells, with the weighting and the constraint that
        estimated the components.

        Args:
            new_data: One sample, or several laid out like the data of the fit.
            mode: The mode of the samples. By default it is chosen by name, or is the first.
        """
        return Projection(build_projection_record(self.record, new_data, mode))

    def confidence_intervals(
        self,
        level: float = 0.95,
        n_simulations: int | None = None,
        rng: Any = 0,
        *,
        sample_mode: Any = None,
        n_jobs: int | None = -1,
    ) -> Any:
        """Return a DataFrame with an interval for each parameter of the normalized model.

        The columns are parameter, mode, row, column, estimate, lower, upper and method. Intervals
        are corrected for the estimate's bias, so they need not be centered on it, or contain it.
        Those of CP weights and loadings are not, and always contain it.

        Args:
            level: The coverage of each interval by itself.
            n_simulations: How many data sets to draw and refit. By default 499; 99 with
                missing cells, or if the t family excluded outliers.
            sample_mode: For a CP mean in one tensor, the mode whose slices are independent samples.
                The loadings of the other modes are bootstrapped over it. By default the mode named
                "sample", if there is one.
        """
        level = parse_level(level)
        count = parse_simulation_count(n_simulations, MIN_INTERVAL_SIMULATION_COUNT)
        if count is None:
            missing_mask = np.isnan(self.record.numpy_data.values)
            count = choose_interval_simulation_count(self.record.model, missing_mask)
        with show_progress("Simulating") as on_progress:
            simulation = Simulation(
                count,
                parse_generator(rng),
                parse_job_count(n_jobs),
                on_progress,
                device_array=self.record.data.frame.device_array,
            )
            return build_interval_table(self.record, level, simulation, sample_mode)

    def test_effect(self, term: Any = None, n_permutations: int = 999, rng: Any = 0) -> Effect:
        """Test by permutation whether a group or regression mean varies, and in which cells.

        Args:
            term: The name of a covariate, a term or a group, or a list of them. The other terms
                stay in the model. By default all terms but the intercept are tested together.
            n_permutations: How many permutations to draw. If there are no more distinct ones,
                each is used once.
            rng: A seed or a Generator.
        """
        count = parse_integer(n_permutations, "n_permutations")
        return Effect(build_effect_record(self.record, term, count, parse_generator(rng)))

    def save(self, path: str | PathLike[str], data: bool = True) -> None:
        """Write the fit to a file that `load` opens. It holds the data, unless `data` is False."""
        from ..io.saving import save_fit  # deferred: zipfile and tempfile are slow to import

        save_fit(self.record, path, data)

    def summary(self) -> Summary:
        """Return the model, its statistics and its notes, as a string that a notebook formats."""
        return build_fit_summary(self.record)


def load(path: str | PathLike[str], refit: Callable[[Any], Any] | None = None) -> Fit:
    """Open a fit that `Fit.save` wrote. Nothing in the file is ever executed.

    Args:
        refit: For a fit with an `External` mean, its refit function, which a file cannot hold.
    """
    from ..io.saving import load_fit  # deferred: zipfile and tempfile are slow to import

    record = load_fit(path)
    if refit is not None:
        mean = record.model.mean.with_refit_function(refit, record.numpy_data)
        record = replace(record, model=replace(record.model, mean=mean))
    return Fit(record)
