"""Check new slices of one tensor, given the training data.

Their prediction errors have a Kronecker covariance, whose factor along that mode is conditional.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np

from ..covariance.base import Covariance
from ..covariance.density import draw_noise
from ..covariance.factors.conditional import condition_factor
from ..data.coordinates import Slices
from ..data.stack import Stack
from ..errors import InputError
from ..estimation.model import Model
from ..estimation.sources.complete import compute_batch_residual
from ..inference.bootstrap import BootstrapDesign, BootstrapSample
from ..linalg import Array
from ..means.base import KnownMean
from ..means.new_slices import MeanMap
from ..missing.evaluation import Evaluation
from ..missing.prediction import Predictor, create_predictor
from .context import DiagnosticContext
from .design import CheckDesign
from .residual import Residual


@dataclass(frozen=True, kw_only=True)
class ContinuationDesign(CheckDesign):
    """`model` has the conditional covariance. A simulation refits `fitted`, and predicts the rest.

    Attributes:
        fitted: The model of the training data.
        slices: The training slices of the extended mode, and then the new ones.
        map_mean: Maps the fitted mean to the new cells.
    """

    fitted: Model
    slices: Slices
    map_mean: MeanMap

    is_conditional = True

    @property
    def is_known(self) -> bool:
        return CheckDesign(self.fitted, 1, 1).is_known

    @property
    def bootstrap_design(self) -> BootstrapDesign:
        design = CheckDesign(self.fitted, 1, 1).bootstrap_design
        cell_count = int(np.prod(self.slices.frame.shape))
        return replace(
            design, statistic_cell_count=cell_count, needs_float64=True, needs_numpy=True
        )

    def build_statistic(
        self, compute_statistics: Callable[[Residual], Sequence[Array]]
    ) -> Callable[[BootstrapSample], list[Array]]:
        truth, shape = self.bootstrap_design.model, self.model.covariance.shape
        true_predictor = _create_predictor(truth.covariance, self.slices)
        true_mean = self.map_mean(truth.mean) if truth.mean.get_parameters() else 0

        def compute_sample_statistics(sample: BootstrapSample) -> list[Array]:
            model, data = sample.model, sample.data
            errors = draw_noise(len(data), self.model.covariance, sample.rng)[:, None]
            errors += true_predictor.predict_residuals(compute_batch_residual(data, truth.mean))
            predictor = _create_predictor(model.covariance, self.slices)
            errors -= predictor.predict_residuals(compute_batch_residual(data, model.mean))
            if model.mean.get_parameters():
                errors -= (self.map_mean(model.mean) - true_mean).reshape(-1, 1, *shape)
            model = replace(model, covariance=_condition_covariance(predictor, self.slices.mode))
            statistics = compute_statistics(self.build_residual(errors, model))
            return [values[sample.is_valid] for values in statistics]

        return compute_sample_statistics


class ContinuationContext(DiagnosticContext):
    def describe_estimation(self) -> list[str]:
        design: ContinuationDesign = self.design  # type: ignore[assignment]
        training_design = CheckDesign(design.fitted, 1, 1, design.held_out_mean)
        notes = DiagnosticContext.describe_estimation(replace(self, design=training_design))
        return [
            f"The new slices of {design.slices.mode_name} are checked given the data of the fit: "
            "their residual is the error of their prediction.",
            *notes,
        ]


def build_continuation_context(
    model: Model,
    joined: Evaluation,
    stack: Stack,
    slices: Slices,
    map_mean: MeanMap,
    rng: np.random.Generator,
) -> DiagnosticContext:
    """Prepare the new data `stack` for the checks.

    Args:
        joined: The training data and then the new data, under the extended model.
        slices: The slices of `joined` along the extended mode.
        rng: Draws the missing cells of both.
    """
    if not model.covariance.is_separable:
        raise InputError(
            "The checks of new slices need a separable covariance. Score them instead, or check a "
            "fit to all the slices."
        )
    predictor, mask = _create_predictor(model.covariance, slices), joined.missing_pattern.mask
    if predictor.select_slices(mask).all():
        raise InputError("No cell of the data is both observed and known to the model.")
    residual = next(joined.draw_residuals(1, rng)) if mask.any() else joined.residual
    predicted = predictor.predict_residuals(predictor.select_known_slices(residual))
    mean = predictor.select_slices(joined.mean) + predicted
    covariance = _condition_covariance(predictor, slices.mode)
    modes = stack.model_modes or stack.modes
    design = ContinuationDesign(
        replace(model, covariance=covariance),
        observation_count=1,
        training_count=1,
        held_out_mean=KnownMean(np.nan_to_num(mean[0])),
        is_filled=bool(predictor.select_known_slices(mask).any()),
        fitted=model,
        slices=slices,
        map_mean=map_mean,
    )
    errors = covariance.project_orthogonally(predictor.select_slices(residual) - predicted)
    return ContinuationContext(
        replace(joined, stack=stack, mean=mean, covariance=covariance, names=modes.names),
        modes.with_device(None),
        design,
        design.build_residual(errors[None], design.model),
    )


def _create_predictor(covariance: Covariance, slices: Slices) -> Predictor:
    mode = slices.mode
    extended = covariance.transform_factors(mode, methodcaller("append_slices", slices))
    return create_predictor(covariance, extended, {mode: slices.indices[covariance.shape[mode] :]})


def _condition_covariance(predictor: Predictor, mode: int) -> Covariance:
    known_count = predictor.known.shape[mode]
    return predictor.extended.transform_factors(mode, lambda x: condition_factor(x, known_count))
