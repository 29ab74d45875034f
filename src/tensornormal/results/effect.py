"""The record of a test of an effect on the mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from math import prod
from typing import Any

import numpy as np

from ..data.frame import Frame
from ..errors import InputError
from ..inference.effect import PermutationResult, run_permutation_test
from ..linalg import Array
from ..means.results import LinearModel
from ..naming import format_count, format_label, format_list
from .fit import FitRecord, cache_per_fit
from .summary import Summary, Table

# The family-wise level at which summaries count a cell as significant.
SIGNIFICANCE_LEVEL = 0.05
# Each permutation orthogonalizes its design, which takes time quadratic in the number of terms.
MAX_TERM_COUNT = 500
# The defaults of `Fit.test_effect`, so that it reproduces the report.
REPORT_PERMUTATION_COUNT, REPORT_SEED = 999, 0
# To keep the report quick, it draws fewer permutations if one needs more multiplications.
MAX_REPORT_COST, REDUCED_PERMUTATION_COUNT = 1e7, 99


@dataclass(frozen=True, eq=False)
class EffectRecord:
    """The state of an `Effect`.

    Attributes:
        estimates: With the `terms` on axis 0.
        adjusted_p_values: Those of `test`, with NaN where no term has an estimate.
        reference: The label of the group with which the terms are compared; None in a regression.
    """

    test: PermutationResult
    estimates: Array
    adjusted_p_values: Array
    terms: Sequence[Any]
    reference: Any
    modes: Frame

    def describe_terms(self) -> str:
        terms = format_list(map(format_label, self.terms))
        if self.reference is None:
            return terms
        return f"group {terms} against {format_label(self.reference)}"

    def list_facts(self) -> list[tuple[str, str]]:
        test, p_values = self.test, self.adjusted_p_values
        significant_count = (p_values <= SIGNIFICANCE_LEVEL).sum()
        cells = format_count(int(np.isfinite(p_values).sum()), "cell")
        methods = (
            f"{'all ' if null.is_exhaustive else ''}{null.design_count:,} {null.description}"
            for null in test.null_distributions
        )
        return [
            ("global p-value", f"{test.p_value:.3g}"),
            (f"adjusted p <= {SIGNIFICANCE_LEVEL}", f"{significant_count:,} of {cells}"),
            ("method", ", ".join(methods)),
        ]

    def list_notes(self) -> list[str]:
        null = max(self.test.null_distributions, key=lambda null: null.min_p_value)
        if null.min_p_value <= SIGNIFICANCE_LEVEL:
            return []
        remedy = (
            "more independent observations" if null.is_exhaustive else "a larger n_permutations"
        )
        return [
            f"These {null.description} give no p-value below {null.min_p_value:.3g}. Detecting an "
            f"effect needs {remedy}."
        ]

    def build_summary(self) -> Summary:
        title = f"Effect of {self.describe_terms()}"
        return Summary.from_sections(title, [Table(self.list_facts()), self.list_notes()])


def build_effect_record(
    fit: FitRecord, term: Any, permutation_count: int, rng: np.random.Generator
) -> EffectRecord:
    """Test `term` of the mean of `fit`; None tests all its terms."""
    mean = fit.model.mean
    if (design := mean.build_effect_design(fit.mean_plan)) is None:
        raise InputError(
            f"test_effect needs a group or regression mean, but this fit has a {mean.name} mean. "
            "Fit with mean=tn.Groups(...) or mean=tn.Regression(...), or use tn.compare."
        )
    tested_mask = design.select_terms(term)
    if len(design.terms) > MAX_TERM_COUNT:
        raise InputError(
            f"The mean has {len(design.terms):,} terms, and the test of an effect takes at most "
            f"{MAX_TERM_COUNT}. Merge groups or leave out covariates."
        )
    fit.require_data()
    test = run_permutation_test(
        np.asarray(fit.numpy_data.values, np.float64),
        fit.model,
        covariates=design.columns,
        tested_mask=tested_mask,
        cluster_indices=fit.cluster_indices,
        permutation_count=permutation_count,
        rng=rng,
    )
    mean_model = fit.build_mean_model(fit.numpy_data)
    assert isinstance(mean_model, LinearModel)
    estimates = design.compute_effects(np.asarray(mean_model.coefficients))[tested_mask]
    return EffectRecord(
        test,
        estimates,
        np.where(np.isnan(estimates).all(axis=0), np.nan, test.adjusted_p_values),
        [*compress(design.terms, tested_mask)],
        fit.mean_plan.terms[0] if design.is_relative else None,
        fit.data.modes,
    )


@cache_per_fit
def get_report_effect(fit: FitRecord) -> EffectRecord | str | None:
    """Return the test of all terms, or why it is refused; None without such terms or data."""
    if not (design := fit.has_data and fit.model.mean.build_effect_design(fit.mean_plan)):
        return None
    term_count, cell_count = len(design.terms), prod(fit.data.modes.shape)
    cost = fit.observation_count * term_count * (term_count + cell_count)
    count = REDUCED_PERMUTATION_COUNT if cost > MAX_REPORT_COST else REPORT_PERMUTATION_COUNT
    try:
        return build_effect_record(fit, None, count, np.random.default_rng(REPORT_SEED))
    except InputError as error:
        return str(error)
