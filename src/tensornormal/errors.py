"""The exceptions and warnings that the package raises."""


class InputError(ValueError):
    """The data or an option is invalid."""


class IllPosedError(ValueError):
    """The likelihood of the model has no usable maximum on this data."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it reached a maximum."""


class ApproximationWarning(UserWarning):
    """A result was estimated from random draws, because the exact computation was too large."""


class SupportWarning(UserWarning):
    """Data varies in a direction in which the model has zero variance."""
