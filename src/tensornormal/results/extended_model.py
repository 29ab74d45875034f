"""A fitted model on its data, and its extension to requested slices."""

from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from typing import Any, Self

import numpy as np

from ..covariance.base import Covariance
from ..data.coordinates import Slices
from ..data.frame import Frame
from ..data.new_slices import SliceRequest
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array
from ..means.new_slices import MeanMap, build_extension_error, find_varying_mode, map_covariates
from ..missing.prediction import Predictor, create_predictor
from .conditional import ConditionalRecord
from .fit import FitRecord


@dataclass(frozen=True, eq=False)
class GivenData:
    """The data on which a prediction is conditional.

    Attributes:
        conditional: The distribution of its missing cells.
        modes: Its modes, in the order of the model's slices.
        map_mean: Maps the fitted mean to its cells.
    """

    fit: FitRecord
    conditional: ConditionalRecord
    modes: Frame
    map_mean: MeanMap


@dataclass(frozen=True, eq=False)
class ExtendedModel:
    """The model of `given`, on its slices and the new ones of `request`.

    Attributes:
        stack: The requested cells, which are NaN unless `given` has observed them.
        map_mean: Maps the fitted mean to the requested cells.
    """

    given: GivenData
    request: SliceRequest
    stack: Stack
    covariance: Covariance
    map_mean: MeanMap

    @classmethod
    def from_request(cls, given: GivenData, request: SliceRequest, covariates: Any) -> Self:
        """`covariates` are those of the requested cells, for a mean that needs them.

        Raises:
            InputError: If the mean or the covariance does not determine the new slices.
        """
        evaluation, fit = given.conditional.evaluation, given.fit
        mean, stack = fit.model.mean, request.build_stack(evaluation.stack)
        problems, map_mean = [], lambda mean: request.repeat_slices(given.map_mean(mean))
        if (mode := find_varying_mode(mean, request)) is not None:
            if covariates is None or mean.is_cellwise or not mean.is_linear:
                problems.append(build_extension_error(mean, request, mode).args[0])
            else:
                map_mean = map_covariates(mean, covariates, stack, fit.mean_plan.terms)
        try:
            covariance = extend_covariance(evaluation.covariance, request)
        except InputError as error:
            problems.append(error.args[0])
        if problems:
            raise InputError(problems[0] + (" " + problems[1] if problems[1:] else ""))
        return cls(given, request, stack, covariance, map_mean)

    @cached_property
    def predictor(self) -> Predictor:
        known = self.given.conditional.evaluation.covariance
        return create_predictor(known, self.covariance, self.request.indices)

    @cached_property
    def mean_values(self) -> Array:
        """The mean of the requested cells; NaN where the model does not determine them."""
        mask, order = self.given.conditional.unidentified_mask, len(self.request.shape)
        for mode, indices in self.request.indices.items():
            # A new slice is determined wherever some known slice is.
            new_slice = mask.all(axis=mode - order, keepdims=True)
            mask = np.concat([mask, new_slice], mode - order).take(
                indices, mode - order, mode="clip"
            )
        return np.where(mask, np.nan, self.map_mean(self.given.fit.model.mean))


def extend_covariance(covariance: Covariance, request: SliceRequest) -> Covariance:
    for mode in request.extended_modes:
        slices = Slices.from_mode(request.extended, mode)
        covariance = covariance.transform_factors(mode, methodcaller("append_slices", slices))
    return covariance
