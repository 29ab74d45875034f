"""Describe the results of the checks as findings, sorted by decreasing size."""

from collections.abc import Iterator
from itertools import groupby

from ..naming import format_count, format_list
from .check import MAX_EXAMPLE_COUNT, DataLabels, Finding
from .outlier_checks import MAX_OUTLIER_COUNT, OutlierCheck
from .outliers import Outlier
from .residual import Residual
from .runner import CheckResults
from .verdict import LEVEL

DATA_ANOMALY_TEMPLATES = {
    "duplicate": "Duplicated: {}. Keep one of each; copies overstate the evidence.",
    "flat": (
        "Flat, with one value throughout: {}. If nothing was recorded there, mark it as missing."
    ),
    "constant": (
        "Constant in every observation: {}. No separable covariance can fit that; mark it as "
        "missing, or leave out its slice."
    ),
}
# A cell's effect is relative to the largest z-score of noise, so it understates an s.d. ratio.
CELL_SIZE_FACTOR = 2
# The size of a finding is 1 / sqrt(1 - leverage), so the leverage is capped to keep it finite.
MAX_LEVERAGE = 0.99


def list_findings(
    check_results: CheckResults, outliers: list[Outlier], residual: Residual, labels: DataLabels
) -> dict[str, str | None]:
    """Map the findings to the names of their checks: anomalies, primary faults, then others."""
    groups = {
        key: [*group]
        for key, group in groupby(outliers, lambda outlier: (outlier.criterion, outlier.kind))
    }
    primary, secondary = [*_generate_leverage_findings(outliers)], list[Finding]()
    check_names = {}
    for check, outcome in check_results.outcomes.items():
        if not outcome.adjusted_p_value <= LEVEL:
            continue
        finding = check.build_finding(residual, outcome.variant, outcome.effect, labels)
        if isinstance(check, OutlierCheck) and (flagged := groups.get(("residual", check.name))):
            finding = _build_outlier_finding(check, flagged, outcome.effect)
        if finding:
            (secondary if check.is_secondary else primary).append(finding)
            check_names[finding.text] = check.name
    anomalies = [
        DATA_ANOMALY_TEMPLATES[criterion].format(format_list(outlier.location for outlier in group))
        for (criterion, _), group in groups.items()
        if criterion in DATA_ANOMALY_TEMPLATES
    ]
    faults = [text for group in (primary, secondary) for _, text in sorted(group, reverse=True)]
    return {text: check_names.get(text) for text in anomalies + faults}


def _build_outlier_finding(check: OutlierCheck, flagged: list[Outlier], effect: float) -> Finding:
    count_text = format_count(len(flagged), f"outlying {check.name}")
    if len(flagged) == MAX_OUTLIER_COUNT:
        count_text += " or more"
    listing = format_list(
        (f"{outlier.location} ({outlier.detail})" for outlier in flagged),
        len(flagged),
        MAX_EXAMPLE_COUNT,
    )
    size = CELL_SIZE_FACTOR * effect if check.name == "cell" else flagged[0].size
    return Finding(
        size,
        f"{count_text} ({1 - LEVEL:.0%} of data sets from the model have none): {listing}. "
        + check.advice,
    )


def _generate_leverage_findings(outliers: list[Outlier]) -> Iterator[Finding]:
    leverage_outliers = (outlier for outlier in outliers if outlier.criterion == "leverage")
    for _, group in groupby(leverage_outliers, lambda outlier: [*outlier.indices]):
        flagged = list(group)
        if flagged[0].expected_count <= LEVEL:
            listing = format_list(
                (f"{outlier.location} ({outlier.detail})" for outlier in flagged), len(flagged)
            )
            yield Finding(
                (1 - min(flagged[0].size, MAX_LEVERAGE)) ** -0.5,
                "High leverage, so they strongly influence the mean and their residuals are "
                f"small: {listing}. Refit without them to see what they change.",
            )
