"""Checks of the scale of the residual, and of structure that the mean leaves in it."""

from math import sqrt

import numpy as np

from ..decomposition.rank_one import build_largest_cell_starts, fit_rank_one
from ..linalg import (
    TINY,
    Array,
    compute_outer_product,
    compute_slice_products,
    get_namespace,
    reshape_array,
    sum_squares,
)
from ..messages import Message, format_option
from .check import Check, DataLabels, Finding
from .residual import Residual

FIXED_MEAN_REASON = (
    "The mean was fitted to this data elsewhere, and how much it has absorbed is unknown. Give "
    "tn.External a refit function to calibrate this."
)
# A component is strong in the cells that have more than this fraction of its peak energy.
STRONG_ENERGY_FRACTION = 0.1
# A component that is strong in a smaller fraction of the cells may be an artifact.
LOCALIZED_FRACTION = 0.02
# The lower bound on 1 - |correlation|, which keeps the variance inflation finite.
MIN_CORRELATION_MARGIN = 1e-3


class Norm(Check):
    """The squared whitened norm Q: large if the scale is too small or the mean is wrong.

    Its p-value is that of the upper tail, but both tails count in the verdict.
    """

    name = "norm"

    def compute_statistics(self, residual: Residual) -> list[Array]:
        if self.design.model.family.is_heavy_tailed:  # the sum of Q may have no finite mean
            log_norms = np.log(residual.comparable_norms.clip(TINY))
            return [residual.observation_count * np.exp(log_norms.mean(axis=1))]
        return [residual.norms.sum(axis=1) * residual.mean_squares]

    def get_skip_reason(self) -> str | None:
        if self.design.is_in_sample and self.design.model.free_scale:
            return "The scale was estimated from this data, which fixes the size of the residual."
        return FIXED_MEAN_REASON if self.design.is_mean_fixed else None

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        cause = "too small or its mean is off" if effect > 1 else "too large"
        return Finding(
            np.inf,  # sorted first, because the other findings are relative to the data's scale
            f"The residuals are {sqrt(effect):.3g} times as large as the model says. Its scale is "
            f"{cause}; try a fit to this data.",
        )


class LeftoverRank(Check):
    """The energy of the best rank-1 term of the average whitened residual."""

    name = "leftover_rank"

    def compute_statistics(self, residual: Residual) -> list[Array]:
        return [self._fit_component(residual)[1].astype(np.float64) ** 2]

    def _fit_component(self, residual: Residual) -> tuple[list[Array], Array]:
        total = get_namespace(residual.whitened).sum(residual.whitened, axis=1)
        average = total / sqrt(residual.observation_count)
        return fit_rank_one(average, build_largest_cell_starts(average, residual.order))

    def get_skip_reason(self) -> str | None:
        design = self.design
        if len(design.nonsingleton_modes) < 2:
            return "A component needs two modes."
        if design.is_in_sample and design.model.mean.design_rank:
            return f"A {design.model.mean.name} mean leaves an average residual of zero."
        return FIXED_MEAN_REASON if design.is_mean_fixed else None

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        unit_vectors, weights = self._fit_component(residual)
        loadings = [
            factor.unstandardize(vector[0, 0], -1) / np.sqrt(factor.compute_variances().clip(TINY))
            for factor, vector in zip(
                residual.covariance.approximate_separably().factors, unit_vectors, strict=True
            )
        ]
        peak_index = tuple(int(abs(loading).argmax()) for loading in loadings)
        energy_fraction = float(weights[0]) ** 2 / residual.norms.sum()
        cell_energies = compute_outer_product(loadings) ** 2
        strong_fraction = np.mean(
            cell_energies > STRONG_ENERGY_FRACTION * cell_energies[peak_index]
        )
        caveat = (
            ". Those few cells may be an artefact" if strong_fraction < LOCALIZED_FRACTION else ""
        )
        return Finding(
            sqrt(effect),
            f"The mean misses a component with {effect:.3g} times the energy that noise gives, "
            f"{energy_fraction:.1%} of the whitened residual. It peaks at "
            f"{labels.modes.format_cell(peak_index)} and is strong in {strong_fraction:.1%} "
            f"of the cells. {self.design.model.mean.suggest_extension()}{caveat}.",
        )


class Serial(Check):
    """The absolute correlation between successive whitened observations."""

    name = "serial"

    def compute_statistics(self, residual: Residual) -> list[Array]:
        return [abs(self._compute_correlations(residual))]

    def _compute_correlations(self, residual: Residual) -> Array:
        design, count = self.design, residual.observation_count
        rows = reshape_array(residual.whitened, residual.data_set_count, count, -1)
        if design.replicate_count == count:  # center, so that a wrong mean is not a correlation
            rows, bias = rows - get_namespace(rows).mean(rows, axis=1, keepdims=True), -1 / count
        else:
            bias = -design.model.mean.compute_neighbor_leverage(count) / design.replicate_count
        products = compute_slice_products(rows, -2, lag=1, batch=1).sum(axis=1, dtype=np.float64)
        correlations = products / (sum_squares(rows, 1) + np.float64(TINY))
        overlap, bias_multiplier = residual.measure_neighbor_overlap()
        return (correlations - bias * bias_multiplier) / overlap

    def get_skip_reason(self) -> str | None:
        return (
            "It needs three independent observations." if self.design.replicate_count < 3 else None
        )

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        correlation = float(self._compute_correlations(residual)[0].clip(-1, 1))
        inflation = sqrt((1 + abs(correlation)) / max(1 - abs(correlation), MIN_CORRELATION_MARGIN))
        cluster_advice = (
            "The standard errors allow for dependence within the declared clusters, but the "
            "likelihood and these checks do not."
            if labels.has_clusters
            else "If they come in groups, such as the trials of a subject, declare those with "
            + Message("clusters=", command_text="--clusters COORD")
            + ", or fit their means with "
            + Message("tn.Groups", command_text="--mean groups:COORD")
            + "."
        )
        return Finding(
            inflation,
            f"Successive observations are not independent: their whitened residuals correlate "
            f"{correlation:.2f}. If they are in time order, leave "
            + format_option("sample_dim")
            + ' out and give that mode "ar1". '
            + cluster_advice,
        )
