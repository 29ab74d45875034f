"""The report's text sections: the verdict, the model, the checks and how to reproduce them."""

import platform
from collections import defaultdict
from importlib.metadata import version
from itertools import groupby
from math import isnan
from numbers import Integral

import numpy as np

from ..linalg import reduce_slices
from ..naming import format_count
from ..results.envelopes import ENVELOPE_SEED
from ..results.misfit import measure_misfit
from ..results.rank import RankRecord
from ..results.summary import Table
from ..version import VERSION
from .document import Section, VerdictSection
from .view import View

MAX_OUTLIERS_PER_KIND = 5
TIMES_SEPARATOR = " \N{MULTIPLICATION SIGN} "
UNRECORDED_CALL_TEXT = "The call that made the model was not recorded. Given the model:"
UNCONVERGED_WARNING = "The fit did not converge, so every figure here may change. Raise max_iter."
LIBRARIES = ("NumPy", "SciPy", "pandas", "xarray", "Matplotlib")
CHECK_DESCRIPTIONS = {
    "support": "Variation that the model calls impossible",
    "norm": "A wrong scale or mean",
    "mode_covariance": "A wrong structure along one mode",
    "separability": "Correlation that does not factor by mode",
    "nugget": "White noise on top of the correlated noise",
    "cell_variance": "Variances that do not factor by mode",
    "tails": "Heavier tails than the model's",
    "observation": "An outlying observation",
    "slice": "An outlying slice",
    "cell": "An outlying cell",
    "serial": "Dependence between successive observations",
    "leftover_rank": "A component that the mean misses",
}


def format_title(view: View) -> str:
    modes = view.context.modes
    sizes, names = (TIMES_SEPARATOR.join(map(str, items)) for items in (modes.shape, modes.dims))
    sizes = sizes.replace(" ", "\N{NO-BREAK SPACE}")
    has_sample_axis = bool(view.context.evaluation.stack.sample_axes)
    subject = (
        format_count(view.context.residual.observation_count, "observation")
        if has_sample_axis
        else "One tensor"
    )
    return f"{subject} of {sizes}" + (f" ({names})" if names else "")


def build_verdict_section(view: View, overview: Section) -> VerdictSection:
    checks, fit = view.checks, view.checks.fit
    findings = checks.findings
    if fit is not None and not fit.converged:
        findings = [UNCONVERGED_WARNING, *findings]
    source = "the data of the fit" if view.context.design.is_in_sample else "held-out data"
    failures = f" (another {checks.failure_count:,} failed)" if checks.failure_count else ""
    covariance = view.context.residual.covariance
    factor_names = ", ".join(factor.name for factor in covariance.separable_part.factors)
    facts = [
        ("Mean", "given" if fit is None else fit.model.mean.name),
        (
            "Covariance",
            " + ".join([factor_names, *covariance.describe_extensions()]),
        ),
        ("Checked on", "data, with known parameters" if fit is None else source),
        ("Observed cells", f"{view.context.labels.observed_mask.sum():,}"),
        ("Simulations", f"{checks.success_count:,}{failures}"),
    ]
    return VerdictSection(*checks.verdict, findings, facts, overview, _build_misfit_section(view))


def _build_misfit_section(view: View) -> Section | None:
    """Compare the residual of a low-rank or external mean with the checked data."""
    fit = view.checks.fit
    if fit is None or fit.is_exact or fit.model.mean.is_linear:
        return None
    if not (misfit := measure_misfit(view.context.evaluation.stack.values, view.raw_residual)):
        return None
    rms_ratio = misfit.residual_rms / misfit.data_rms
    introduction = (
        f"The residual, noise and misfit together, is {_format_percentage(rms_ratio)} of the "
        f"data in root mean square (RMS), and {_format_percentage(rms_ratio**2)} in sum of "
        f"squares. Its largest rank-1 pattern holds {_format_percentage(misfit.pattern_ratio)} "
        "of the data's sum of squares"
    )
    if (ratios := fit.explained_variance.by_component) is not None and ratios.size:
        weakest = min(abs(sums).min() for sums in reduce_slices(np.add, ratios))
        introduction += f", against {_format_percentage(weakest)} for the weakest component"
    max_text = f"{_format_percentage(misfit.max_ratio)} of the largest value"
    return Section(
        "misfit",
        "Size of the misfit",
        f"{introduction}. The p-value says whether a misfit can be detected; these figures say "
        "whether it matters.",
        facts=[
            ("RMS of the data", format_number(misfit.data_rms, 3)),
            ("RMS of the residual", format_number(misfit.residual_rms, 3)),
            ("Largest residual", f"{format_number(misfit.max_residual, 3)} ({max_text})"),
        ],
    )


