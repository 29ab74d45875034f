"""A pattern of missing cells, and the choice between exact and iterative conditioning."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from ..covariance.base import Covariance, SeparableCovariance
from ..covariance.density import draw_noise
from ..covariance.factors.base import PrecisionBand
from ..errors import InputError
from ..families.base import Family
from ..linalg import Array, sum_squares, zero_outside
from .banded import BandedLayout
from .exact import condition_exactly
from .exchangeable import ExchangeableLayout
from .general import condition_pools
from .iterative import IterativeConditioner
from .layout import FIXED_OPERATIONS, Layout, find_patterns
from .pools import PoolLayout
from .results import ConditioningOutputs, ConditioningResult, PartialScatter

# Conditioning is exact up to this many operations: for one pass, and for each pass of a fit.
MAX_SINGLE_PASS_OPERATIONS, MAX_REPEATED_PASS_OPERATIONS = 4e11, 2e10
# It is also exact where it costs less than iterative conditioning, which takes about this many.
ITERATIVE_OPERATIONS_PER_CELL = 5e4
# The largest block to factorize, which bounds the memory.
MAX_BLOCK_SIZE = 7000
# The relative tolerance of iterative conditioning: for one pass, and for each pass of a fit.
SINGLE_PASS_TOLERANCE, REPEATED_PASS_TOLERANCE = 1e-9, 1e-5

# The layouts whose cost is linear in the length of one mode.
type LinearLayout = BandedLayout | ExchangeableLayout


class MissingPattern:
    """The missing cells of observations that are stacked on axis 0.

    Attributes:
        mask: True at the missing cells.
        is_repeated: Whether a fit conditions in every pass, which lowers the budget and accuracy.
    """

    def __init__(self, mask: Array, is_repeated: bool = False) -> None:
        self.mask, self.is_repeated = mask, is_repeated
        self._layouts: dict[tuple[tuple[bool, int], ...], Layout] = {}
        self._banded_layouts: dict[int, BandedLayout] = {}
        self._exchangeable_layouts: dict[tuple[Layout, int], ExchangeableLayout] = {}
        self._pool_layouts: dict[tuple[tuple[int, ...], ...], PoolLayout] = {}
        self._iterative: IterativeConditioner | None = None

    @cached_property
    def _uniform_modes(self) -> list[int]:
        """The modes along which the pattern never changes."""
        mask = self.mask
        return [axis - 1 for axis in range(1, mask.ndim) if (mask == mask.take([0], axis)).all()]

    @cached_property
    def pattern_indices(self) -> Array:
        """For each observation, the index of its pattern among the sorted distinct patterns."""
        return find_patterns(self.mask.reshape(len(self.mask), -1))[1]

    def _get_layout(self, covariance: SeparableCovariance) -> Layout:
        key = tuple((factor.is_uncorrelated, factor.rank) for factor in covariance.factors)
        if key not in self._layouts:
            self._layouts[key] = Layout(self.mask, covariance, self._uniform_modes)
        return self._layouts[key]

    def _get_banded_layout(self, layout: Layout, mode: int, band: PrecisionBand) -> BandedLayout:
        """Return the layout along an inner mode. A band can change with the factor's parameters."""
        cached = self._banded_layouts.get(mode)
        if (
            cached is None
            or cached.layout is not layout
            or cached.band.width != band.width
            or not np.array_equal(cached.band.indices, band.indices)
        ):
            cached = self._banded_layouts[mode] = BandedLayout(layout, mode, band)
        return cached

    def _iterate_linear_layouts(
        self, layout: Layout, covariance: SeparableCovariance
    ) -> Iterator[LinearLayout]:
        for inner_mode, mode in enumerate(layout.inner_modes):
            if band := covariance.factors[mode].get_precision_band():
                yield self._get_banded_layout(layout, inner_mode, band)
            if covariance.factors[mode].get_uniform_precision():
                if (key := (layout, inner_mode)) not in self._exchangeable_layouts:
                    self._exchangeable_layouts[key] = ExchangeableLayout(*key)
                yield self._exchangeable_layouts[key]

    def _select_linear_layout(self, covariance: Covariance) -> LinearLayout | None:
        """Return the cheapest linear layout, if it beats the dense blocks and is within budget."""
        if not covariance.is_separable or covariance.is_uncorrelated:
            return None
        layout = self._get_layout(covariance.separable_part)
        dense_cost = self._count_operations(layout, covariance.separable_part)
        if layout.has_linear_constraints or dense_cost <= FIXED_OPERATIONS:
            return None
        candidates = self._iterate_linear_layouts(layout, covariance.separable_part)
        best = min(candidates, key=lambda candidate: candidate.operation_count, default=None)
        limit = min(dense_cost, self._compute_budget(layout))
        return best if best and best.operation_count <= limit else None

    def _count_operations(self, layout: Layout, covariance: SeparableCovariance) -> float:
        """Return the cost of a pass by dense blocks, in a fit with that of the scatter.

        A dense factor's update has that cost on any route, and constraints leave no other route.
        """
        if not self.is_repeated or layout.has_linear_constraints:
            return layout.operation_count
        costs = layout.scatter_operation_counts.items()
        return layout.operation_count + sum(
            cost for mode, cost in costs if not covariance.factors[mode].is_dense
        )

    def _compute_budget(self, layout: Layout | PoolLayout) -> float:
        is_limited = self.is_repeated and not layout.has_linear_constraints
        budget = MAX_REPEATED_PASS_OPERATIONS if is_limited else MAX_SINGLE_PASS_OPERATIONS
        return max(budget, ITERATIVE_OPERATIONS_PER_CELL * self.mask.size)

    def discard_solutions(self) -> None:
        """Make the next iterative conditioning independent of the earlier ones."""
        self._iterative = None

    def is_exact(self, covariance: Covariance) -> bool:
        return self._can_use_dense_blocks(covariance) or bool(
            self._select_linear_layout(covariance)
        )

    def _can_use_dense_blocks(self, covariance: Covariance) -> bool:
        if covariance.is_separable and covariance.is_uncorrelated:
            return True
        layout: Layout | PoolLayout
        if covariance.is_separable:
            layout = self._get_layout(covariance.separable_part)
            cost = self._count_operations(layout, covariance.separable_part)
        else:
            layout = self._get_pool_layout(covariance)
            cost = layout.operation_count
        is_within_budget = cost <= self._compute_budget(layout)
        return bool(is_within_budget and layout.block_sizes.max(initial=0) <= MAX_BLOCK_SIZE)

    def _get_pool_layout(self, covariance: Covariance) -> PoolLayout:
        key = covariance.independent_modes, covariance.ranks
        if key not in self._pool_layouts:
            self._pool_layouts[key] = PoolLayout(self.mask, covariance)
        return self._pool_layouts[key]

    def condition(
        self, residual: Array, covariance: Covariance, outputs: ConditioningOutputs
    ) -> ConditioningResult:
        """Condition on the observed cells. The values of `residual` in the others are ignored."""
        return self.condition_zero_filled(zero_outside(~self.mask, residual), covariance, outputs)

    def condition_zero_filled(
        self, residual: Array, covariance: Covariance, outputs: ConditioningOutputs
    ) -> ConditioningResult:
        """Condition a residual that is zero in its missing cells. `filled` may be that array."""
        condition_whole = partial(self._condition_whole, residual, covariance, outputs)
        if (linear := self._select_linear_layout(covariance)) is None:
            return condition_whole()
        arguments = residual, self.mask, linear.layout, covariance.separable_part, outputs
        result = condition_exactly(*arguments, linear.create_conditioner)
        if result.scatter is not None:
            result.scatter = PartialScatter(result.scatter, condition_whole)
        return result

    def _condition_whole(
        self, residual: Array, covariance: Covariance, outputs: ConditioningOutputs
    ) -> ConditioningResult:
        is_exact, separable = self._can_use_dense_blocks(covariance), covariance.separable_part
        if is_exact and covariance.is_separable:
            return condition_exactly(
                residual, self.mask, self._get_layout(separable), separable, outputs
            )
        if is_exact:
            return condition_pools(residual, self._get_pool_layout(covariance), covariance, outputs)
        if separable.has_linear_constraints:
            raise InputError(
                f"There are too many missing cells ({self.mask.sum():,}) for a covariance with "
                "null directions. Leave out one slice of each exact relation; the others "
                "determine it."
            )
        if self._iterative is None:
            draw_indices = np.argsort(np.argsort(self.pattern_indices, kind="stable"))
            tolerance = REPEATED_PASS_TOLERANCE if self.is_repeated else SINGLE_PASS_TOLERANCE
            self._iterative = IterativeConditioner(self.mask, draw_indices, covariance, tolerance)
        return self._iterative.condition(residual, covariance, outputs)

    def draw_missing_cells(
        self,
        residual: Array,
        covariance: Covariance,
        rng: np.random.Generator,
        family: Family,
        draw_indices: Array = slice(None),
    ) -> Array:
        """Return `residual` with one conditional draw in its missing cells.

        Row i gets the draw `draw_indices[i]`.
        """
        noise = draw_noise(len(residual), covariance, rng)[draw_indices]
        if family.is_heavy_tailed:
            result = self.condition(residual, covariance, ConditioningOutputs())
            norms = sum_squares(covariance.whiten(result.filled), batch=1)
            order = np.argsort(np.arange(len(noise))[draw_indices])
            noise = family.scale_noise(noise[order], 1, rng, norms[order], result.dimensions[order])
            noise = noise[draw_indices]
        outputs = ConditioningOutputs(has_added_noise=True)
        filled = self.condition(residual - noise, covariance, outputs).filled
        return np.where(self.mask, filled + noise, residual)
