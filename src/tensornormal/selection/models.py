"""Search for the model that predicts best: the family, the structures, and then the extensions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..covariance.structures import STRUCTURES
from ..errors import IllPosedError, InputError
from ..estimation.extensions.registry import EXTENSIONS
from ..estimation.fit_model import fit_model
from ..estimation.optimizer import OptimizationResult
from ..estimation.problem import Problem
from ..estimation.reweighting import repeat_fit
from ..estimation.specification import ModelSpec
from ..families.base import Family
from ..missing.pattern import MissingPattern
from .cross_validation import Candidate, CrossValidation
from .folds import FOLD_OPTIONS, draw_missing_cells

BASELINE = Candidate()
# The structures that are tried in place of the one that "auto" chose.
STRUCTURE_NAMES = ("shrunk", "full", "ar1", "diagonal")
# A parameter overstates the training likelihood by about 1 nat, by a few on real data, and by up to
# a cluster's size times that. A structure that loses this many for each parameter that it saves
# cannot win, and is not cross-validated.
MAX_LOSS_PER_PARAMETER = 10
# A family is tested again if it gave less than this fraction of the gain with the extensions.
MAX_RETESTED_GAIN_FRACTION = 0.25


@dataclass(eq=False)
class ModelSearch:
    """Makes one change at a time, and keeps it only if its held-out gain is clear.

    Attributes:
        best: The candidate that is chosen so far.
        failures: Why each candidate that has no score could not be fitted.
    """

    validation: CrossValidation
    best: Candidate = BASELINE
    failures: dict[Candidate, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.validation.measure_gain(BASELINE, BASELINE)

    def _is_improvement(self, candidate: Candidate) -> bool:
        try:
            return self.validation.measure_gain(candidate, self.best).is_clear
        except (IllPosedError, InputError) as error:
            self.failures[candidate] = error.args[0]
            return False

    def _try_candidate(self, candidate: Candidate) -> None:
        if self._is_improvement(candidate):
            self.best = candidate

    def try_family(self, family: Family) -> None:
        self._try_candidate(replace(self.best, family=family))

    def try_structures(self, spec: ModelSpec, rng: np.random.Generator) -> None:
        """Try the other structures on each mode that `spec` leaves to "auto"."""
        starts, may_be_dense = self.validation.starts, spec.may_be_dense(spec.modes.shape)
        spec = replace(spec, family=self.best.family or spec.family)
        start = replace(starts[()], family=spec.family)
        fits = {BASELINE.structures: repeat_fit(self._completed_problem, start, FOLD_OPTIONS)}
        for mode in spec.auto_modes:
            chosen = fits[self.best.structures].model.covariance.separable_part.factors[mode]
            for name in STRUCTURE_NAMES:
                structure = STRUCTURES[name]
                if (
                    name == chosen.name
                    or chosen.rank == 1
                    or (structure.is_dense and not may_be_dense[mode])
                    or (structure.has_variances and spec.scale is not None)
                    or (name == "ar1" and not spec.is_ordered[mode])
                ):
                    continue
                candidate = self.best.with_structure(mode, name)
                fit = self._fit_structures(candidate, spec, rng)
                if fit and self._may_win(fit, fits[self.best.structures]):
                    fits[candidate.structures], starts[candidate.structures] = fit, fit.model
                    self._try_candidate(candidate)
        del self._completed_problem

    @cached_property
    def _completed_problem(self) -> Problem:
        data, model = self.validation.folds[0].data, self.validation.starts[()]
        return Problem(draw_missing_cells(data, MissingPattern(np.isnan(data)), model))

    def _fit_structures(
        self, candidate: Candidate, spec: ModelSpec, rng: np.random.Generator
    ) -> OptimizationResult | None:
        """Return the fit to all the data, or None if the structures have no maximum."""
        structures = {mode: STRUCTURES[name] for mode, name in candidate.structures}
        spec = replace(spec, structures={**spec.structures, **structures})
        problem, baseline = self._completed_problem, self.validation.starts[()]
        mean = problem.refit_mean(baseline, FOLD_OPTIONS.tol).mean
        try:
            return fit_model(problem, mean, spec, FOLD_OPTIONS, rng).optimum
        except IllPosedError:
            return None

    def _may_win(self, fit: OptimizationResult, best: OptimizationResult) -> bool:
        """Densities on different supports cannot be compared."""
        if fit.model.covariance.ranks != best.model.covariance.ranks:
            return False
        cell_count = self._completed_problem.count_cells(best.model)
        loss = (best.log_likelihood - fit.log_likelihood) * cell_count
        saved_count = best.model.parameter_count - fit.model.parameter_count
        clusters = self.validation.folds[0].cluster_indices
        cluster_size = 1 if clusters is None else np.bincount(clusters).mean()
        return bool(loss < MAX_LOSS_PER_PARAMETER * cluster_size * max(saved_count, 1))

    def try_extensions(self, names: Sequence[str], is_reduced: bool = False) -> None:
        """Add the first of `names` that no other clearly beats, and then any that still gain.

        `is_reduced` omits the combinations that need a new fit of two extensions together.
        """
        parent, measure_gain = self.best, self.validation.measure_gain
        singles = {name: parent.with_extension(name) for name in names}
        gains = {
            name: measure_gain(candidate, parent).value
            for name, candidate in singles.items()
            if self._is_improvement(candidate)
        }
        if not gains:
            return
        leader, *_ = ordered_names = sorted(gains, key=gains.__getitem__, reverse=True)
        first = next(
            name for name in gains if not measure_gain(singles[leader], singles[name]).is_clear
        )
        self.best = singles[first]
        for name in ordered_names:
            candidate = self.best.with_extension(name)
            refit_count = sum(EXTENSIONS[each].refits_covariance for each in candidate.nonseparable)
            is_new = not {name, EXTENSIONS[name].excludes} & {*self.best.nonseparable}
            if is_new and not (is_reduced and refit_count > 1):
                self._try_candidate(candidate)

    def retry_baseline_family(self) -> None:
        """Drop the family if its gain came from a misfit that an extension has removed."""
        simpler, validation = replace(self.best, family=None), self.validation
        if not (self.best.family and self.best.nonseparable):
            return
        family_gain = validation.measure_gain(replace(self.best, nonseparable=()), BASELINE)
        total_gain = validation.measure_gain(self.best, BASELINE)
        if family_gain.value < MAX_RETESTED_GAIN_FRACTION * total_gain.value:
            with suppress(IllPosedError):
                if not validation.measure_gain(self.best, simpler).is_clear:
                    self.best = simpler
