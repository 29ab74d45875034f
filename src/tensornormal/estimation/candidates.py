"""List the candidate structures of each mode, and reject models that have no maximum."""

from dataclasses import dataclass
from hashlib import sha256
from math import prod
from operator import or_

import numpy as np

from ..covariance.factors.ar1 import AR1
from ..covariance.factors.base import FactorSpec
from ..covariance.factors.dense import Full, Shrunk
from ..covariance.factors.diagonal import Diagonal, Identity
from ..covariance.factors.exchangeable import Exchangeable
from ..data.coordinates import Slices
from ..errors import IllPosedError
from ..linalg import Array, reduce_blocks
from ..means.base import Mean
from ..messages import format_option
from ..naming import AxisNames, format_count, format_shape
from .coordinate_candidates import IndexAR1, is_geometric, list_coordinate_structures
from .existence import Maximum, classify_maximum, count_required_replicates, find_degenerate_block
from .initialization import InitialEstimate
from .model import DegenerateError
from .specification import ModelSpec

Candidates = dict[int, list[FactorSpec]]

# With a flexible mean, "auto" requires this many residual fibers per slice for a full factor.
MIN_RESIDUAL_FIBERS_PER_SLICE = 3
# With this many fibers for each slice, a full factor predicts within about 0.05 nats per cell of
# the true one, so replicates get it without a comparison.
WELL_DETERMINED_FIBERS_PER_SLICE = 7
# With fewer fibers for each slice, a shrunk factor gains at most 0.11 nats per cell on a diagonal
# one. Its cost is cubic in the mode's size, so it is a candidate only up to the given size.
MIN_DENSE_FIBERS_PER_SLICE, MAX_CHEAP_DENSE_SIZE = 0.25, 300
# Duplicates are searched for only up to this multiple of the required number of replicates. With
# more observations they are unlikely to decide whether a maximum exists.
DUPLICATE_SEARCH_RATIO = 4


