"""Choose the covariance and the family by cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..covariance.structures import STRUCTURES
from ..errors import InputError
from ..estimation.extensions.registry import EXTENSIONS, parse_extensions
from ..messages import format_option
from ..report.progress import show_progress
from ..results.model_selection import ModelSelectionRecord, format_options
from ..results.summary import Summary
from ..selection.cross_validation import CrossValidation
from ..selection.folds import FOLD_OPTIONS, MIN_OBSERVATION_COUNT, create_folds
from ..selection.models import ModelSearch
from .display import Summarized
from .families import parse_family
from .fit import create_fit_request, wrap_fit
from .result import Fit
from .validation import parse_job_count


class ModelSelection(Summarized):
    """The held-out gain of each candidate model, and the fit of the best.

    Attributes:
        best: The chosen model, fitted to all the data.
    """

    def __init__(self, record: ModelSelectionRecord, best: Fit) -> None:
        self.record, self.best = record, best

    @property
    def table(self) -> Any:
        """A DataFrame by the options that each candidate adds to those of the baseline.

        `gain` is the held-out log-likelihood per cell minus the baseline's, `standard_error` is
        that of this difference, and `selected` marks the choice.
        """
        return self.record.build_table()

    @property
    def reason(self) -> str:
        """The choice, with its gain and the kind of folds."""
        return self.record.reason

    def summary(self) -> Summary:
        """Return the reason, the table, and why any candidate could not be fitted."""
        return self.record.build_summary()


def select_model(
    data: Any,
    sample_dim: int | str | None = None,
    mean: Any = "free",
    covariance: Any = "auto",
    rng: Any = 0,
    *,
    family: str | None = None,
    nonseparable: str | Sequence[str] = tuple(EXTENSIONS),
    n_jobs: int | None = -1,
    **options: Any,
) -> ModelSelection:
    """Choose the family, the structures and the extensions that best predict held-out data.

    The baseline is the separable fit with these arguments. Changes are tried one at a time, and
    each is kept only if its gain exceeds its standard error.

    Args:
        data: As for `fit`, like `sample_dim`, `mean` and `rng`.
        covariance: Only the structures of the modes that are "auto" are searched.
        family: "normal" or "t" to fix it. By default the t family is tried.
        nonseparable: The extensions to try.
        **options: Any other options of `fit`. The folds keep `clusters` whole.
    """
    names, job_count = (
        [each.name for each in parse_extensions(nonseparable)],
        parse_job_count(n_jobs),
    )
    request = create_fit_request(
        data, sample_dim, mean, covariance, rng, family=family or "normal", **options
    ).load_values("select_model")
    spec, values = request.spec, request.stack.values
    baseline = replace(request, options=FOLD_OPTIONS).estimate_model()
    if baseline.is_exact:
        raise InputError(
            "The mean fits the data exactly, so there is no noise to model. Choose a simpler "
            + format_option("mean")
            + "."
        )
    model = baseline.optimum.model
    folds = create_folds(values, request.cluster_indices, request.rng)
    with show_progress("Cross-validating") as on_progress:
        validation = CrossValidation.from_baseline(model, folds, job_count)
        validation.on_candidate = lambda each: on_progress(format_options(each, spec.names))
        search = ModelSearch(validation)
        if family is None and len(values) >= MIN_OBSERVATION_COUNT:
            search.try_family(parse_family("t", None, len(values)))
        # A named structure is fitted jointly with a low-rank mean, and could absorb a component.
        if model.mean.is_linear:
            search.try_structures(spec, request.rng)
        search.try_extensions(names)
        search.retry_baseline_family()
    record, best = ModelSelectionRecord.from_search(search, spec.names), search.best
    del search, validation, folds
    structures = {**spec.structures, **{mode: STRUCTURES[name] for mode, name in best.structures}}
    request = replace(
        request,
        spec=replace(spec, structures=structures, family=best.family or spec.family),
        extensions=parse_extensions(best.nonseparable),
    )
    fit = request.build_record()
    fit.notes.insert(0, "Chosen by cross-validation: " + record.reason)
    return ModelSelection(record, wrap_fit(fit))
