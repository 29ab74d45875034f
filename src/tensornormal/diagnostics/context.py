"""Prepare a model and data for the checks: fill missing cells, and record what was estimated."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np

from ..data.frame import Frame
from ..data.indexed_names import build_indexed_names
from ..data.missing_codes import screen_values
from ..errors import IllPosedError, InputError
from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions
from ..estimation.problem import Problem
from ..estimation.reweighting import repeat_fit
from ..linalg import Array, broadcast_batch_scalars, sum_squares
from ..means.base import KnownMean, Mean
from ..missing.evaluation import Evaluation
from ..naming import format_count
from .check import DataLabels
from .design import CheckDesign
from .residual import Residual

# To bound the cost, a simulated training set has at most this many cells, or else this many
# observations for each held-out one, whichever is larger.
MAX_TRAINING_CELLS = 1 << 25
MAX_TRAINING_RATIO = 10
# The correction for missing cells keeps enough observations to estimate a mean and a covariance.
MIN_TRAINING_COUNT = 3
# The refit to the filled data starts near its maximum, so it needs few sweeps.
REFIT_OPTIONS = OptimizerOptions(tol=1e-7, max_iter=200)


@dataclass(frozen=True)
class DiagnosticContext:
    """A model and the data that it is checked on.

    Attributes:
        evaluation: The unmodified data under the unmodified model.
        design: How the model relates to the data. If the training data has missing cells, its
            model is a refit to the filled data.
        residual: The residual of the data, with one conditional draw in each missing cell.
        mean_parameter_count: The number of mean parameters that were estimated from this data.
    """

    evaluation: Evaluation
    modes: Frame
    design: CheckDesign
    residual: Residual
    mean_parameter_count: int = 0
    notes: tuple[str, ...] = ()

    @classmethod
    def from_known_parameters(
        cls, evaluation: Evaluation, modes: Frame, rng: np.random.Generator
    ) -> Self:
        stack, _ = screen_values(
            evaluation.stack.load_values("The checks").with_device(None), [], "The data"
        )
        evaluation = replace(evaluation, stack=stack)
        model = Model(KnownMean(np.zeros(())), evaluation.covariance, False, evaluation.family)
        design = CheckDesign(model, len(evaluation.residual))
        residual = design.build_residual(_project_filled_residual(evaluation, rng), model)
        return cls(evaluation, modes, design, residual)

    @classmethod
    def from_training_data(
        cls,
        evaluation: Evaluation,
        modes: Frame,
        model: Model,
        rng: np.random.Generator,
        *,
        mean_parameter_count: int,
        is_exact: bool,
    ) -> Self:
        """`model` was fitted to the data. `is_exact` says that its mean reproduces the data."""
        raw_residual = _fill_residual(evaluation, rng)
        has_missing_cells = bool(evaluation.missing_pattern.mask.any())
        if (has_missing_cells and not is_exact) or model.excluded_observations:
            # Without a refit to the drawn values, the checks would report them as misfit. The
            # simulations are fitted by maximum likelihood, so the refit excludes no observation.
            data = raw_residual + model.mean.get_values()
            refit = repeat_fit(
                Problem(data), replace(model, excluded_observations=()), REFIT_OPTIONS
            )
            if refit.failure:
                raise IllPosedError("The model has no maximum once its missing cells are filled.")
            model = refit.model
            raw_residual = data - model.mean.get_values()
        design = CheckDesign(
            model, len(raw_residual), len(raw_residual), is_filled=has_missing_cells
        )
        residual = design.build_residual(raw_residual[None], model)
        return cls(evaluation, modes, design, residual, mean_parameter_count)

    @classmethod
    def from_held_out_data(
        cls,
        evaluation: Evaluation,
        modes: Frame,
        model: Model,
        rng: np.random.Generator,
        *,
        mean: Mean,
        training_count: int,
        training_cell_count: int,
    ) -> Self:
        """`model` was fitted to `training_count` other observations. `mean` is that of the data."""
        count, notes = len(evaluation.stack.values), []
        observed_fraction = training_cell_count / (training_count * model.covariance.rank)
        if mean.is_shared:
            # Missing cells increase the estimation error about as much as fewer observations do.
            training_count = max(
                round(training_count * observed_fraction), min(training_count, MIN_TRAINING_COUNT)
            )
            max_count = max(MAX_TRAINING_CELLS // prod(modes.shape), MAX_TRAINING_RATIO * count)
            if training_count > max_count:
                notes.append(
                    f"The training data is large, so the simulations refit {max_count:,} "
                    "observations instead. That makes the checks less likely to reject."
                )
                training_count = max_count
        design = CheckDesign(model, count, training_count, mean, observed_fraction < 1)
        residual = design.build_residual(_project_filled_residual(evaluation, rng), model)
        return cls(evaluation, modes, design, residual, notes=tuple(notes))

    @cached_property
    def labels(self) -> DataLabels:
        stack = self.evaluation.stack
        return DataLabels(
            build_indexed_names(self.modes.names, stack.modes),
            build_indexed_names(stack.samples.names, stack.samples),
            ~self.evaluation.missing_pattern.mask,
        )

    @cached_property
    def active_mask(self) -> Array:
        """The cells that are observed and have a positive variance."""
        return self.labels.observed_mask & (self.residual.covariance.compute_deviations() > 0)

    @property
    def nonsingleton_axes(self) -> list[int]:
        """The axes of the stacked data with more than one slice, or else the last axis."""
        shape = (self.residual.observation_count, *self.modes.shape)
        return [axis for axis, size in enumerate(shape) if size > 1] or [len(shape) - 1]

    @property
    def nonsingleton_modes(self) -> list[int]:
        return [mode for mode, size in enumerate(self.modes.shape) if size > 1]

    def compute_data(self) -> Array:
        """Return the checked data, with the conditional draws in its missing cells."""
        raw_residual, weights = self.residual.raw[0], self.residual.weights[0]
        mean = self.design.held_out_mean or self.design.model.mean
        return (
            raw_residual / broadcast_batch_scalars(np.sqrt(weights), raw_residual)
            + mean.get_values()
        )

    def replace_model(self, model: Model) -> Self:
        """Return the context of the same data for `model`, a refit to the same training data."""
        design = replace(self.design, model=model)
        if design.held_out_mean is not None:
            held_out_mean = design.held_out_mean.with_parameters(model.mean.get_parameters())
            design = replace(design, held_out_mean=held_out_mean)
        raw_residual = self.compute_data() - (design.held_out_mean or model.mean).get_values()
        return replace(
            self, design=design, residual=design.build_residual(raw_residual[None], model)
        )

    def compute_exact_norm(self) -> tuple[float, int] | None:
        """Return the observed cells' squared norm and its degrees of freedom, if it is χ²."""
        design, model = self.design, self.design.model
        is_projection = (
            design.is_in_sample and model.mean.is_linear and not model.covariance_parameter_count
        )
        if model.family.is_heavy_tailed or not (design.is_known or is_projection):
            return None
        conditioned = self.evaluation.condition_residual()
        covariance = self.evaluation.covariance
        norm = sum_squares(covariance.whiten(covariance.project_orthogonally(conditioned.filled)))
        return norm, int(conditioned.dimensions.sum()) - self.mean_parameter_count

    def describe_estimation(self) -> list[str]:
        """Return notes on which parameters were estimated, and from which data."""
        design, model = self.design, self.design.model
        estimated_names, factors = [], model.covariance.separable_part.factors
        if model.mean.get_parameters() or not model.mean.is_linear:
            estimated_names.append(f"the mean ({model.mean.name})")
        estimated_names += [
            f"the {factors[mode].name} factor of {self.modes.names.format_mode(mode)}"
            for mode in model.estimated_modes
        ]
        if model.free_scale:
            estimated_names.append("the scale")
        if model.family.is_estimated:
            estimated_names.append("the degrees of freedom")
        source = (
            "this same data" if design.is_in_sample else "the data of the fit, not from this data"
        )
        notes = [
            "All parameters were given; nothing was estimated."
            if design.is_known
            else f"Estimated from {source}: {', '.join(estimated_names)}."
        ]
        if missing_count := int(self.evaluation.missing_pattern.mask.sum()):
            is_refitted = design.is_in_sample and not design.is_known
            suffix = ", and the model was refitted" if is_refitted else ""
            cells = format_count(missing_count, "missing cell")
            notes.append(f"One conditional draw fills {cells}{suffix}.")
        if design.is_mean_fixed:
            notes.append("Without a refit function, the simulations hold the external mean fixed.")
        return [*notes, *self.notes]


def _project_filled_residual(evaluation: Evaluation, rng: np.random.Generator) -> Array:
    """Return the filled residual, projected onto the support, as a batch of one data set."""
    return evaluation.covariance.project_orthogonally(_fill_residual(evaluation, rng))[None]


def _fill_residual(evaluation: Evaluation, rng: np.random.Generator) -> Array:
    missing_mask = evaluation.missing_pattern.mask
    if missing_mask.all():
        raise InputError("No cell of the data is both observed and known to the model.")
    return next(evaluation.draw_residuals(1, rng)) if missing_mask.any() else evaluation.residual
