"""Parse the `family` and `df` options of a fit, and describe the weights of the observations."""

from typing import Any

import numpy as np

from ..data.validation import parse_positive_number
from ..errors import InputError
from ..estimation.model import Model
from ..families.base import Family
from ..families.normal import NORMAL
from ..families.student_t import INITIAL_DF, MAX_DF, StudentT
from ..linalg import Array
from ..messages import format_option
from ..naming import AxisNames, format_count, format_list

# Above this estimate of `df`, the t distribution is indistinguishable from the normal.
NEAR_NORMAL_DF = MAX_DF / 100
# A weight below this fraction of the median weight marks an outlier, and is reported.
LOW_WEIGHT_FRACTION = 0.25


def parse_family(name: Any, df: Any, observation_count: int) -> Family:
    """Validate the `family` and `df` options, and return the family."""
    if name not in ("normal", "t"):
        raise InputError(f'Unknown family {name!r}. Choose "normal" or "t".')
    if name == "normal":
        if df is not None:
            raise InputError(
                "Only the t family has degrees of freedom. Pass "
                + format_option("family", "t")
                + " too."
            )
        return NORMAL
    if observation_count < 3:
        raise InputError(
            "The t family weights whole observations, and needs three or more. Pass "
            + format_option("sample_dim")
            + " to name their axis."
        )
    return (
        StudentT(INITIAL_DF, is_estimated=True)
        if df is None
        else StudentT(parse_positive_number(df, "df"))
    )


def describe_excluded_observations(model: Model, samples: AxisNames) -> list[str]:
    """Return a note on the observations that the factors were estimated without, if any."""
    if not (indices := model.excluded_observations):
        return []
    listing = format_list((samples.format_label(0, index) for index in indices), len(indices))
    return [
        f"The factors were estimated without {format_count(len(indices), 'gross outlier')}: "
        f"{listing}. The other parameters and the log-likelihood use all observations, so the "
        "log-likelihood is below its maximum."
    ]


def describe_weights(family: Family, weights: Array, samples: AxisNames) -> list[str]:
    """Return a note on a near-normal `df` or on the observations with low weights, if any."""
    if family.is_estimated and family.df > NEAR_NORMAL_DF:
        return ["The degrees of freedom are effectively infinite: the normal family fits as well."]
    low_indices = np.argsort(weights)[
        : np.sum(weights < LOW_WEIGHT_FRACTION * np.median(weights))
    ].tolist()
    if not low_indices:
        return []
    listing = format_list(
        (f"{samples.format_label(0, index)} ({weights[index]:.2g})" for index in low_indices),
        len(low_indices),
    )
    return [f"The observations with the lowest weights: {listing}."]
