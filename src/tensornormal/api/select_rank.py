"""Choose the rank of a CP or Tucker mean."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, Literal

import numpy as np

from ..data.stack import stack_data
from ..data.validation import parse_generator, parse_integer
from ..errors import InputError
from ..estimation.components import ComponentEstimator
from ..inference.simulation import Simulation
from ..linalg import limit_blas_threads_for
from ..means.base import Mean
from ..means.specs import CP, Tucker
from ..messages import format_option
from ..report.progress import show_progress
from ..results.fit import FitRecord
from ..results.rank import LazyMapping, RankRecord
from ..results.summary import Summary
from ..selection.rank import (
    MIN_SIMULATION_COUNT,
    RankEvidence,
    choose_rank_simulation_count,
    limit_tucker_ranks,
    search_ranks,
    select_feasible_ranks,
)
from ..selection.rank_evidence import RankEvaluator
from .display import Summarized
from .fit import create_fit_request
from .fit_request import FitRequest
from .result import Fit
from .validation import parse_job_count, parse_simulation_count


class RankSelection(Summarized):
    """The evidence for each rank, and a choice.

    Attributes:
        rank: The choice; 0 if the data has no component that stands out from the noise.
        reason: Why, or that the evidence is unclear.
        table: A DataFrame by rank. `error` is the residual's RMS, and `adjusted_error` that of the
            residual whitened by the chosen rank's covariance. `leftover` is the energy of the best
            further component over what noise gives, and `p_value` is its test. `lead` is the
            energy of the weakest fitted component over that of the further one.
            `bic` is that of the components' own fit, without the covariance of their residual.
        fits: By rank, as `fit` gives them. Each but the chosen one is computed when first read.
            Rank 0 has a zero mean, and is included if it was listed or is chosen.
    """

    def __init__(self, record: RankRecord) -> None:
        self.record = record
        self.fits: Mapping[int, Fit] = LazyMapping(record.fits, self._wrap_fit)

    def _wrap_fit(self, rank: int) -> Fit:
        return Fit(self.record.fits[rank])

    @property
    def rank(self) -> int:
        return self.record.rank

    @property
    def reason(self) -> str:
        return self.record.reason

    @property
    def table(self) -> Any:
        return self.record.table

    def summary(self) -> Summary:
        return self.record.build_summary()


def select_rank(
    data: Any,
    ranks: Iterable[int] = range(1, 7),
    model: Literal["cp", "tucker"] = "cp",
    *,
    sample_dim: int | str | None = None,
    nonnegative: Any = False,
    rng: Any = 0,
    n_simulations: int | None = None,
    n_jobs: int | None = -1,
    **options: Any,
) -> RankSelection:
    """Choose the lowest rank that leaves no component in the noise, if its components are reliable.

    Args:
        data: As for `fit`.
        ranks: The ranks to try. For Tucker each applies to all modes, up to their sizes. Those
            that the data is too small for are skipped. Rank 0 is always a candidate.
        model: "cp" or "tucker".
        nonnegative: As for `CP`.
        n_simulations: For the test of a further component. By default 199; fewer for large data.
        **options: Any other options of `fit`.
    """
    if model not in ("cp", "tucker") or "mean" in options:
        raise InputError(
            'Choose the mean with model="cp" or model="tucker", not '
            f"{options.get('mean', model)!r}."
        )
    if not isinstance(ranks, Iterable) or not (
        requested_ranks := sorted({parse_integer(rank, "A rank", 0) for rank in ranks})
    ):
        raise InputError(f"ranks must list the ranks to try, such as range(1, 7), not {ranks!r}.")
    if model == "tucker" and nonnegative is not False and nonnegative is not None:
        raise InputError(
            'Only model="cp" takes ' + format_option("nonnegative") + "; Tucker has no constraints."
        )
    count = parse_simulation_count(n_simulations, MIN_SIMULATION_COUNT)
    generator, job_count = parse_generator(rng), parse_job_count(n_jobs)
    stack = stack_data(data, sample_dim).load_values("A fit of a low-rank mean")
    data = stack.restore_layout(np.array(stack.values))  # later fits must not see a modification
    build_mean = partial(_build_mean, model=model, nonnegative=nonnegative, shape=stack.modes.shape)
    create_request = partial(
        _create_request, data, sample_dim, build_mean, deepcopy(generator), options
    )
    count = count or choose_rank_simulation_count(stack.values.size)
    evaluator = RankEvaluator(
        partial(_create_estimator, create_request),
        stack.values.size,
        Simulation(count, generator, job_count),
    )
    with (
        show_progress("Choosing the rank") as on_progress,
        limit_blas_threads_for(stack.values),
        evaluator.offer_ranks(select_feasible_ranks(requested_ranks, stack.modes.shape)),
    ):

        def evaluate_rank(rank: int) -> RankEvidence:
            on_progress(f"rank {rank}")
            return evaluator.evaluate_rank(rank)

        choice = search_ranks(requested_ranks, stack.modes.shape, evaluate_rank)
    fits = LazyMapping(choice.evidence, partial(_fit_rank, create_request))
    return RankSelection(RankRecord.from_choice(choice, build_mean(choice.rank), fits))


def _create_request(
    data: Any,
    sample_dim: int | str | None,
    build_mean: Callable[[int], Any],
    rng: np.random.Generator,
    options: Mapping[str, Any],
    rank: int,
) -> FitRequest:
    """Each rank gets a copy of `rng`, so that the order in which fits are read changes nothing."""
    return create_fit_request(data, sample_dim, build_mean(rank), rng=deepcopy(rng), **options)


def _create_estimator(
    create_request: Callable[[int], FitRequest], rank: int
) -> tuple[ComponentEstimator, Mean]:
    request = create_request(rank).load_values("A fit of a low-rank mean")
    return ComponentEstimator(request.problem, request.spec, request.rng), request.plan.start


def _fit_rank(create_request: Callable[[int], FitRequest], rank: int) -> FitRecord:
    return create_request(rank).build_record()


def _build_mean(
    rank: int, model: str, nonnegative: Any, shape: tuple[int, ...]
) -> str | CP | Tucker:
    if rank == 0:
        return "zero"
    if model == "cp":
        return CP(rank, nonnegative=nonnegative)
    return Tucker(limit_tucker_ranks(rank, shape))
