"""The combined outcome of all checks, with the text that the summary and the report share."""

from math import ceil, isnan
from typing import Literal, NamedTuple

from ..messages import Message
from ..naming import format_count

SIMULATIONS_OPTION = Message("n_simulations", command_text="--simulations")
LEVEL = 0.05


class Verdict(NamedTuple):
    """`status` is "open" if the checks can neither reject nor pass the model."""

    status: Literal["rejected", "passed", "open"]
    headline: str
    explanation: str


def get_min_simulation_count(level: float = LEVEL) -> int:
    """Return the smallest B for which the smallest p-value, 1 / (B + 1), reaches `level`."""
    return ceil(1 / level) - 1


def is_blocked_by_failures(success_count: int, failure_count: int, level: float = LEVEL) -> bool:
    """Return whether refits failed, and too few succeeded for a p-value to reach `level`."""
    return failure_count > 0 and success_count < get_min_simulation_count(level)


def describe_failures(success_count: int, failure_count: int, level: float = LEVEL) -> str:
    """Return the reason that there is no p-value when `is_blocked_by_failures` is true."""
    return (
        f"{failure_count:,} of {format_count(success_count + failure_count, 'refit')} "
        "failed, and a "
        f"test at level {level} needs {get_min_simulation_count(level)} that succeed"
    )


def decide_verdict(
    p_value: float, success_count: int, failure_count: int, finding_count: int
) -> Verdict:
    """Return the verdict for the combined `p_value` and the counts of refits and findings."""
    p_text = f"(p = {p_value:.2g})"
    if p_value <= LEVEL:
        return Verdict(
            "rejected",
            f"The checks reject the model {p_text}",
            "With enough real data, they nearly always do. What matters is whether the misfit is "
            "large for your purpose, and where it lies.",
        )
    if is_blocked_by_failures(success_count, failure_count):
        return Verdict(
            "open",
            f"No verdict: {describe_failures(success_count, failure_count)}",
            "That is no evidence for the model. Simplify the model, or raise "
            + SIMULATIONS_OPTION
            + ".",
        )
    if isnan(p_value):
        return Verdict(
            "open",
            "No check applies to this fit",
            "That is no evidence for the model. The reasons are listed under the checks.",
        )
    if success_count < get_min_simulation_count():
        return Verdict(
            "open",
            f"Too few simulations for a verdict {p_text}",
            f"With so few, p cannot reach {LEVEL} whatever the data. Raise "
            + SIMULATIONS_OPTION
            + ".",
        )
    if finding_count:
        return Verdict(
            "open",
            f"The checks do not reject the model {p_text}, but see "
            f"{format_count(finding_count, 'finding')}",
            "The p-value does not cover these findings. Read them before you rely on the fit.",
        )
    return Verdict(
        "passed",
        f"The checks find no misfit {p_text}",
        "That does not prove the model: a fault may be too small for this data to show.",
    )
