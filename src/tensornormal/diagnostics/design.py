"""The relation between a model and the checked data, and how simulations reproduce it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from ..covariance.factors.base import Factor
from ..estimation.model import Model
from ..estimation.sources.complete import compute_batch_residual
from ..inference.bootstrap import BootstrapDesign, BootstrapSample, draw_data_sets
from ..linalg import Array
from ..means.base import Mean
from .residual import Residual


def is_unstructured(factor: Factor) -> bool:
    """Return whether `factor` can hold any correlations, as a matrix or in low-rank form."""
    return factor.is_dense or factor.shrinkage > 0


@dataclass(frozen=True)
class CheckDesign:
    """A model and the data that it is checked on.

    Attributes:
        model: The fitted or known model.
        observation_count: The number of observations that are checked.
        training_count: The number of observations that the model was fitted to; 0 if it is known.
        held_out_mean: The mean of the checked observations; None if they are the training data.
        is_filled: Whether conditional draws replace missing cells in the training data.
    """

    model: Model
    observation_count: int
    training_count: int = 0
    held_out_mean: Mean | None = None
    is_filled: bool = False

    # Whether the checked data continues the training data, and `model` is conditional on that.
    is_conditional = False

    @property
    def is_in_sample(self) -> bool:
        return bool(self.training_count) and self.held_out_mean is None

    @property
    def is_known(self) -> bool:
        is_given = self.model.mean.is_linear and not self.model.mean.get_parameters()
        return not self.training_count or (is_given and not self.model.covariance_parameter_count)

    @property
    def is_mean_fixed(self) -> bool:
        """Whether the mean was fitted to the data in a way that cannot be repeated."""
        return not self.model.mean.can_refit(self.model.family.is_heavy_tailed)

    @property
    def nonsingleton_modes(self) -> list[int]:
        """The modes whose covariance factor has a rank above 1."""
        return [mode for mode, rank in enumerate(self.model.covariance.ranks) if rank > 1]

    @property
    def replicate_count(self) -> int:
        return self.observation_count - (self.model.mean.design_rank if self.is_in_sample else 0)

    @property
    def bootstrap_design(self) -> BootstrapDesign:
        """The design that simulates the fit. A linear mean is zeroed: residuals are invariant."""
        model = replace(self.model, mean=self.model.mean.shift_to_zero())
        return BootstrapDesign(
            model,
            self.observation_count if self.is_known else self.training_count,
            is_refitted=not self.is_known,
            statistic_cell_count=self.observation_count * prod(model.covariance.shape),
        )

    def fits_variances(self, mode: int) -> bool:
        return (
            self.is_in_sample and self.model.covariance.separable_part.factors[mode].has_variances
        )

    def fits_correlations(self, mode: int) -> bool:
        factor = self.model.covariance.separable_part.factors[mode]
        return self.fits_variances(mode) and is_unstructured(factor)

    def build_residual(self, raw: Array, model: Model) -> Residual:
        return Residual(raw, model, estimate_scale=not (self.is_in_sample and model.free_scale))

    def build_statistic(
        self, compute_statistics: Callable[[Residual], Sequence[Array]]
    ) -> Callable[[BootstrapSample], list[Array]]:
        """Return the bootstrap statistic that applies `compute_statistics` to simulated residuals.

        Each array that `compute_statistics` returns has the data sets on axis 0.
        """
        true_model = self.bootstrap_design.model

        def compute_sample_statistics(sample: BootstrapSample) -> list[Array]:
            data, mean = sample.data, sample.model.mean
            if self.held_out_mean is not None and not self.is_known:
                true_mean = (
                    true_model.mean if mean.is_shared else self.held_out_mean.shift_to_zero()
                )
                shape = data.shape[0], self.observation_count
                data = draw_data_sets(true_model, true_mean, *shape, sample.rng, data)
                mean = mean if mean.is_shared else true_mean.with_parameters(mean.get_parameters())
            residual = self.build_residual(compute_batch_residual(data, mean), sample.model)
            return [values[sample.is_valid] for values in compute_statistics(residual)]

        return compute_sample_statistics
