"""Checks of the distribution of the whitened energy over the cells."""

from math import prod, sqrt

import numpy as np

from ..linalg import TINY, Array, get_namespace, sum_squares
from ..messages import format_option
from ..naming import AxisNames, format_list
from .advice import offer_transformation
from .check import MAX_EXAMPLE_COUNT, Check, DataLabels, Finding
from .residual import Residual

# The lower bound on the data's s.d. over the model's, which keeps a finding's size finite.
MIN_DEVIATION_RATIO = 1e-3
# A location has a high variance if the excess is both significant (z-score) and large (s.d. ratio).
HIGH_VARIANCE_SCORE = 3
HIGH_VARIANCE_RATIO = 1.3
# Fewer variance peaks, or fewer of them on the line, could form a band by chance.
MIN_PEAK_COUNT = 12
MIN_INLIER_COUNT = 10
# Enough random pairs of peaks to include two from a band that contains half of the peaks.
BAND_TRIAL_COUNT = 200
# A pair must span this fraction of both axes; otherwise its line is a slice, not a diagonal.
MIN_BAND_EXTENT = 0.1
# Peaks within this distance of the line are inliers, since a band is a few cells wide.
BAND_HALF_WIDTH = 0.02


class CellVariance(Check):
    """The variance of each cell's mean U² or, in a single tensor, of each fiber's."""

    name = "cell_variance"
    tests_covariance = True

    @property
    def averaged_modes(self) -> list[int]:
        """For each variant, the mode that is averaged over; -1 for the observations."""
        design, modes = self.design, self.design.nonsingleton_modes
        if design.observation_count > 1:
            return [] if len(modes) < 2 and all(map(design.fits_variances, modes)) else [-1]
        return [
            mode
            for mode in modes
            if len(modes) > 2
            or not all(
                design.fits_variances(other_mode) for other_mode in modes if other_mode != mode
            )
        ]

    def compute_statistics(self, residual: Residual) -> list[Array]:
        variant_values, variance = [], 2 * residual.average_variances(None, power=2)
        for mode in self.averaged_modes:
            count = residual.squares.shape[mode + 2]
            averages = get_namespace(residual.raw).mean(residual.squares, axis=mode + 2)
            excess = averages - residual.average_variances(mode + 1)
            mean_square = sum_squares(excess, 1) / np.float64(prod(excess.shape[1:]))
            variant_values.append(mean_square * count / variance)
        return variant_values

    def get_skip_reason(self) -> str | None:
        return (
            None if self.averaged_modes else "There are no variances beyond those that were fitted."
        )

    def format_variant(self, variant: int, names: AxisNames) -> str:
        mode = self.averaged_modes[variant]
        return "" if mode < 0 else f"fibres along {names.format_mode(mode)}"

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        profiles = [_DeviationProfile(residual, mode, labels) for mode in self.averaged_modes]
        main_profile = profiles[variant]
        worst_index = np.unravel_index(abs(main_profile.scores).argmax(), main_profile.scores.shape)
        model_deviation = main_profile.max_deviation * main_profile.expected[worst_index]
        data_deviation = main_profile.max_deviation * main_profile.observed[worst_index]
        text = (
            f"The variances do not factor by mode. At {main_profile.format_location(worst_index)} "
            f"the model has an s.d. of {model_deviation:.3g}; the data have {data_deviation:.3g}."
        )
        bands = [
            (profile, endpoints)
            for profile in profiles
            if (endpoints := profile.find_diagonal_band()) is not None
        ]
        for profile, (start, end) in bands[:1]:
            text += (
                " The noise is far too large along a diagonal band from "
                f"{profile.format_location(start)} to {profile.format_location(end)}."
            )
        main_profile = bands[0][0] if bands else main_profile
        if len(main_profile.high_variance_indices) > 1:
            locations = format_list(
                map(main_profile.format_location, main_profile.high_variance_indices),
                len(main_profile.high_variance_indices),
                MAX_EXAMPLE_COUNT,
            )
            detail = main_profile.describe_high_variance()
            text += f" The variance is far too high at {locations}: {detail}."
        transformation = offer_transformation(self.design, "; otherwise try a transformation")
        advice = f" If these are artefacts, mark them as missing{transformation}."
        return Finding(
            max(
                data_deviation / model_deviation,
                model_deviation / max(data_deviation, MIN_DEVIATION_RATIO * model_deviation),
            ),
            text + advice,
        )


