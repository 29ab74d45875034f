"""Build the factors and the model from which the search starts."""

from dataclasses import replace

from ..covariance.factors.base import Factor
from ..covariance.factors.subset import embed_factor
from ..covariance.kronecker import Kronecker
from ..data.frame import Frame
from ..means.base import Mean
from .candidates import (
    Candidates,
)
from .initialization import InitialEstimate
from .model import Model
from .specification import ModelSpec


def create_initial_factors(
    candidates: Candidates, initial: InitialEstimate, modes: Frame
) -> dict[int, list[Factor]]:
    return {
        mode: [
            embed_factor(
                structure.create_factor(replace(summary, frame=modes, mode=mode)),
                summary.positions,
                modes.shape[mode],
                summary.unobserved_mask,
            )
            for structure in candidates[mode]
        ]
        for mode, summary in enumerate(initial.mode_summaries)
        if mode in candidates
    }


def create_initial_model(
    mean: Mean, spec: ModelSpec, initial: InitialEstimate, initial_factors: dict[int, list[Factor]]
) -> Model:
    factors, scale = [], initial.scale
    for mode, summary in enumerate(initial.mode_summaries):
        factor = spec.known_factors.get(mode) or initial_factors[mode][0]
        if not factor.has_variances:
            scale *= (
                factor.compute_precisions()[summary.positions] @ summary.deviations**2 / factor.rank
            )
        factors.append(factor)
    return Model(
        mean,
        Kronecker(tuple(factors), spec.scale or scale, initial.tolerance),
        spec.scale is None,
        spec.family,
    )
