"""Apply a fitted mean to requested slices, some of which are new."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..data.frame import is_labeled
from ..data.new_slices import SliceRequest
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array
from ..messages import Message
from .base import NESTING_TOLERANCE, Mean

# Maps the fitted mean, or the same with other parameters, to its values at certain cells.
type MeanMap = Callable[[Mean], Array]


def is_constant_along(mean: Mean, axis: int) -> bool:
    """Return whether all slices along `axis` have the same mean, at any parameters."""
    if not mean.is_linear or mean.is_cellwise:
        return False
    rng, shapes = np.random.default_rng(0), [*map(np.shape, mean.get_parameters())]
    offset = mean.with_parameters([*map(np.zeros, shapes)]).get_values()
    change = mean.with_parameters([*map(rng.standard_normal, shapes)]).get_values() - offset
    is_change_constant = np.ptp(change, axis).max() <= NESTING_TOLERANCE * abs(change).max()
    return bool(is_change_constant and not np.ptp(offset, axis).any())


def find_varying_mode(mean: Mean, request: SliceRequest) -> int | None:
    """Return a mode with new slices along which `mean` varies, if there is one."""
    order = len(request.shape)
    return next((k for k in request.extended_modes if not is_constant_along(mean, k - order)), None)


def map_mean(applied: Mean) -> MeanMap:
    """Return the map to the cells of `applied`, which is the fitted mean with other covariates."""
    return lambda mean: applied.with_parameters(mean.get_parameters()).get_values()


def map_covariates(mean: Mean, covariates: Any, target: Stack, terms: Sequence[Any]) -> MeanMap:
    """Return the map to the cells of `target`. Labeled `covariates` may cover more cells."""
    if is_labeled(covariates) and target.frame.is_labeled:
        for dim, index in covariates.indexes.items():
            labels = target.frame.coords.indexes.get(dim)
            if labels is not None and dim in covariates.dims:
                covariates = covariates.isel({dim: index.isin(labels)})
    return map_mean(mean.with_covariates(covariates, target, terms))


def build_extension_error(mean: Mean, request: SliceRequest, mode: int) -> InputError:
    """Return the error for a `mean` that varies along `mode`, and has no covariates."""
    frame = request.extended
    others = [k for k in range(len(frame.shape)) if k not in request.extended_modes]
    keys = [k if str(frame.dims[k]) == f"dim_{k}_" else frame.dims[k] for k in others]
    example = Message('"constant"', command_text="constant")
    if keys:
        command_text = f" or additive:{','.join(map(str, keys))}"
        example += Message(f" or tn.Additive({keys})", command_text=command_text)
    return InputError(
        f"The {mean.name} mean varies along {frame.names.format_mode(mode)}, so it does not "
        f"determine the mean of the new {request.format_new_slices(mode)}. Fit a mean that is "
        "constant along that mode, such as "
        + example
        + Message(
            ". A Linear or known mean extends if covariates= holds its design or its values at "
            "the new cells.",
            command_text=".",
        )
    )
