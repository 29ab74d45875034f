"""Cross-validate changes to a fitted model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import sqrt
from typing import NamedTuple, Self

import numpy as np

from ..covariance.base import Covariance
from ..errors import IllPosedError
from ..estimation.extensions.base import ExtensionTask
from ..estimation.extensions.registry import EXTENSIONS, check_extensions
from ..estimation.model import Model
from ..estimation.optimizer import OptimizationResult
from ..estimation.reweighting import exclude_gross_outliers, repeat_fit
from ..families.base import Family
from ..linalg import limit_blas_threads
from ..linalg.workers import run_tasks
from ..means.fixed import FixedMean
from .folds import Fold, Scores, repeat_task_fit

# A smaller gain, in nats in all or per cell, is not worth a more complex model. Two models that are
# nearly the same differ by less through their convergence, and their standard error is as small.
MIN_TOTAL_GAIN, MIN_GAIN_PER_CELL = 3.0, 1e-3
# Folds run in threads within this range of data sizes. Smaller fits would only wait for the GIL, so
# they go to any worker processes. The threads share each pass of a larger one, which needs less
# memory than several fits.
PARALLEL_CELL_COUNTS = range(1 << 16, 1 << 21)


@dataclass(frozen=True)
class Candidate:
    """Changes to a baseline model.

    Attributes:
        structures: Pairs of a mode and the name of its structure, in mode order.
        family: The family with its initial parameters; None for that of the baseline.
        nonseparable: The names of the extensions, in the order of `EXTENSIONS`.
    """

    structures: tuple[tuple[int, str], ...] = ()
    family: Family | None = None
    nonseparable: tuple[str, ...] = ()

    @property
    def parent(self) -> Self:
        """The candidate that the last extension extends."""
        return replace(self, nonseparable=self.nonseparable[:-1])

    def with_structure(self, mode: int, name: str) -> Self:
        return replace(
            self, structures=tuple(sorted((dict(self.structures) | {mode: name}).items()))
        )

    def with_extension(self, name: str) -> Self:
        names = tuple(each for each in EXTENSIONS if each == name or each in self.nonseparable)
        return replace(self, nonseparable=names)


class Gain(NamedTuple):
    """A difference in held-out log-likelihood per cell, over `cell_count` cells."""

    value: float
    standard_error: float
    cell_count: int

    @property
    def is_clear(self) -> bool:
        return self.value > max(
            self.standard_error, MIN_TOTAL_GAIN / self.cell_count, MIN_GAIN_PER_CELL
        )


@dataclass(eq=False)
class CrossValidation:
    """Fits and scores each candidate once.

    Attributes:
        starts: By `Candidate.structures`, a fit to all the data. The key () has the baseline.
        on_candidate: Receives each candidate before it is fitted.
        scores: Those of each candidate so far, over all folds.
    """

    folds: Sequence[Fold]
    starts: dict[tuple[tuple[int, str], ...], Model]
    job_count: int = -1
    on_candidate: Callable[[Candidate], None] | None = None
    scores: dict[Candidate, Scores] = field(default_factory=dict)
    _errors: dict[Candidate, IllPosedError] = field(default_factory=dict)
    _fits: dict[Candidate, list[OptimizationResult]] = field(default_factory=dict)

    @classmethod
    def from_baseline(cls, model: Model, folds: Sequence[Fold], job_count: int) -> Self:
        """A mean that has a stage of its own is kept, since the candidates do not change it."""
        if model.mean_covariance is not None and not model.mean.is_linear:
            model = replace(model, mean=FixedMean.from_mean(model.mean), mean_covariance=None)
        return cls(folds, {(): model}, job_count)

    def measure_gain(self, candidate: Candidate, reference: Candidate) -> Gain:
        """Return the gain of `candidate` over `reference`.

        Raises:
            InputError: If the data cannot determine the candidate.
            IllPosedError: If it has no maximum in some fold.
        """
        for each in reference, candidate:
            if each in self._errors:
                raise self._errors[each]
            if each not in self.scores:
                try:
                    self._evaluate_candidate(each)
                except IllPosedError as error:
                    self._errors[each] = IllPosedError(*error.args)  # without its frames' arrays
                    raise
        log_densities, cell_counts = self.scores[candidate]
        differences = log_densities - self.scores[reference].log_densities
        cell_count, unit_count = max(int(cell_counts.sum()), 1), len(differences)
        value = float(differences.sum() / cell_count)
        variance = np.var(differences - value * cell_counts, ddof=1)
        return Gain(value, sqrt(unit_count * variance) / cell_count, cell_count)

    def generate_fits(self, candidate: Candidate) -> Iterator[tuple[Fold, Model]]:
        """Yield each fold with the fit to its training data, for a candidate that has scores."""
        for index, fold in enumerate(self.folds):
            fits = self._fits[candidate]
            yield fold, (fits[index] if fits else self._bind_fit(candidate, index)()).model

    def _evaluate_candidate(self, candidate: Candidate) -> None:
        from joblib import Parallel, delayed

        start, data = self.starts[candidate.structures], self.folds[0].data
        extensions = [EXTENSIONS[name] for name in candidate.nonseparable]
        check_extensions(extensions, len(data), start.mean.design_rank)
        if extensions and candidate.parent not in self._fits:
            self._evaluate_candidate(candidate.parent)
        if self.on_candidate:
            self.on_candidate(candidate)

        calls = [
            partial(_evaluate_fold, fold, self._bind_fit(candidate, index))
            for index, fold in enumerate(self.folds)
        ]
        if data.size < PARALLEL_CELL_COUNTS.start:
            results = run_tasks([partial(_limit_threads, call) for call in calls])
        elif data.size in PARALLEL_CELL_COUNTS:
            results = Parallel(self.job_count, "threading")(map(delayed(_limit_threads), calls))
        else:
            results = [call() for call in calls]
        fits, scores = zip(*results, strict=True)
        pooled = Scores(*map(np.concat, zip(*scores, strict=True)))
        if not np.isfinite(pooled.log_densities).all():
            raise IllPosedError("Some held-out data has no finite log-density.")
        self._fits[candidate], self.scores[candidate] = [*filter(None, fits)], pooled

    def _bind_fit(self, candidate: Candidate, index: int) -> Callable[[], OptimizationResult]:
        """Return the call that fits `candidate` to a fold."""
        fold = self.folds[index]
        if candidate.nonseparable:
            parent = self._fits[candidate.parent][index]
            if covariance := self._find_maximum(candidate, index):
                return partial(
                    fold.fit_model, replace(parent.model, covariance=covariance), repeat_task_fit
                )
            extension = EXTENSIONS[candidate.nonseparable[-1]]
            return partial(
                fold.fit_model,
                parent.model,
                lambda model, task: extension.extend_fit(parent._replace(model=model), task),
                redraws=extension.refits_covariance,
            )
        start = self.starts[candidate.structures]
        return partial(
            fold.fit_model, start, partial(_refit_model, candidate.family or start.family)
        )

    def _find_maximum(self, candidate: Candidate, index: int) -> Covariance | None:
        """Return the maximum-likelihood covariance of the same fold under another family, if any.

        It is a closer start than a separable fit, and has seen no held-out data.
        """
        for other, fits in self._fits.items():
            if fits and replace(other, family=candidate.family) == candidate:
                covariance = fits[index].model.covariance
                return covariance if covariance.maximizes_likelihood else None
        return None


def _evaluate_fold(
    fold: Fold, fit_model: Callable[[], OptimizationResult]
) -> tuple[OptimizationResult | None, Scores]:
    fit = fit_model()
    # A core is as large as the data, and nothing extends it.
    is_kept = fit.model.covariance.optimized_part is fit.model.covariance
    return fit if is_kept else None, fold.score_model(fit.model)


def _limit_threads[Result](function: Callable[[], Result]) -> Result:
    with limit_blas_threads():
        return function()


def _refit_model(family: Family, start: Model, task: ExtensionTask) -> OptimizationResult:
    """A family that has become heavy-tailed must look for gross outliers, as `fit_model` does."""
    model = replace(start, family=family)
    optimum = repeat_fit(task.problem, model, task.options)
    if optimum.failure or model.excluded_observations or not model.covariance.blocks:
        return optimum
    return exclude_gross_outliers(task.problem, optimum, task.options)
