"""New data that continues one tensor with new slices, such as later dates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.coordinates import Slices
from ..data.frame import is_labeled
from ..data.labels import convert_labeled
from ..data.missing_codes import screen_values
from ..data.new_slices import SliceRequest
from ..data.stack import Stack, stack_for_model
from ..diagnostics.context import DiagnosticContext
from ..diagnostics.continuation import build_continuation_context
from ..errors import InputError
from ..linalg import Array
from ..means.base import Mean
from ..means.new_slices import is_constant_along, map_mean
from ..messages import Message
from ..naming import format_label, format_list
from .conditional import ConditionalRecord
from .extended_model import ExtendedModel, GivenData, extend_covariance
from .fit import FitRecord
from .imputation import ImputationRecord

SUBJECT = "The new data"


@dataclass(frozen=True, eq=False)
class Continuation:
    """The new data `stack`, whose slices of `mode` are the new ones of `model`."""

    model: ExtendedModel
    stack: Stack
    mode: int

    @cached_property
    def joined_data(self) -> GivenData:
        """The training data followed by the new data."""
        model, given, modes = self.model, self.model.given, self.model.request.extended
        training, axis = given.conditional.evaluation, self.mode - len(modes.shape)

        def join_slices(first: Array, second: Array) -> Array:
            parts = (np.reshape(x, (1, *x.shape[-len(modes.shape) :])) for x in (first, second))
            return np.concat([*parts], axis)

        def map_joined_mean(mean: Mean) -> Array:
            return join_slices(given.map_mean(mean), model.map_mean(mean))

        values = join_slices(training.stack.values, self.stack.values)
        evaluation = replace(
            training,
            stack=replace(training.stack, values=values, frame=modes, model_modes=None),
            mean=join_slices(training.mean, model.mean_values),
            covariance=model.covariance,
            names=modes.names,
        )
        return GivenData(given.fit, ConditionalRecord(evaluation), modes, map_joined_mean)

    def compute_log_densities(self) -> Array:
        """Return the log-density of the new data given the training data, as one observation."""
        joined, training = (data.conditional for data in (self.joined_data, self.model.given))
        return (
            joined.evaluation.compute_log_densities() - training.evaluation.compute_log_densities()
        )

    def build_context(self, rng: np.random.Generator) -> DiagnosticContext:
        """Prepare the new data for the checks. `rng` draws the missing cells."""
        model = self.model
        return build_continuation_context(
            model.given.fit.model,
            self.joined_data.conditional.evaluation,
            self.stack.with_device(None),
            Slices.from_mode(model.request.extended, self.mode),
            model.map_mean,
            rng,
        )


def build_given_data(fit: FitRecord, new_data: Any, covariates: Any) -> GivenData:
    """Return the training data, or `new_data` on the same slices."""
    if new_data is None:
        evaluation, mean = fit.evaluate_training_data(), fit.model.mean
        stack = evaluation.stack.with_device(fit.data.frame.device_array)
        record = ImputationRecord(replace(evaluation, stack=stack), fit, mean, is_new=False)
    else:
        refuse_new_labels(fit, new_data)
        evaluation, mean = fit.evaluate_new_data(new_data, covariates)
        record = ImputationRecord.from_user_data(evaluation, fit=fit, target=mean, is_new=True)
    return GivenData(fit, record, fit.data.modes, map_mean(mean))


def find_continuation(fit: FitRecord, new_data: Any, covariates: Any) -> Continuation | None:
    """Return the continuation, if `fit` is of one tensor and a mode has only new labels."""
    array, unknown_labels = _find_unknown_labels(fit, new_data)
    modes = fit.data.modes
    if len(unknown_labels) != 1 or fit.data.sample_axes or {*array.dims} != {*modes.dims}:
        return None
    ((mode, labels),) = unknown_labels.items()
    if len(labels) < array.sizes[modes.dims[mode]]:
        return None
    try:
        with fit.suggest_projection():
            request = _request_slices(fit, array, mode)
            model = ExtendedModel.from_request(
                build_given_data(fit, None, None), request, covariates
            )
    except InputError as error:
        raise InputError(_describe_labels(fit, mode, labels) + " " + error.args[0]) from None
    stack = stack_for_model(model.stack.modes, array, SUBJECT).load_values("New slices")
    return Continuation(model, screen_values(stack, fit.missing_codes, SUBJECT)[0], mode)


def refuse_new_labels(fit: FitRecord, new_data: Any) -> None:
    """Raise an `InputError` that names `predict`, if `new_data` has labels that it could take."""
    array, unknown_labels = _find_unknown_labels(fit, new_data)
    for mode, labels in unknown_labels.items():
        try:
            extend_covariance(fit.model.covariance, _request_slices(fit, array, mode))
        except InputError:
            continue
        if not is_constant_along(fit.model.mean, mode - len(fit.data.modes.shape)):
            continue
        remedy = "Rename or drop them. To predict at new labels, use " + Message(
            "fit.predict", command_text="the predict command"
        )
        if not fit.data.sample_axes:
            remedy += ". To score or check new slices, pass them alone, along one mode"
        raise InputError(_describe_labels(fit, mode, labels) + " " + remedy + ".")


def _find_unknown_labels(fit: FitRecord, new_data: Any) -> tuple[Any, dict[int, Any]]:
    """Return `new_data` as a DataArray if it has labels, and by mode those that `fit` lacks."""
    modes = fit.data.modes
    if new_data is None or not modes.is_labeled:
        return new_data, {}
    array = convert_labeled(new_data, SUBJECT, modes, *fit.data.sample_axes)
    unknown_labels = {}
    for mode, dim in enumerate(modes.dims if is_labeled(array) else ()):
        if (known := modes.get_labels(mode)) is None or dim not in array.coords:
            continue
        if dim not in array.dims and not array[dim].ndim:  # one selected slice
            array = array.expand_dims(dim)
        labels = array.indexes.get(dim, known)
        if not labels.equals(known) and len(labels := labels[~labels.isin(known)]):
            unknown_labels[mode] = labels
    return array, unknown_labels


def _request_slices(fit: FitRecord, array: Any, mode: int) -> SliceRequest:
    """Return the request for the slices that `array` has along `mode`."""
    modes = fit.data.modes
    names = Slices.from_mode(modes, mode).list_coordinate_names()
    return SliceRequest.from_coords(
        modes, {name: array[name] for name in names if name in array.coords}
    )


def _describe_labels(fit: FitRecord, mode: int, labels: Any) -> str:
    listed = format_list(map(format_label, labels), len(labels))
    return f"{SUBJECT} has the unknown labels {listed} along {fit.data.modes.dims[mode]!r}."
