"""Build the labeled parameters of a fitted mean."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..data.frame import Frame, Tensor, is_labeled
from ..data.stack import Stack
from ..estimation.identifiability import UnidentifiedParameters
from ..estimation.model import Model
from ..inference.standard_errors import SamplingErrors
from ..linalg import Array, move_to_device
from ..means.results import LinearModel, MeanModel, ResultContext
from ..missing.pattern import MissingPattern
from ..missing.results import ConditioningOutputs


def find_observed_cells(data: Stack) -> Array:
    """Return the mask of observed cells, without reading chunked or device data."""
    is_loaded = isinstance(data.values, np.ndarray)  # data with missing cells always is
    return ~np.isnan(data.values) if is_loaded else np.broadcast_to(True, data.values.shape)


def attach_errors(result: LinearModel, get_errors: Callable[[], SamplingErrors]) -> LinearModel:
    """Return `result` with the errors of `get_errors`, which is called on first access."""
    read_field = partial(_read_error_field, get_errors, result.coefficients)
    return replace(
        result,
        standard_errors=partial(read_field, "standard_errors"),
        degrees_of_freedom=partial(read_field, "df"),
        error_method=partial(read_field, "method"),
    )


def _read_error_field(get_errors: Callable[[], SamplingErrors], template: Tensor, name: str) -> Any:
    """Return the field `name`; an array gets the labels and the device of `template`."""
    errors = get_errors()
    if name == "method":
        return errors.method
    values = np.where(np.isnan(errors.standard_errors), np.nan, getattr(errors, name))
    if is_labeled(template):
        return template.copy(data=move_to_device(values, template.data))
    return move_to_device(values, template)


def build_mean_model(
    model: Model,
    observed_mask: Array,
    modes: Frame,
    terms: Sequence[Any],
    unidentified: UnidentifiedParameters,
) -> MeanModel | None:
    """Return the labeled parameters of the mean, with NaN for those that are undetermined."""
    covariance = model.covariance
    variance_ratio = model.family.compute_mean_variance_ratio(covariance.rank)
    covariance = covariance.with_scale(covariance.scale * variance_ratio)
    get_pattern = cache(lambda: MissingPattern(~observed_mask))

    def impute(array: Array) -> Array:
        return get_pattern().condition(array, covariance, ConditioningOutputs()).filled

    return model.mean.build_result(
        ResultContext(
            covariance,
            observed_mask,
            modes,
            terms,
            unidentified.build_unknown_variance_mask(modes.shape),
            impute,
        )
    )