def build_model_section(view: View) -> Section:
    fit, facts = view.checks.fit, []
    if fit is not None:
        facts = [
            ("Mean", fit.model.mean.name),
            ("Scale", fit.format_scale()),
            ("Log-likelihood", f"{fit.log_likelihood:,.2f}"),
            ("Parameters", f"{fit.parameter_count:,}"),
            ("AIC", f"{fit.aic:,.1f}"),
            ("BIC", f"{fit.bic:,.1f}"),
            ("Converged", "yes" if fit.converged else "NO"),
        ]
    family = view.context.design.model.family if fit is None else fit.model.family
    introduction = (
        "A mean plus normal noise, whose covariance is a scale times a factor for each mode."
    )
    if extensions := view.context.evaluation.covariance.describe_extensions():
        introduction += f" That product is extended by {' and '.join(extensions)}."
        facts[1:1] = extensions.items()
    if family.is_heavy_tailed:
        introduction += (
            " In the t family, each observation divides that covariance by a random weight."
        )
        facts.insert(1, ("Family", f"t, {float(family.df):.3g} degrees of freedom"))
    rows = [
        (
            axis.name,
            f"{factor.size:,}" + (f" (rank {factor.rank:,})" if factor.rank < factor.size else ""),
            factor.describe(),
        )
        for axis, factor in zip(
            view.axes[1:], view.context.evaluation.covariance.separable_part.factors, strict=True
        )
    ]
    return Section(
        "model",
        "The model",
        introduction=introduction,
        facts=facts,
        table=Table(rows, ("mode", "size", "factor")),
        notes=view.checks.notes + ([] if fit is None else fit.notes),
    )


def build_checks_section(view: View) -> Section:
    rows, skipped_by_reason = [], defaultdict(list)
    for name, (*numbers, reference, note) in view.checks.rows.items():
        if reference == "none":
            skipped_by_reason[note].append(name)
            continue
        # How the reference was obtained is the same for all, and is among the model's notes.
        for model_note in view.checks.notes:
            note = note.removesuffix(model_note)
        description = f"{CHECK_DESCRIPTIONS.get(name, 'Your own statistic')}. {note}".strip()
        rows.append((name, description, *map(format_number, numbers), reference))
    introduction = (
        "The effect is the statistic over what a true model would give, so near 1 is healthy. "
        "Effects of different checks cannot be compared. Each p-value stands alone; the verdict "
        "allows for their number."
    )
    header = ("check", "looks for", "statistic", "expected", "effect", "p-value", "reference")
    return Section(
        "checks",
        "The checks",
        introduction=introduction if rows else "",
        table=Table(rows, header) if rows else None,
        notes=[
            f"Not tested: {', '.join(names)}. {reason}"
            for reason, names in skipped_by_reason.items()
        ],
    )


def build_outliers_section(view: View) -> Section:
    outliers = view.checks.outliers
    rows = [
        (
            outlier.kind,
            outlier.criterion,
            outlier.location,
            format_number(outlier.size),
            format_number(outlier.expected_count, 2),
        )
        for _, group in groupby(outliers, lambda outlier: (outlier.kind, outlier.criterion))
        for outlier in [*group][:MAX_OUTLIERS_PER_KIND]
    ]
    if not rows:
        return Section("outliers", "Outliers", "No observation, slice or cell stands out.")
    truncation_note = (
        f"These are the first of each kind; checks.outliers and --json list all {len(outliers):,}."
    )
    return Section(
        "outliers",
        "Outliers",
        introduction="The size is a cell's departure in the data's units, a leverage, or else the "
        "ratio of the standard deviation to the model's. The last column counts how many as "
        "extreme a true model would give on average: near 1 or above is nothing unusual.",
        table=Table(rows, ("kind", "found by", "where", "size", "by chance")),
        notes=[truncation_note] if len(rows) < len(outliers) else [],
    )


def build_rank_table(ranks: RankRecord) -> Table:
    rows = [
        (
            f"{rank} (chosen)" if rank == ranks.rank else str(rank),
            *(("yes" if x else "no") if isinstance(x, bool) else format_number(x) for x in row),
        )
        for rank, *row in ranks.table.itertuples()
    ]
    column_titles = {"p_value": "p-value", "bic": "BIC"}
    return Table(
        rows, ("rank", *(column_titles.get(name, name.replace("_", " ")) for name in ranks.table))
    )


def build_reproduce_section(view: View, command: str | None) -> Section:
    checks = view.checks
    is_seeded = isinstance(checks.seed, Integral)
    arguments = (
        "fit"
        if view.context.design.is_in_sample
        else "fit, new_data"
        if checks.fit
        else "dist, data"
    )
    has_count = checks.simulation_count and not checks.is_sequential
    options = f", n_simulations={checks.simulation_count}" if has_count else ""
    options += f", rng={checks.seed}" if is_seeded else ""
    return Section(
        "reproduce",
        "To reproduce this",
        introduction="" if command else UNRECORDED_CALL_TEXT,
        code=command or f'tn.diagnose({arguments}{options}).to_html("report.html")',
        facts=[
            ("Seed of the checks", str(checks.seed) if is_seeded else "not recorded"),
            ("Seed of the envelopes", str(ENVELOPE_SEED)),
            ("tensornormal", VERSION),
            ("Python", platform.python_version()),
            *((name, version(name)) for name in LIBRARIES),
        ],
    )


def format_number(value: float, digits: int = 4) -> str:
    if isnan(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def _format_percentage(ratio: float) -> str:
    """Return `ratio` in percent, with two significant digits and no exponent."""
    return np.format_float_positional(100 * ratio, 2, fractional=False, trim="-") + "%"
