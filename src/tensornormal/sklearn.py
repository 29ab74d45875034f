"""Estimators for scikit-learn, which wrap `tensornormal.fit`.

`X` has the observations on axis 0. If an earlier step flattens them, give `shape`. NaN marks a
missing cell.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, Self

import numpy as np
import pandas
from scipy.special import log_softmax
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from . import Fit, Groups, IllPosedError, InputError, fit
from .api.fit import build_fit_record
from .data.covariates import align_rows
from .data.frame import Frame, PerModeArrays, Tensor, is_labeled, match_labels
from .data.labels import convert_labeled, get_indexes, has_same_labels, is_pandas, resolve_index
from .data.stack import stack_data, stack_for_model
from .data.validation import read_finite_numbers
from .inference.temperature import assign_stratified_folds, estimate_temperature
from .linalg import Array

__all__ = ["TensorCovariance", "TensorLDA"]

# Each fit then has 80% of the observations, so it is about as overconfident as the whole fit.
FOLD_COUNT = 5
# The fits to the folds determine only one number, so a loose tolerance per cell suffices.
FOLD_TOLERANCE = 1e-4
# A t fit without a maximum is repeated with this multiple of the df that bounds its likelihood.
DF_MARGIN = 2.0


class _SeparableEstimator(BaseEstimator):  # type: ignore[misc]
    shape: tuple[int, ...] | None
    covariance: Any
    family: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def _fit_model(
        self, fit_function: Callable[..., Any], values: Tensor, mean: Any, group_count: int = 1
    ) -> Any:
        """Call `fit_function`, with a fixed df if the t family has no maximum otherwise.

        If the mean passes through k of n observations of m cells, the likelihood grows without
        bound as the scale goes to zero, unless df > m k / (n - k).
        """
        fit_model = partial(fit_function, values, 0, mean, self.covariance, family=self.family)
        try:
            return fit_model()
        except IllPosedError:
            if self.family != "t" or len(values) <= group_count:
                raise
        df = DF_MARGIN * prod(self.shape_) * group_count / (len(values) - group_count)
        result = fit_model(df=df)
        result.notes += [f"The likelihood has no maximum in df, so df was fixed at {df:.3g}."]
        return result

    def _read_training_data(self, X: Any) -> Tensor:
        """Validate `X` and record its axes. The result has its labels, unless it is reshaped."""
        X = X if is_pandas(X) else convert_labeled(X, "X")
        values = self._validate(X, reset=True)
        self.shape_ = (
            values.shape[1:] if self.shape is None else tuple(np.ravel(self.shape).tolist())
        )
        frame = Frame.from_array(convert_labeled(X, "X"), values)
        self._modes, tensors = frame.select_axes(range(1, values.ndim)), self._reshape(values)
        return frame.wrap_array(tensors) if tensors.shape == values.shape else tensors

    def _read_new_data(self, X: Any) -> Array:
        """Validate `X`, and return a plain array in the label order of the training data."""
        check_is_fitted(self)
        if not is_pandas(X):
            X = convert_labeled(X, "X", self._modes)
        if is_labeled(X) and self._modes.is_labeled:
            check_array(X, allow_nd=True, ensure_all_finite="allow-nan")
            return self._reshape(stack_for_model(self._modes, X, "X").load_values("X").values)
        values = self._validate(X, reset=False)
        if is_pandas(X) and len(self._modes.dims) == 1:
            values = stack_for_model(self._modes, X, "X").values
        return self._reshape(values)

    def _validate(self, X: Any, reset: bool) -> Array:
        X = np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else X
        options = {"ensure_all_finite": "allow-nan", "dtype": ["float64", "float32"]}
        values = check_array(X, allow_nd=True, ensure_min_samples=2 if reset else 1, **options)
        if values.ndim == 2 or reset:
            rows = X if values.ndim == 2 else values.reshape(len(values), -1)
            validate_data(self, rows, reset=reset, skip_check_array=True)
        return values

    def _reshape(self, values: Array) -> Array:
        if values.shape[1:] not in (self.shape_, (prod(self.shape_),)):
            raise InputError(
                f"X has shape {values.shape}, but an observation has shape {self.shape_}."
            )
        return values.reshape(len(values), *self.shape_)


def _align_targets(X: Any, y: Any) -> Any:
    """Sort a labeled `y` like the observations of a labeled `X`."""
    labeled_data = convert_labeled(X, "X")
    if not is_labeled(labeled_data) or not (target_indexes := get_indexes(y)):
        return y
    index, target_index = get_indexes(X if is_pandas(X) else labeled_data)[0], target_indexes[0]
    if index is None or target_index is None:
        return y
    # Cross-validation turns a default index into any unnamed integers, which still mean positions.
    is_positional = any(
        candidate.name is None and candidate.dtype.kind in "iu"
        for candidate in (index, target_index)
    )
    if is_positional and not has_same_labels(index, target_index):
        return y
    resolve_index(index, target_index, "X")  # rejects a default index that is ambiguous
    return align_rows(y, stack_data(labeled_data, 0), "The targets y")


def _read_priors(priors: Any, classes: Array) -> Array:
    """Return the priors in the order of `classes`, matching a dict or a Series by label."""
    priors = pandas.Series(priors) if isinstance(priors, Mapping) else priors
    values, _ = read_finite_numbers(priors, "priors")
    if len(indexes := get_indexes(priors)) == 1:
        expected = pandas.Index(classes)
        index = resolve_index(indexes[0], expected, "priors")
        order = match_labels(expected, index, "class", "priors", "y")
        values = values if order is None else values[order]
    if values.shape != classes.shape or not (values > 0).all():
        raise InputError(f"priors must be {len(classes)} positive numbers, not {priors!r}.")
    return values.astype(np.float64)


def _compute_class_log_densities(class_fit: Fit, values: Array) -> Array:
    """Return the log-density of each observation (rows) under each group's mean (columns)."""
    distribution, means = class_fit.distribution, _get_class_means(class_fit)
    # Every class must be scored on the same cells, and only within the support.
    values = np.where(np.isnan(means).any(axis=0), np.nan, values)
    log_densities = []
    for mean in means:
        residual = values - mean
        if distribution.record.covariance.is_singular:
            projection = distribution.colorize(distribution.whiten(residual))
            residual = np.where(np.isnan(values), np.nan, projection)
        log_densities.append(distribution.logpdf(residual))
    return np.transpose(log_densities)


