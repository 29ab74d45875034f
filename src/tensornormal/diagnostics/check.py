"""The base class of the checks, and the check that wraps a user's statistic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..linalg import Array, to_numpy
from ..naming import AxisNames
from .design import CheckDesign
from .residual import Residual

# A statistic counts as constant if its s.d. is below these fractions of the s.d. of an average of
# cells (for a user's statistic, of its s.d. on white noise). Such variation is refit error.
CONSTANT_TOLERANCE = 0.01
CONSTANT_RELATIVE_TOLERANCE = 0.03
# Only the order of magnitude of a user's statistic's s.d. is needed, so few samples suffice.
NOISE_SAMPLE_COUNT = 10
# For readability, a finding names at most this many cells, slices or observations.
MAX_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class DataLabels:
    """The labels of the data's modes and observations, and the mask of its observed cells."""

    modes: AxisNames
    samples: AxisNames
    observed_mask: Array
    has_clusters: bool = False

    def format_observation(self, index: int) -> str:
        name = self.samples.dims[0] if len(self.samples.dims) == 1 else "observation"
        return (
            f"{name} "
            f"{self.samples.format_label(0, index) if len(self.samples.dims) == 1 else index}"
        )

    def format_observation_suffix(self, index: int) -> str:
        return f" in {self.format_observation(index)}" if len(self.observed_mask) > 1 else ""


class Finding(NamedTuple):
    """A description of a misfit. Findings are sorted by `size`.

    `size` is about the ratio of the data's s.d. to the model's at the misfit, or its inverse.
    """

    size: float
    text: str


class Check(ABC):
    """Statistics of the residual that are large when the model has a certain fault.

    A check may have several variants of its statistic, such as one for each mode. Its outcome is
    that of the most extreme variant. `variant` arguments are indices into them.
    """

    name: str
    is_secondary = False  # other faults also trigger this check, so their findings come first
    tests_covariance = False  # an estimate of every covariance leaves it nothing to test

    def __init__(self, design: CheckDesign) -> None:
        self.design = design

    @abstractmethod
    def compute_statistics(self, residual: Residual) -> list[Array]:
        """Return a NumPy array for each variant, with its value in each data set."""

    @abstractmethod
    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding | None:
        """Return the size, location and remedy of the fault in the one data set of `residual`."""

    def get_skip_reason(self) -> str | None:
        """Return why the check does not apply to `design`, or None if it applies."""
        return None

    @cached_property
    def skip_reason(self) -> str | None:
        """Why the check does not apply: its own reason, or one that several checks share."""
        design = self.design
        is_fitted = design.is_in_sample and design.model.covariance.fits_all_covariances
        if self.tests_covariance and is_fitted:
            return "The core adapts to every covariance of this data. Check held-out data."
        return self.get_skip_reason()

    def format_variant(self, variant: int, names: AxisNames) -> str:
        return ""

    def compute_min_deviation(self, residual: Residual, expected: Array) -> Array:
        """Return the s.d. below which a statistic with the mean `expected` counts as constant."""
        tolerance = np.maximum(CONSTANT_RELATIVE_TOLERANCE * abs(expected), CONSTANT_TOLERANCE)
        return tolerance / residual.cell_count**0.5


class CustomCheck(Check):
    """A user's function of the whitened residual."""

    def __init__(self, design: CheckDesign, name: str, function: Callable[[Array], float]) -> None:
        super().__init__(design)
        self.name, self.function = name, function

    def compute_statistics(self, residual: Residual) -> list[Array]:
        pairs = zip(to_numpy(residual.whitened), np.sqrt(residual.mean_squares), strict=True)
        return [np.array([self.function(whitened * scale) for whitened, scale in pairs])]

    def compute_min_deviation(self, residual: Residual, expected: Array) -> Array:
        rng, shape = np.random.default_rng(0), residual.raw.shape[1:]
        values = [self.function(rng.standard_normal(shape)) for _ in range(NOISE_SAMPLE_COUNT)]
        return CONSTANT_TOLERANCE * np.std(values)

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        return Finding(1.0, f"Your statistic {self.name!r} is larger than the model allows.")
