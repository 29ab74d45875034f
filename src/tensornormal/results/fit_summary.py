"""The summary of a fit."""

import numpy as np

from ..linalg import reduce_slices
from ..naming import format_count, format_list, format_shape
from .fit import FitRecord
from .summary import Summary, Table

# The explained variances of this many components fit on one line of a summary.
MAX_SUMMARY_COMPONENT_COUNT = 7


def build_fit_summary(fit: FitRecord) -> Summary:
    model, modes, family = fit.model, fit.data.modes, fit.model.family
    facts = [
        ("mean", model.mean.name),
        ("scale", fit.format_scale()),
        *model.covariance.describe_extensions().items(),
    ]
    if not model.mean.is_linear:
        facts[1:1] = _list_variance_facts(fit)
    if family.is_heavy_tailed:
        suffix = "" if family.is_estimated else " (given)"
        facts.append(("degrees of freedom", f"{fit.df:.4g}{suffix}"))
    if fit.cluster_indices is not None:
        facts.append(("clusters", f"{len(np.unique(fit.cluster_indices)):,}"))
    sweeps = format_count(max(fit.sweep_count, 1), "sweep")
    facts += [
        ("log-likelihood", f"{fit.log_likelihood:.4f}"),
        ("parameters", f"{fit.parameter_count:,}"),
        ("AIC", f"{fit.aic:.1f}"),
        ("BIC", f"{fit.bic:.1f}"),
        ("converged", f"yes, in {sweeps}" if fit.converged else f"NO, stopped after {sweeps}"),
    ]
    factor_rows = [
        (
            str(modes.dims[mode] if modes.dims else mode),
            str(factor.size) + (f" (rank {factor.rank})" if factor.rank < factor.size else ""),
            factor.describe(),
        )
        for mode, factor in enumerate(model.covariance.separable_part.factors)
    ]
    subject = "one tensor"
    if fit.data.sample_axes:
        subject = format_count(fit.observation_count, "observation")
    return Summary.from_sections(
        f"Tensor-{family.name} fit to {subject} of {format_shape(modes.shape)}",
        [Table(facts), Table(factor_rows, header=("mode", "size", "covariance")), fit.notes],
    )


def _list_variance_facts(fit: FitRecord) -> list[tuple[str, str]]:
    """Return the explained variance as rows of a summary. A Tucker mean has one per mode."""
    total, ratios = fit.explained_variance
    facts = [] if np.isnan(total) else [("explained variance", f"{total:.2%}")]
    if ratios is not None:
        names = fit.factorization_frame.names
        for mode, sums in enumerate(reduce_slices(np.add, ratios)):
            suffix = f" of {names.format_mode(mode)}" if ratios.ndim > 1 else ""
            percentages = (f"{ratio:.2%}" for ratio in sums)
            text = format_list(percentages, max_items=MAX_SUMMARY_COMPONENT_COUNT)
            facts.append((f"by component{suffix}", text))
    return facts
