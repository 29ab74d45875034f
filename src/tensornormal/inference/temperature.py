"""Calibrate class probabilities by dividing held-out log-densities by one temperature."""

import numpy as np

from ..linalg import Array

# Ends the search where the densities carry no information, and the loss has no minimum.
MAX_TEMPERATURE = 1e12
# In nats over all observations, which is one standard error of the temperature. With few
# observations the minimum itself is often too high, and the priors then cost accuracy.
LOSS_TOLERANCE = 0.5


def assign_stratified_folds(classes: Array, fold_count: int) -> Array:
    """Return each observation's fold, or -1 for the only member of a class.

    Each class is split into contiguous blocks, which keeps dependent neighbors in one fold. No
    fold holds a whole class.
    """
    folds = np.full(len(classes), -1)
    for class_index, count in enumerate(np.bincount(classes)):
        if count > 1:
            # The offset spreads classes with fewer members than folds over all folds.
            blocks = np.arange(count) * fold_count // count
            folds[classes == class_index] = (blocks + class_index) % fold_count
    return folds


def estimate_temperature(log_densities: Array, classes: Array, log_priors: Array) -> float:
    """Return the lowest temperature from 1 whose log loss is within `LOSS_TOLERANCE` of the best.

    `log_densities` has a row for each observation and a column for each class. The loss is convex
    in the inverse temperature, so each root is unique.
    """
    from scipy.optimize import brentq
    from scipy.special import log_softmax

    is_true_class = classes[:, None] == np.arange(len(log_priors))
    margins = log_densities - log_densities[is_true_class][:, None]

    def compute_log_probabilities(log_temperature: float) -> Array:
        return log_softmax(margins / np.exp(log_temperature) + log_priors, axis=1)

    def compute_loss(log_temperature: float) -> float:
        return -float(compute_log_probabilities(log_temperature)[is_true_class].sum())

    def compute_slope(log_temperature: float) -> float:
        """Return the derivative of the loss in the inverse temperature."""
        return float(np.vdot(np.exp(compute_log_probabilities(log_temperature)), margins))

    if compute_slope(0) <= 0:
        return 1.0
    best = float(np.log(MAX_TEMPERATURE))
    if compute_slope(best) < 0:
        best = brentq(compute_slope, 0, best)
    max_loss = compute_loss(best) + LOSS_TOLERANCE
    if compute_loss(0) <= max_loss:
        return 1.0
    return float(np.exp(brentq(lambda point: compute_loss(point) - max_loss, 0, best)))
