"""The normal family."""

from typing import Any, Self

import numpy as np

from ..covariance.density import LOG_2PI
from ..linalg import Array, move_to_device
from .base import Family, FamilyUpdate

# The floor of the scale's update keeps the likelihood of an exact fit finite.
MIN_SCALE_RATIO = 1e-32


class Normal(Family):
    """The family in which the squared distance Q has a χ² distribution."""

    name = "normal"
    record_kind = "family"

    def to_record(self) -> dict[str, Any]:
        return {"df": None, "is_estimated": False}

    def compute_log_densities(self, norms: Array, dimensions: Array, log_dets: Array) -> Array:
        return -0.5 * (norms + move_to_device(log_dets + dimensions * LOG_2PI, norms))

    def update_parameters(
        self, norms: Array, dimensions: Array, free_scale: bool, sample_weights: Array = 1.0
    ) -> FamilyUpdate[Self]:
        if not free_scale:
            return FamilyUpdate(self, 1.0, 0.0)
        cell_count = np.broadcast_to(sample_weights * dimensions, norms.shape).sum(axis=-1)
        ratio = np.maximum((sample_weights * norms).sum(axis=-1) / cell_count, MIN_SCALE_RATIO)
        return FamilyUpdate(self, ratio, cell_count * (ratio - 1 - np.log(ratio)) / 2)


NORMAL = Normal()
