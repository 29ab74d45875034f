"""One step of Fisher scoring for a sum of two Kronecker products.

The loss is -2 times the log-likelihood per cell. In the joint basis, the information couples an
off-diagonal entry of a factor only with the same entry of the other term's factor. Free entries
are therefore eliminated one by one, which leaves a system in the diagonals, the parameters and the
two weights. Its bounds keep each term positive semi-definite, as the maximum is often singular.

Each cell's information is weighted toward its observed value, which takes fewer steps than the
expected information where the model misfits.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, combinations, combinations_with_replacement, pairwise
from math import prod
from typing import NamedTuple, cast

import numpy as np

from ...linalg import TINY, Array, multiply_axis, unfold_axis
from .charts import MIN_SHARE, DenseChart, ShrunkChart
from .quadratic import minimize_quadratic
from .spectrum import TERMS, Spectrum

# The information is singular where the terms are not unique. Its diagonal grows by this fraction of
# the norm of the gradient, within the limits, which keeps the convergence of undamped scoring.
DAMPING_RATIO, MIN_DAMPING, MAX_DAMPING = 0.05, 1e-7, 0.1
# The weight of the expected information, which remains where the residuals are nearly zero.
EXPECTED_INFORMATION_WEIGHT = 0.25
# A variable is near the boundary if its own step would take this fraction of its value or more.
BOUNDARY_STEP_FRACTION = 0.5
# The weight of the constraint that all factors of a term change its scale by the same ratio.
SCALE_CONSTRAINT_WEIGHT = 10.0
# A step is halved at most this many times, while it raises the loss by more than round-off.
MAX_HALVING_COUNT, LOSS_ROUND_OFF = 8, 1e-11

# A mode and a term. The mode None stands for the term's weight.
type Key = tuple[int | None, int]


class Elimination(NamedTuple):
    """The best free entries are `offset` minus `coupling` times those of the other term."""

    mode: int
    term: int
    offset: Array
    coupling: Array


class ScoringStep:
    """The step from `spectrum` in the factors of `modes` and in the weights.

    Args:
        squares: The mean square of each cell of the residuals in the joint basis.
        grams: By correlated mode, each term's Gram matrix per cell of the residuals, after those
            are multiplied by the root of the term's eigenvalues over the eigenvalues of the sum.
        is_first_weight_free: False if the scale of the first term is known.

    Attributes:
        gain: The gain in log-likelihood per cell that the information predicts.
    """

    def __init__(
        self,
        spectrum: Spectrum,
        modes: Sequence[int],
        squares: Array,
        grams: Mapping[int, Sequence[Array]],
        is_first_weight_free: bool,
    ) -> None:
        self.spectrum, self.squares = spectrum, squares
        self.batch_shape = squares.shape[: -spectrum.order]
        self._ratios = squares / spectrum.values
        self._cell_weights = self._ratios + EXPECTED_INFORMATION_WEIGHT * (1 - self._ratios)
        self.charts = {key: chart for key, chart in spectrum.charts.items() if key[0] in modes}
        self._scalable_keys = [
            [key for key, chart in self.charts.items() if key[1] == term and chart.has_scale]
            for term in TERMS
        ]
        keys: list[Key] = [(None, 0), (None, 1), *self.charts]
        # A scalable factor's variables include the change of its term's weight.
        self._maps: dict[Key, Array] = {
            (None, term): np.array([[1.0 - len(self._scalable_keys[term])]]) for term in TERMS
        }
        self._maps.update((key, chart.diagonal_map) for key, chart in self.charts.items())
        offsets = accumulate((self._maps[key].shape[-1] for key in keys), initial=0)
        self._slices = {
            key: slice(*span) for key, span in zip(keys, pairwise(offsets), strict=True)
        }

        self._gradient, self._hessian = self._build_diagonal_system()
        self._entry_gradients: dict[tuple[int, int], Array] = {}
        self._eliminations: list[Elimination] = []
        self._boundary_steps: dict[tuple[int, int], Array] = {}
        self.gain: Array = 0.0
        lower, upper = self._compute_bounds()
        damping = self._choose_damping(lower, upper)
        for mode, mode_grams in grams.items():
            self._add_entries(mode, mode_grams, damping)
        diagonal = np.arange(self._gradient.shape[-1])
        self._hessian[..., diagonal, diagonal] *= 1 + damping[..., None]
        self._constrain_scales()
        if not is_first_weight_free:
            lower[..., 0] = upper[..., 0] = 0
        self._variables, loss_change = minimize_quadratic(
            self._hessian, self._gradient, lower, upper
        )
        self.gain = self.gain - loss_change / 2
        self.gain = np.where(self.gain < MIN_SHARE, 0.0, self.gain)  # the boundary's resolution
        self._entries = self._solve_entries()

    def _build_diagonal_system(self) -> tuple[Array, Array]:
        """Return the gradient and the information that the diagonal in the joint basis gives."""
        spectrum, shares = self.spectrum, self.spectrum.shares
        size = max(span.stop for span in self._slices.values())
        gradient = np.zeros((*self.batch_shape, size))
        hessian = np.zeros((*self.batch_shape, size, size))
        # The slope of each term, and then the product of terms s and t at the index 2 + s + t.
        pairs = combinations_with_replacement(shares, 2)
        tensors = np.array(
            [share * (1 - self._ratios) for share in shares]
            + [first * second * self._cell_weights for first, second in pairs]
        )
        modes = [*dict.fromkeys(mode for mode, _ in self.charts)]
        by_slice: dict[int | None, Array] = {
            mode: spectrum.average(tensors, [mode]) for mode in modes
        }
        by_slice[None] = spectrum.average(tensors)[..., None]
        by_pair: dict[tuple[int | None, ...], Array] = {
            pair: spectrum.average(tensors[len(TERMS) :], pair) for pair in combinations(modes, 2)
        }
        for (mode, term), span in self._slices.items():
            gradient[..., span] = np.vecmat(by_slice[mode][term], self._maps[mode, term])
        for row, column in combinations_with_replacement(self._slices, 2):
            index, row_map = row[1] + column[1], self._maps[row].mT
            if row[0] in (None, column[0]):
                weighted = row_map * by_slice[column[0]][len(TERMS) + index, ..., None, :]
            else:
                weighted = row_map @ by_pair[row[0], column[0]][index]
            block = weighted @ self._maps[column]
            hessian[..., self._slices[row], self._slices[column]] = block
            hessian[..., self._slices[column], self._slices[row]] = block.mT
        return gradient, hessian

    def _choose_damping(self, lower: Array, upper: Array) -> Array:
        """Return the relative growth of the diagonal, from the projected gradient."""
        curvatures = self._hessian.diagonal(0, -2, -1).clip(TINY)
        steps = (-self._gradient / curvatures).clip(lower, upper)
        norm = np.sqrt(np.vecdot(steps * steps, curvatures))
        return (DAMPING_RATIO * norm).clip(MIN_DAMPING, MAX_DAMPING)

    @cached_property
    def _entry_shares(self) -> Array:
        """Each term's shares and their geometric mean, on an axis after any batch axis."""
        first, second = self.spectrum.shares
        shares = first, second, np.sqrt(first * second)
        return np.stack(shares, axis=-self.spectrum.order - 1)

    def _compute_entry_information(self, mode: int, is_off_diagonal: Array) -> list[Array]:
        """Return the information on each off-diagonal entry: of each term, and between them."""
        order, shares = self.spectrum.order, self._entry_shares
        weighted = shares * np.expand_dims(self._cell_weights, -order - 1)
        weighted, fibers = (
            unfold_axis(x, mode - order, x.ndim - order) for x in (weighted, shares)
        )
        products = weighted @ fibers.mT
        products = (products + products.mT) * (is_off_diagonal / (2 * prod(fibers.shape[-2:])))
        return [products[..., index, :, :] for index in range(products.shape[-3])]

    def _add_entries(self, mode: int, grams: Sequence[Array], damping: Array) -> None:
        """Add what the off-diagonal entries of a mode contribute, and eliminate the free ones."""
        charts = {term: self.charts[mode, term] for term in TERMS if (mode, term) in self.charts}
        is_off_diagonal = np.eye(grams[0].shape[-1]) == 0
        *weights, cross_weights = self._compute_entry_information(mode, is_off_diagonal)
        gradients = {}
        for term, chart in charts.items():
            self._entry_gradients[mode, term] = -grams[term] * is_off_diagonal
            if chart.factor.shrinkage:
                weights[term] += self._add_shrinkage(mode, term)
            weights[term] *= 1 + damping[..., None, None]
            gradients[term] = self._entry_gradients[mode, term] * is_off_diagonal

        for term in [term for term, chart in charts.items() if chart.has_free_entries]:
            del charts[term]
            inverses = self._invert_pivots(mode, term, weights[term])
            offset, coupling = -gradients[term] * inverses, cross_weights * inverses
            self._eliminations.append(Elimination(mode, term, offset, coupling))
            self.gain = self.gain - (gradients[term] * offset).sum(axis=(-2, -1)) / 4
            for other in charts:
                gradients[other] = gradients[other] + cross_weights * offset
                weights[other] -= cross_weights * coupling

        for term, chart in charts.items():
            span = self._slices[mode, term]
            self._gradient[..., span] += chart.contract(gradients[term][..., None, :, :])[..., 0, :]
            self._hessian[..., span, span] += chart.compute_information(weights[term], chart)
        if len(charts) == len(TERMS):
            block = charts[0].compute_information(cross_weights, charts[1])
            self._hessian[..., self._slices[mode, 0], self._slices[mode, 1]] += block
            self._hessian[..., self._slices[mode, 1], self._slices[mode, 0]] += block.mT

    def _invert_pivots(self, mode: int, term: int, weights: Array) -> Array:
        """Return the inverse curvature of each free entry. Those in the null space get zero."""
        chart, span = cast(DenseChart, self.charts[mode, term]), self._slices[mode, term]
        slopes, is_free = self._gradient[..., span], chart.diagonal_map == 0
        self._boundary_steps[mode, term] = 0.0
        if chart.boundary_mask.any():
            gradient = np.where(is_free, self._entry_gradients[mode, term], slopes[..., None])
            step = self._boundary_steps[mode, term] = chart.leave_boundary(gradient)
            self.gain = self.gain - (gradient * step).sum(axis=(-2, -1)) / 4
            is_free = is_free & ~chart.boundary_mask
        # Near the boundary, an entry forces a second-order change of the diagonal.
        curvatures = self._hessian.diagonal(0, -2, -1)[..., span]
        slopes = slopes * (slopes > BOUNDARY_STEP_FRACTION * curvatures)
        pivots = weights + slopes[..., :, None] + slopes[..., None, :]
        return is_free / np.maximum(pivots, TINY)

    def _add_shrinkage(self, mode: int, term: int) -> Array:
        """Make a shrunk factor seek its fixed point. Return the added information per entry."""
        chart, span = cast(ShrunkChart, self.charts[mode, term]), self._slices[mode, term]
        identity = np.eye(chart.rank)
        slopes = self._gradient[..., span, None] * identity
        gradient = chart.compute_shrinkage_gradient(self._entry_gradients[mode, term] + slopes)
        self._entry_gradients[mode, term] = gradient - slopes
        self._gradient[..., span] = gradient.diagonal(0, -2, -1)
        information, centering = chart.compute_shrinkage_information(), identity - 1 / chart.rank
        self._hessian[..., span, span] += centering @ (information * identity) @ centering
        return information

    def _constrain_scales(self) -> None:
        keys = [*chain.from_iterable(self._scalable_keys)]
        rows = np.zeros((*self.batch_shape, len(keys), self._gradient.shape[-1]))
        for index, key in enumerate(keys):
            share = np.asarray(self.spectrum.term_shares[key[1]])
            rows[..., index, key[1]] = -share
            rows[..., index, self._slices[key]] = share[..., None] * self.charts[key].scale_weights
        self._hessian += SCALE_CONSTRAINT_WEIGHT * rows.mT @ rows

    def _compute_bounds(self) -> tuple[Array, Array]:
        lower, upper = np.zeros(self._gradient.shape), np.zeros(self._gradient.shape)
        for term in TERMS:
            lower[..., term] = MIN_SHARE / self.spectrum.term_shares[term] - 1
            upper[..., term] = np.inf
        for key, chart in self.charts.items():
            lower[..., self._slices[key]], upper[..., self._slices[key]] = chart.compute_bounds()
        return lower, upper

    def _solve_entries(self) -> dict[tuple[int, int], Array]:
        entries: dict[tuple[int, int], Array] = {}
        for mode, term, offset, coupling in reversed(self._eliminations):
            other = mode, 1 - term
            if other in self.charts and not self.charts[other].has_free_entries:
                entries[other] = self.charts[other].expand(
                    self._variables[..., self._slices[other]]
                )
            entries[mode, term] = offset - coupling * entries.get(other, 0.0)
        return {key: entries[key] + step for key, step in self._boundary_steps.items()}

    def search_line(self) -> Spectrum:
        """Take the step, and halve it in the batch members whose estimated loss it raises."""
        lengths = np.ones(self.batch_shape)
        for _ in range(MAX_HALVING_COUNT):
            trial = self._move(lengths)
            is_accepted = self._estimate_loss_change(trial) < LOSS_ROUND_OFF
            if is_accepted.all():
                break
            lengths = np.where(is_accepted, lengths, lengths / 2)
        return trial

    def _move(self, lengths: Array) -> Spectrum:
        variables = self._variables * lengths[..., None]
        pairs, scales = list(self.spectrum.pairs), {}
        for key, chart in self.charts.items():
            mode, term = key
            entries = self._entries.get(key, 0.0) * lengths[..., None, None]
            factor, scales[key] = chart.move(variables[..., self._slices[key]], entries)
            pairs[mode] = pairs[mode].with_factor(term, factor)
        weights = []
        for term, weight in enumerate(self.spectrum.weights):
            ratios = [scales[key] for key in self._scalable_keys[term]]
            ratios = ratios or [np.maximum(1 + variables[..., term], MIN_SHARE)]
            weights.append(weight * sum(ratios) / len(ratios))
        return Spectrum(tuple(pairs), tuple(weights))

    def _estimate_loss_change(self, trial: Spectrum) -> Array:
        """The diagonal of the scatter enters exactly, and its other entries to first order."""
        spectrum, squares = self.spectrum, self.squares
        for mode, (old, new) in enumerate(zip(spectrum.pairs, trial.pairs, strict=True)):
            if new is not old and not old.is_uncorrelated:
                transform = new.transform_root(old.basis.factor)
                squares = multiply_axis(squares, transform**2, mode - spectrum.order)
        change = (
            trial.log_det_per_cell
            - spectrum.log_det_per_cell
            + spectrum.average(squares / trial.values - self._ratios)
        )
        for (mode, term), gradient in self._entry_gradients.items():
            root = spectrum.pairs[mode].transform_root(trial.pairs[mode].factors[term], term)
            ratio = trial.weights[term] / spectrum.weights[term]
            change = change + ratio * (gradient @ root * root).sum(axis=(-2, -1))
        return change