def _get_class_means(class_fit: Fit) -> Array:
    return np.asarray(class_fit.mean_model.coefficients)  # type: ignore[union-attr]


class TensorCovariance(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _SeparableEstimator):  # type: ignore[misc]
    """A separable covariance, for whitening and for densities. The options are those of `fit`.

    Attributes:
        fit_: The `Fit`.
        location_: The mean.
        covariances_: The normalized factors.
        scale_: The variance that multiplies them.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        mean: Any = "free",
        covariance: Any = "auto",
        family: str = "normal",
    ) -> None:
        self.shape, self.mean, self.covariance, self.family = shape, mean, covariance, family

    def fit(self, X: Any, y: Any = None) -> Self:
        self.fit_ = self._fit_model(fit, self._read_training_data(X), self.mean)
        if not self.fit_.record.model.mean.is_shared:
            raise InputError("The mean must be the same for all observations, new ones included.")
        distribution, self._n_features_out = self.fit_.distribution, prod(self.shape_)
        self.location_, self.scale_ = np.asarray(distribution.mean), distribution.scale
        self.covariances_ = PerModeArrays(
            distribution.record.modes, distribution.record.build_factor_matrix
        )
        return self

    def score_samples(self, X: Any) -> Array:
        """Return the log-density of each observation."""
        values = self._read_new_data(X)
        return self.fit_.score(values)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the average log-density."""
        return float(self.score_samples(X).mean())

    def transform(self, X: Any) -> Array:
        """Return the whitened observations, flattened to rows for the next step of a pipeline."""
        values = self._read_new_data(X)
        return self.fit_.distribution.whiten(values).reshape(len(values), -1)


class TensorLDA(ClassifierMixin, _SeparableEstimator):  # type: ignore[misc]
    """Linear discriminant analysis in which the classes share a separable covariance.

    Args:
        priors: The probability of each class, in sorted order, or by class in a dict or a Series.
            By default its fraction of the data.
        calibrate: Whether to divide the log-densities by a cross-validated temperature. With
            False, the probabilities are those of the fitted model.

    Attributes:
        fit_: The `Fit`, with a mean for each class.
        classes_: The labels, sorted.
        means_: The mean of each class.
        priors_: The probability of each class.
        temperature_: The divisor of the log-densities, at least 1.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        covariance: Any = "auto",
        family: str = "normal",
        priors: Any = None,
        calibrate: bool = True,
    ) -> None:
        self.shape, self.covariance, self.family, self.priors = shape, covariance, family, priors
        self.calibrate = calibrate

    def fit(self, X: Any, y: Any) -> Self:
        if self.calibrate not in (True, False):
            raise InputError(f"calibrate must be True or False, not {self.calibrate!r}.")
        values, labels = self._read_training_data(X), column_or_1d(_align_targets(X, y), warn=True)
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        self.classes_, groups, counts = np.unique(labels, return_inverse=True, return_counts=True)
        priors = _read_priors(counts if self.priors is None else self.priors, self.classes_)
        self.fit_ = self._fit_model(fit, values, Groups(groups), len(counts))
        self.priors_ = priors / priors.sum()
        self.means_ = _get_class_means(self.fit_)
        self.temperature_ = self._select_temperature(values, groups) if self.calibrate else 1.0
        return self

    def _select_temperature(self, values: Tensor, groups: Array) -> float:
        """Cross-validate the whole fit, including its choice of structures and its support."""
        folds, class_counts = assign_stratified_folds(groups, FOLD_COUNT), np.bincount(groups)
        log_densities = np.full((len(groups), len(class_counts)), np.nan)
        # The whole data has been screened for missing-value codes.
        fit_fold = partial(build_fit_record, missing=[], tol=FOLD_TOLERANCE)
        for fold in np.unique(folds[folds >= 0]):
            is_held_out = folds == fold
            mean = Groups(groups[~is_held_out])
            try:
                record = self._fit_model(fit_fold, values[~is_held_out], mean, len(class_counts))
            except IllPosedError, InputError:  # too few observations remain for this model
                continue
            held_out = np.asarray(values)[is_held_out]
            log_densities[is_held_out] = _compute_class_log_densities(Fit(record), held_out)
        is_scored = np.isfinite(log_densities).all(axis=1)
        if not is_scored.any():
            self.fit_.notes += [
                "The class probabilities are not calibrated: there are too few observations to "
                "cross-validate this model. Choose a simpler covariance."
            ]
            return 1.0
        return estimate_temperature(
            log_densities[is_scored], groups[is_scored], np.log(class_counts)
        )

    def predict_log_proba(self, X: Any) -> Array:
        values = self._read_new_data(X)
        log_densities = _compute_class_log_densities(self.fit_, values)
        return log_softmax(log_densities / self.temperature_ + np.log(self.priors_), axis=1)

    def predict_proba(self, X: Any) -> Array:
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Any) -> Array:
        """Return each class's log-probability; with two classes, the log-odds of the second."""
        scores = self.predict_log_proba(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Array:
        class_indices = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[class_indices]
