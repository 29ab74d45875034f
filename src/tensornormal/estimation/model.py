"""A model, the statistics of the data under it, and the update that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from ..components import Record, register
from ..covariance.base import Covariance
from ..families.base import Family
from ..families.normal import NORMAL
from ..linalg import Array, broadcast_batch_scalars
from ..means.base import Mean


@register
@dataclass(frozen=True)
class Model(Record):
    """A mean, a covariance and a family.

    Attributes:
        free_scale: Whether the scale of the covariance is estimated.
        excluded_observations: The indices of the gross outliers that the factors were estimated
            without. If there are any, the model is not a maximum-likelihood estimate.
        mean_covariance: The covariance under which the mean is estimated, before `covariance` is
            fitted to its residual. None if the two are estimated jointly.
    """

    mean: Mean
    covariance: Covariance
    free_scale: bool = True
    family: Family = NORMAL
    excluded_observations: tuple[int, ...] = ()
    mean_covariance: Covariance | None = None

    record_kind = "model"
    record_keys = (
        "mean",
        "covariance",
        "free_scale",
        "family",
        "excluded_observations",
        "mean_covariance",
    )

    @property
    def first_stage(self) -> Model:
        """The model with the covariance under which its mean was estimated, as a joint one."""
        if self.mean_covariance is None:
            return self
        return Model(self.mean, self.mean_covariance, self.free_scale, self.family)

    @property
    def is_two_stage(self) -> bool:
        """Whether the mean was estimated under other structures than those of `covariance`."""
        if self.mean_covariance is None:
            return False
        pairs = zip(
            self.covariance.separable_part.factors,
            self.mean_covariance.separable_part.factors,
            strict=True,
        )
        return not self.covariance.is_separable or not all(
            factor.has_same_structure(other) for factor, other in pairs
        )

    @property
    def estimated_modes(self) -> list[int]:
        """The modes whose factor has parameters."""
        return self.covariance.separable_part.blocks

    @property
    def covariance_parameter_count(self) -> int:
        """The number of free parameters outside the mean."""
        return self.free_scale + self.family.is_estimated + self.covariance.parameter_count

    @property
    def parameter_count(self) -> int:
        return self.mean.count_parameters(self.covariance) + self.covariance_parameter_count

    def with_scale(self, scale: Array) -> Model:
        return replace(self, covariance=self.covariance.with_scale(scale))

    def contains_model(self, null: Model, observation_count: int) -> bool:
        """Return whether `null` is a special case, and both are maximum-likelihood estimates.

        This model may exclude outliers, as that only lowers the likelihood ratio.
        """
        covariance, null_covariance = self.covariance, null.covariance
        has_same_scale = not null.free_scale and np.isclose(
            null_covariance.scale, covariance.scale, atol=0
        )
        return bool(
            covariance.maximizes_likelihood
            and null_covariance.maximizes_likelihood
            and not (null.excluded_observations or null.is_two_stage or self.is_two_stage)
            and (self.free_scale or has_same_scale)
            and self.family.contains_model(null.family)
            and covariance.contains_model(null_covariance)
            and self.mean.contains_model(null.mean, (observation_count, *covariance.shape))
        )


class Statistics(NamedTuple):
    """The result of one pass over the data.

    Attributes:
        model: The model at which the pass was made.
        log_likelihood: The log-likelihood of `model`, per cell.
        mean: The updated mean, about which the other statistics are taken.
        mean_gain: The log-likelihood gain per cell from updating the mean and the family.
        mean_square: The mean square of the whitened residuals.
        by_block: The statistic of each requested block of covariance parameters.
        family: The updated family, if it changes.
    """

    model: Model
    log_likelihood: Array
    mean: Mean
    mean_gain: Array
    mean_square: Array
    by_block: Mapping[int, Array]
    family: Family | None = None


class DataSource(Protocol):
    """The optimizer's interface to the data."""

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        """Make one pass over the data, for an update of the covariance's `blocks`."""


class Step(NamedTuple):
    """An update from `model` to `proposal`, and its approximate gain per cell.

    `is_valid` marks the batch members for which the update has a maximum.
    """

    model: Model
    log_likelihood: Array
    proposal: Model
    gain: Array
    is_valid: Array = True


class DegenerateError(Exception):
    """The covariance tends to a singular one along `mode`, or to zero if `mode` is None."""

    def __init__(self, covariance: Covariance, mode: int | None) -> None:
        self.covariance, self.mode = covariance, mode


def compute_step(source: DataSource, model: Model, blocks: Sequence[int]) -> Step:
    """Update the mean, the family, the scale and `blocks` from one pass over the data.

    Raises:
        DegenerateError: If the update fails for the whole batch, or for a single data set.
    """
    statistics = source.compute_statistics(model, blocks)
    model, covariance = statistics.model, statistics.model.covariance
    ratio = statistics.mean_square if model.free_scale else 1.0
    is_valid = (statistics.mean_square < np.inf) & (ratio > 0)
    if is_valid is not np.True_ and not np.all(is_valid):
        if not np.any(is_valid):
            raise DegenerateError(covariance, None)
        ratio = np.where(is_valid, ratio, 1)
    normalized = {
        block: statistic / broadcast_batch_scalars(ratio, statistic)
        for block, statistic in statistics.by_block.items()
    }
    rescaled = covariance.with_scale(covariance.scale * ratio)
    update = rescaled.update_parameters(normalized, model.free_scale)
    if update.failed_block is not None and not np.any(is_valid := is_valid & update.is_valid):
        raise DegenerateError(covariance, update.failed_block)
    gain = statistics.mean_gain + (ratio - 1 - np.log(ratio)) / 2 + update.gain
    family = statistics.family or model.family
    proposal = Model(statistics.mean, update.covariance, model.free_scale, family)
    return Step(model, statistics.log_likelihood, proposal, gain, is_valid)
