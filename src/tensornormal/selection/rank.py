"""The rule that chooses the rank of a CP or Tucker mean from the evidence at each rank."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import nan, prod
from typing import NamedTuple

from ..errors import IllPosedError
from ..means.base import Mean
from ..messages import Message, format_option

# The level of each rank's test for a further component.
RANK_TEST_LEVEL = 0.025
# The components at a rank are reliable if they reach these values.
MIN_CORE_CONSISTENCY = 50
MIN_STABILITY = 0.8
MIN_ENERGY_RATIO = 10
# A rank that leaves structure needs this stability to stand out from the next. In simulated
# spectra, components that model scatter or a shifted peak often exceed `MIN_STABILITY`.
MIN_DISTINCT_STABILITY = 0.95
# Either of these rules out rank 0. Fits to white or AR(1) noise stay below both.
CLEAR_ENERGY_RATIO = 3.5
CLEAR_LEFTOVER_RATIO = 2
# A component that stays within both of these is indistinguishable from one fitted to noise.
NOISE_ENERGY_RATIO = 1.5
NOISE_STABILITY = 0.5
# To bound the time, the default simulation count falls with the data's size: pairs of an
# exclusive limit on the number of cells, and the count.
SIMULATION_COUNTS = ((2e5, 199), (6e5, 79))
# The fewest simulations with which a p-value can reach `RANK_TEST_LEVEL`.
MIN_SIMULATION_COUNT = 39


@dataclass(frozen=True, kw_only=True)
class RankEvidence:
    """The evidence at one rank. A value that is not defined is NaN.

    Attributes:
        mean: The fitted components.
        cell_count: The dimension of the observed data on the fit's support.
        is_exact: Whether the mean reproduces the data.
        leftover_ratio: The energy of the best further component over that expected from noise.
        p_value: That of the test for a further component.
        energy_ratio: The energy of the weakest fitted component over that of the further one.
    """

    mean: Mean
    bic: float
    cell_count: int
    is_exact: bool = False
    leftover_ratio: float = nan
    p_value: float = nan
    energy_ratio: float = nan
    stability: float = nan
    core_consistency: float = nan
    is_degenerate: bool = False

    @property
    def has_clear_component(self) -> bool:
        """Whether a fitted or a further component is far above the noise."""
        min_stability = NOISE_STABILITY if self.p_value > RANK_TEST_LEVEL else MIN_STABILITY
        is_fitted = self.energy_ratio >= CLEAR_ENERGY_RATIO and not self.stability < min_stability
        return is_fitted or self.leftover_ratio >= CLEAR_LEFTOVER_RATIO

    def explain_unreliability(self, *, needs_distinction: bool = True) -> str | None:
        """Return why the components at this rank are unreliable, or None if they are reliable.

        With `needs_distinction`, they must also stand out from any structure that they leave.
        """
        if self.is_degenerate:
            return "its components cancel each other or vanish"
        if self.core_consistency < MIN_CORE_CONSISTENCY:
            return f"its core consistency is {self.core_consistency:.0f}"
        # A weak component can be real and yet undetectable in half of the data.
        if self.p_value > RANK_TEST_LEVEL:
            if self.energy_ratio < NOISE_ENERGY_RATIO and not self.stability > NOISE_STABILITY:
                return "its weakest component is no larger than noise gives"
            return None
        if self.stability < (MIN_DISTINCT_STABILITY if needs_distinction else MIN_STABILITY):
            return f"halves of the data agree only to {self.stability:.3f} on its components"
        if needs_distinction and self.energy_ratio < MIN_ENERGY_RATIO:
            return (
                f"its weakest component has only {self.energy_ratio:.2g} times the energy of "
                "the next"
            )
        return None


class RankChoice(NamedTuple):
    """`evidence` holds, in ascending order, the chosen rank and the requested ones with a fit."""

    rank: int
    reason: str
    evidence: dict[int, RankEvidence]


def choose_rank_simulation_count(cell_count: int) -> int:
    counts = (count for limit, count in SIMULATION_COUNTS if cell_count < limit)
    return next(counts, MIN_SIMULATION_COUNT)


def search_ranks(
    requested_ranks: list[int],
    shape: tuple[int, ...],
    evaluate_rank: Callable[[int], RankEvidence],
) -> RankChoice:
    """Evaluate the ascending `requested_ranks`, and rank 0 if it is a candidate, and choose one."""
    evidence: dict[int, RankEvidence] = {}
    stop_reason = ""
    for rank in select_feasible_ranks(requested_ranks, shape):
        try:
            evidence[rank] = evaluate_rank(rank)
        except IllPosedError as error:
            if not evidence:
                raise
            stop_reason = Message(f" Rank {rank} and above could not be fitted. ", *error.args)
            break
        if evidence[rank].is_exact:
            break
    # Ranks above the first sufficient one fit noise, and in small data their evidence is erratic.
    sufficient_rank = _find_sufficient_rank(evidence)
    alternatives = [
        row for rank, row in evidence.items() if rank <= sufficient_rank or row.is_exact
    ]
    # Rank 0 comes last, so that it costs nothing when another rank has a clear component.
    has_clear_component = any(row.has_clear_component for row in alternatives)
    if 0 in requested_ranks or not has_clear_component:
        with suppress(IllPosedError) if evidence else nullcontext():
            evidence[0] = evaluate_rank(0)
    is_zero_sufficient = (
        0 in evidence and not has_clear_component and evidence[0].p_value > RANK_TEST_LEVEL
    )
    # The test alone can pass because the covariance has absorbed a component. BIC penalizes that.
    if is_zero_sufficient and all(_has_lower_bic(evidence[0], row) for row in alternatives):
        chosen_rank = 0
        reason = f"No component stands out from the noise (p = {evidence[0].p_value:.2g})."
    else:
        positive_evidence = {rank: row for rank, row in evidence.items() if rank}
        chosen_rank, reason = _choose_rank(positive_evidence or evidence)
    reported_ranks = sorted(evidence.keys() & {*requested_ranks, chosen_rank})
    return RankChoice(
        chosen_rank,
        reason + stop_reason,
        {rank: evidence[rank] for rank in reported_ranks},
    )


def limit_tucker_ranks(rank: int, shape: tuple[int, ...]) -> list[int]:
    """Return `rank` for each mode, limited by its size and by the product of the other ranks."""
    mode_ranks = [min(rank, size) for size in shape]
    return [min(mode_rank, prod(mode_ranks) // mode_rank) for mode_rank in mode_ranks]


def _has_lower_bic(first: RankEvidence, second: RankEvidence) -> bool:
    """False if the supports differ, as the likelihoods are then not comparable."""
    return first.cell_count == second.cell_count and first.bic <= second.bic


def _find_sufficient_rank(evidence: dict[int, RankEvidence]) -> int:
    """Return the lowest rank that leaves no component in the residual, or else the highest."""
    sufficient_ranks = (rank for rank, row in evidence.items() if row.p_value > RANK_TEST_LEVEL)
    return min(sufficient_ranks, default=max(evidence, default=0))


def select_feasible_ranks(ranks: list[int], shape: tuple[int, ...]) -> list[int]:
    """Return the positive ranks that leave some noise, or else the first, whose fit fails."""
    ranks = [rank for rank in ranks if rank]
    return [rank for rank in ranks if rank < prod(shape) // max(shape)] or ranks[:1]


def _choose_rank(evidence: dict[int, RankEvidence]) -> tuple[int, str]:
    """Return the highest reliable rank up to the first sufficient one, and the reason."""
    ranks, sufficient_rank = list(evidence), _find_sufficient_rank(evidence)
    reliable_ranks = [
        rank
        for rank, row in evidence.items()
        if rank <= sufficient_rank and not row.explain_unreliability()
    ]
    if reliable_ranks:
        return reliable_ranks[-1], _explain_choice(reliable_ranks[-1], evidence)
    stable_ranks = [
        rank
        for rank, row in evidence.items()
        if rank <= sufficient_rank and not row.explain_unreliability(needs_distinction=False)
    ]
    if stable_ranks:
        problem = evidence[stable_ranks[-1]].explain_unreliability()
        return (
            stable_ranks[-1],
            f"The evidence is unclear: this is the highest fairly stable rank, but {problem}.",
        )
    problem = evidence[ranks[0]].explain_unreliability()
    return ranks[0], f"The evidence is unclear: even at this rank, {problem}."


def _explain_choice(rank: int, evidence: dict[int, RankEvidence]) -> str:
    ranks, row = list(evidence), evidence[rank]
    if row.p_value > RANK_TEST_LEVEL:
        if rank == 1:
            lower_ranks_text = "the evidence does not support rank 0"
        elif rank == ranks[0]:
            lower_ranks_text = "no lower rank above 0 was tried"
        else:
            lower_ranks_text = "every lower rank tried leaves one"
        return (
            f"It leaves no component that stands out from the noise (p = {row.p_value:.2g}), and "
            f"{lower_ranks_text}."
        )
    leftover_text = f"It still leaves structure ({row.leftover_ratio:.3g} times what noise gives)"
    if rank == ranks[-1]:
        return Message(
            f"The evidence is unclear. {leftover_text}, but it is the highest rank tried. Try "
            "higher ones with ",
            format_option("ranks"),
            ".",
        )
    next_rank = ranks[ranks.index(rank) + 1]
    problem = evidence[next_rank].explain_unreliability()
    return f"{leftover_text}, but rank {next_rank} is unreliable: {problem}."
