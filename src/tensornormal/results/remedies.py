"""Measure by cross-validation which options would improve a fit that the checks reject."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..errors import IllPosedError, InputError
from ..estimation.extensions.registry import list_applicable_extensions
from ..families.student_t import INITIAL_DF, StudentT
from ..inference.simulation import INCOMPLETE_COST_FACTOR
from ..linalg import limit_blas_threads_for
from ..messages import Message
from ..selection.cross_validation import Candidate, CrossValidation, Gain
from ..selection.folds import MIN_OBSERVATION_COUNT, create_folds
from ..selection.held_out_misfit import measure_effects
from ..selection.models import BASELINE, ModelSearch
from .fit import FitRecord
from .model_selection import ModelSelectionRecord, format_gain, format_options

T_FAMILY = StudentT(INITIAL_DF, is_estimated=True)
# By check, the values of `family` or `nonseparable` that model its fault.
REMEDIES: dict[str | None, tuple[str, ...]] = {
    "separability": ("two_terms", "core"),
    "nugget": ("nugget",),
    "cell_variance": ("cell_variance",),
    "tails": ("t",),
    "observation": ("t",),
}
# Held-out cells make each fit condition on all the others. Above this many cells, or fewer if some
# are missing, that takes from 20 s to a minute for each option, so it is left to `select_model`.
MAX_CELL_FOLD_DATA_SIZE = 250_000
SELECT_MODEL_OPTION = Message("tn.select_model", command_text="--select-model")
TOO_LARGE_NOTE = Message(
    "Cross-validation is slow for so large a tensor, so no remedy was measured; ",
    SELECT_MODEL_OPTION,
    " measures them.",
)


@dataclass(eq=False)
class Remedies:
    """Cross-validates changes to `fit` on its training data, each on first use."""

    fit: FitRecord
    job_count: int

    @property
    def is_too_large(self) -> bool:
        values = self.fit.numpy_data.values
        cost = values.size * (INCOMPLETE_COST_FACTOR if np.isnan(values).any() else 1)
        return len(values) < MIN_OBSERVATION_COUNT and cost > MAX_CELL_FOLD_DATA_SIZE

    @cached_property
    def _validation(self) -> CrossValidation:
        fit, rng = self.fit, np.random.default_rng(0)
        folds = create_folds(fit.numpy_data.values, fit.cluster_indices, rng, is_reduced=True)
        return CrossValidation.from_baseline(fit.model, folds, self.job_count)

    @cached_property
    def _candidates(self) -> dict[str, Candidate]:
        model = self.fit.model
        names = list_applicable_extensions(model.covariance)
        candidates = {name: BASELINE.with_extension(name) for name in names}
        if not model.family.is_heavy_tailed and self.fit.observation_count >= MIN_OBSERVATION_COUNT:
            candidates["t"] = Candidate(family=T_FAMILY)
        return candidates

    def describe_remedy(self, check_name: str | None) -> str:
        """Return a sentence on the best option for the fault of a check; empty if none applies."""
        candidates = [*filter(None, map(self._candidates.get, REMEDIES.get(check_name, ())))]
        if candidates and self.is_too_large:
            return " " + TOO_LARGE_NOTE
        gains: dict[Candidate, Gain] = {}
        for candidate in candidates:
            try:
                gains[candidate] = self._validation.measure_gain(candidate, BASELINE)
            except IllPosedError, InputError:
                continue
        if not gains:
            return ""
        candidate, gain = max(gains.items(), key=lambda item: item[1].value)
        options = self._format_options(candidate)
        gain_text = format_gain(gain)
        if gain.is_clear:
            return " Remedy: " + options + f" predicts held-out data better by {gain_text}."
        return " Held-out data shows no clear gain from " + options + f": {gain_text}."

    def _format_options(self, candidate: Candidate) -> Message:
        extensions = tuple(self.fit.model.covariance.describe_extensions())
        return format_options(candidate, self.fit.data.modes.names, extensions)

    def select_model(self, on_progress: Callable[[str], None]) -> ModelSelectionRecord:
        """Run the search of `select_model` from this fit, which keeps its structures.

        Raises:
            IllPosedError: If the fit cannot be repeated without one of the folds.
            InputError: If its covariance cannot be conditioned on the training cells of a fold.
        """
        self._validation.on_candidate = lambda each: on_progress(self._format_options(each))
        search = ModelSearch(self._validation)
        if "t" in self._candidates:
            search.try_family(T_FAMILY)
        search.try_extensions(
            list_applicable_extensions(self.fit.model.covariance), is_reduced=True
        )
        self._validation.on_candidate = None
        return ModelSelectionRecord.from_search(search, self.fit.data.modes.names)

    def measure_misfits(
        self, best: Candidate, check_names: Collection[str]
    ) -> dict[str, tuple[float, float]]:
        """Return each check's held-out effect under this fit, and under the selected `best`."""

        def average_effects(candidate: Candidate) -> dict[str, float]:
            effects = [
                measure_effects(fold, model, check_names)
                for fold, model in self._validation.generate_fits(candidate)
            ]
            return {name: float(np.mean([each[name] for each in effects])) for name in effects[0]}

        with limit_blas_threads_for(self.fit.numpy_data.values):
            before, after = average_effects(BASELINE), average_effects(best)
        return {name: (effect, after[name]) for name, effect in before.items()}