def count_distinct_observations(data: Array, mean: Mean) -> int:
    """Count the observations; duplicates count once if they could affect a maximum's existence."""
    observation_count, required_count = data.shape[0], count_required_replicates(data.shape[1:])
    if (
        1 < observation_count <= DUPLICATE_SEARCH_RATIO * required_count
        and required_count > 1
        and mean.is_shared
    ):
        # Observations that differ in one fiber are distinct, which saves a pass over the data.
        fibers = data[:, *(size // 2 for size in data.shape[1:-1]), :]
        if len(reduce_blocks(_hash_observations, or_, fibers)) < observation_count:
            return len(reduce_blocks(_hash_observations, or_, data))
    return observation_count


def _hash_observations(block: Array, rows: slice) -> set[bytes]:
    return {sha256(observation.tobytes()).digest() for observation in block}


@dataclass(frozen=True)
class SampleSizeConstraints:
    """The sample size that remains for estimating the covariance after fitting the mean."""

    spec: ModelSpec
    ranks: list[int]
    mean: Mean
    observation_count: int
    replicates: int
    observed_fraction: float

    def count_residual_fibers(self, mode: int) -> float:
        """Return the number of fibers along `mode` that the mean cannot fit; inf if unlimited."""
        fiber_count = (
            self.mean.count_residual_fibers(self.ranks, mode)
            if self.observation_count == 1
            else None
        )
        return np.inf if fiber_count is None else fiber_count

    def count_fibers_per_slice(self, mode: int) -> float:
        """Return the number of independent fibers that observe a pair of slices, per slice."""
        return (
            self.replicates * self.observed_fraction**2 * prod(self.ranks) / self.ranks[mode] ** 2
        )

    def is_dense_affordable(self, mode: int) -> bool:
        return (
            self.ranks[mode] <= MAX_CHEAP_DENSE_SIZE
            or self.count_fibers_per_slice(mode) >= MIN_DENSE_FIBERS_PER_SLICE
        )

    def describe_ill_posedness(self, full_modes: list[int], is_conservative: bool) -> str | None:
        """Return why full factors on `full_modes` have no unique maximum, or None if they have one.

        `is_conservative` also allows for the fitted mean and for missing cells, as "auto" requires.
        """
        sizes = [self.ranks[mode] for mode in full_modes]
        other_modes = [
            mode for mode, rank in enumerate(self.ranks) if mode not in full_modes and rank > 1
        ]
        are_only_factors = not any(map(self.spec.is_estimated, other_modes))
        multiplier = prod(self.ranks) // prod(sizes)
        # A fitted mean can cost as much as one observation.
        usable_count = self.replicates - (
            is_conservative and self.mean.needs_covariance and self.observation_count > 1
        )
        # A covariance needs both of its cells to be observed.
        if is_conservative and self.observation_count > 1:
            usable_count = round(usable_count * self.observed_fraction**2)
        outcome = classify_maximum(sizes, usable_count * multiplier, are_only_factors)
        if outcome is not Maximum.UNIQUE:
            required_count = (
                count_required_replicates(sizes, multiplier, are_only_factors)
                + self.observation_count
                - usable_count
            )
            description = (
                outcome.value if usable_count == self.replicates else "may have no maximum"
            )
            return (
                f"the likelihood of {format_count(self.observation_count, 'observation')} of "
                f"{format_shape(self.ranks)} {description}; "
                f"{required_count} observations are required"
            )
        for mode, size in zip(full_modes, sizes, strict=True):
            min_fiber_count = (
                MIN_RESIDUAL_FIBERS_PER_SLICE * size / self.observed_fraction**2
                if is_conservative
                else size + (not self.mean.is_linear)
            )
            if size > 1 and self.count_residual_fibers(mode) < min_fiber_count:
                return (
                    "the mean can fit a combination of the slices of "
                    f"{self.spec.names.format_mode(mode)} exactly, so the likelihood is unbounded"
                )
        return None


def list_candidates(
    constraints: SampleSizeConstraints, initial: InitialEstimate
) -> tuple[Candidates, list[str]]:
    """Return the candidate structures of each mode without a known factor, and notes on them."""
    spec, names = constraints.spec, constraints.spec.names
    candidates = {mode: [structure] for mode, structure in spec.structures.items()}
    full_modes = [mode for mode, (structure,) in candidates.items() if structure is Full]
    if full_modes and (
        reason := constraints.describe_ill_posedness(full_modes, is_conservative=False)
    ):
        raise IllPosedError(
            f"With full factors on {names.format_modes(full_modes)}, {reason}. Use "
            + format_option("covariance", "shrunk")
            + ' or "auto", or a structure such as "ar1" or "diagonal".'
        )
    is_matrix = sum(rank > 1 for rank in constraints.ranks) <= 2
    for mode, (structure,) in candidates.items():
        if (
            is_matrix
            and structure.has_variances
            and constraints.ranks[mode] > 1 > constraints.count_residual_fibers(mode)
        ):
            raise IllPosedError(
                f"The mean can fit any one slice of {names.format_mode(mode)} exactly, so with a "
                f'{structure.name} factor there the likelihood is unbounded. Use "identity", '
                '"ar1" or "auto".'
            )
    may_be_dense = spec.may_be_dense([len(summary.positions) for summary in initial.mode_summaries])
    dense_modes = [
        mode
        for mode in spec.auto_modes
        if may_be_dense[mode]
        and constraints.count_residual_fibers(mode) >= MIN_RESIDUAL_FIBERS_PER_SLICE
        and constraints.is_dense_affordable(mode)
    ]
    reason = (
        constraints.describe_ill_posedness(full_modes + dense_modes, is_conservative=True)
        if dense_modes
        else None
    )
    for mode in spec.auto_modes:
        allows_diagonal = (
            spec.scale is None
            and constraints.count_residual_fibers(mode) >= MIN_RESIDUAL_FIBERS_PER_SLICE
        )
        structured = _list_simple_structures(spec, mode)
        is_well_determined = (
            constraints.count_fibers_per_slice(mode) >= WELL_DETERMINED_FIBERS_PER_SLICE
        )
        # Beside a full factor these are compared only in one tensor, where it has few fibers.
        needs_simpler = constraints.observation_count == 1 and not is_well_determined
        if mode not in dense_modes or reason or needs_simpler:
            structured += list_coordinate_structures(
                Slices.from_mode(spec.modes, mode),
                initial.mode_summaries[mode].positions,
                spec.is_ordered[mode],
            )
        if allows_diagonal:
            structured.append(Diagonal)
        dense_structures: list[FactorSpec] = [Shrunk if reason else Full]
        if mode not in dense_modes:
            candidates[mode] = structured
        elif constraints.observation_count == 1:
            candidates[mode] = (
                dense_structures
                if len(initial.null_directions[mode])
                else structured + dense_structures
            )
        elif is_well_determined:
            candidates[mode] = dense_structures
        else:
            dense_structures = dense_structures if reason else [Shrunk, Full]
            candidates[mode] = (
                dense_structures
                if len(initial.null_directions[mode])
                else structured + dense_structures
            )
    if constraints.observation_count == 1 or not reason:
        return candidates, []
    note = (
        f"With full factors on {names.format_modes(dense_modes)}, {reason}. "
        "So shrunk factors were considered instead."
    )
    return candidates, [note]


def _list_simple_structures(spec: ModelSpec, mode: int) -> list[FactorSpec]:
    structures: list[FactorSpec] = [Identity, Exchangeable]
    if spec.is_ordered[mode]:
        structures += (
            [AR1, IndexAR1()] if is_geometric(Slices.from_mode(spec.modes, mode)) else [AR1]
        )
    return structures


def remove_variances(spec: ModelSpec, candidates: Candidates, mode: int) -> bool:
    """Remove the candidates of `mode` with a variance per slice. Return whether it had any."""
    had_variances = any(structure.has_variances for structure in candidates[mode])
    candidates[mode] = _list_simple_structures(spec, mode)
    return had_variances


def remove_degenerate_candidate(
    error: DegenerateError, spec: ModelSpec, candidates: Candidates
) -> str | None:
    """Remove the "auto" candidate that caused `error`. Describe the change, or return None."""
    failed_mode = error.mode if error.mode in spec.auto_modes else None
    full_modes = [mode for mode in spec.auto_modes if Full in candidates[mode]]
    name = (
        None if failed_mode is None else error.covariance.separable_part.factors[failed_mode].name
    )
    if failed_mode is not None and name == Full.name:
        full_modes = [failed_mode]
    elif failed_mode is not None and (len(candidates[failed_mode]) > 1 or not full_modes):
        remaining = [structure for structure in candidates[failed_mode] if structure.name != name]
        if name == Identity.name:
            return None
        candidates[failed_mode] = remaining or _list_simple_structures(spec, failed_mode)
        return "it was ruled out"
    for mode in full_modes:
        candidates[mode] = [
            structure for structure in candidates[mode] if structure not in (Shrunk, Full)
        ] + [Shrunk]
    return (
        f"the correlations of {spec.names.format_modes(full_modes)} were shrunk"
        if full_modes
        else None
    )


def check_constant_block(constant_mask: Array, initial: InitialEstimate, names: AxisNames) -> None:
    """Raise `IllPosedError` if a block of a matrix's constant cells has an unbounded likelihood."""
    rows, columns = (summary.positions for summary in initial.mode_summaries)
    if block := find_degenerate_block(constant_mask[np.ix_(rows, columns)]):
        raise IllPosedError(
            f"The block where {names.format_slices(0, rows[block[0]])} intersect "
            f"{names.format_slices(1, columns[block[1]])} never varies, and is so large that the "
            "likelihood is unbounded. Mark those cells as missing, remove some of those "
            'slices, or give one mode "identity", "ar1" or "exchangeable".'
        )