class _DeviationProfile:
    """The data's s.d. and the model's, averaged over one mode or over the observations."""

    def __init__(self, residual: Residual, mode: int, labels: DataLabels) -> None:
        self.names = labels.modes
        self.remaining_modes = [
            other_mode for other_mode in range(residual.order) if other_mode != mode
        ]
        deviations = residual.covariance.compute_deviations()
        observed_mask, axes = labels.observed_mask & (deviations > 0), tuple({0, mode + 1})
        counts, self.max_deviation = observed_mask.sum(axis=axes), deviations.max()
        self.observed, self.expected = (
            np.sqrt(
                (observed_mask * (cells / self.max_deviation) ** 2).sum(axis=axes) / counts.clip(1)
            )
            for cells in (residual.raw[0], deviations)
        )
        ratios = self.observed / self.expected.clip(TINY)
        median_ratio = np.median(ratios[counts > 0]) or 1
        # Wilson-Hilferty: the cube root of a mean of k squares is normal with variance 2 / (9 k).
        self.scores = ((ratios / median_ratio) ** (2 / 3) - 1) * np.sqrt(4.5 * counts)
        is_large = ratios > HIGH_VARIANCE_RATIO * max(median_ratio, 1)
        indices = np.argwhere((self.scores > HIGH_VARIANCE_SCORE) & is_large)
        self.high_variance_indices = indices[np.argsort(-self.scores[tuple(indices.T)])]

    def format_location(self, index: Array) -> str:
        dims = self.names.dims or [f"mode {mode}" for mode in range(max(self.remaining_modes) + 1)]
        pairs = zip(self.remaining_modes, map(int, index), strict=True)
        labels = (f"{dims[mode]}={self.names.format_label(mode, label)}" for mode, label in pairs)
        return f"[{', '.join(labels)}]"

    def describe_high_variance(self) -> str:
        squares = (self.observed / self.expected.clip(TINY)) ** 2
        fraction = squares[tuple(self.high_variance_indices.T)].sum() / squares.sum()
        return (
            f"{len(self.high_variance_indices) / self.observed.size:.1%} of the locations hold "
            f"{fraction:.0%} of the standardised squared residual"
        )

    def find_diagonal_band(self) -> tuple[Array, Array] | None:
        """Return the endpoints of a diagonal line through most slices' variance peaks, if any.

        The line is fitted by RANSAC, in coordinates that are scaled to the unit square.
        """
        if self.observed.ndim != 2:
            return None
        axis = int(np.argmin(self.observed.shape))
        peaks = self.high_variance_indices[
            np.unique(self.high_variance_indices[:, axis], return_index=True)[1]
        ]
        if len(peaks) < MIN_PEAK_COUNT:
            return None
        points, best_inliers = peaks / self.observed.shape, peaks[:0]
        for first, second in np.random.default_rng(0).integers(
            len(peaks), size=(BAND_TRIAL_COUNT, 2)
        ):
            direction = points[second] - points[first]
            if abs(direction).min() > MIN_BAND_EXTENT:
                distances = abs(
                    (points - points[first]) @ [direction[1], -direction[0]]
                ) / np.hypot(*direction)
                best_inliers = max(best_inliers, peaks[distances < BAND_HALF_WIDTH], key=len)
        return (
            (best_inliers[0], best_inliers[-1])
            if len(best_inliers) >= max(len(peaks) / 2, MIN_INLIER_COUNT)
            else None
        )


class Tails(Check):
    """The mean of U⁴, which is 3 for normal cells."""

    name = "tails"

    def compute_statistics(self, residual: Residual) -> list[Array]:
        return [residual.estimate_fourth_moments()]

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        is_extreme = residual.squares[0] > 3**2 * residual.whitened_variances
        fraction = np.mean(is_extreme[labels.observed_mask])
        can_weight = residual.observation_count > 2 and not self.design.model.family.is_heavy_tailed
        family = ", or try " + format_option("family", "t") if can_weight else ""
        logarithm = offer_transformation(
            self.design, ", or take a transformation such as the logarithm"
        )
        return Finding(
            sqrt(abs(effect)),
            f"The tails are heavy: the whitened cells have {effect:.3g} times the fourth moment of "
            f"normal ones, and {fraction:.2%} lie beyond 3 s.d., against 0.27%. Look at the "
            "outliers" + family + logarithm + ".",
        )
