"""Run simulations in parallel batches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..estimation.model import Model
from ..linalg import Array, limit_blas_threads

# By default, a simulation draws about this many cells in total, with one of these counts.
CELL_BUDGET = 7e8
DEFAULT_SIMULATION_COUNTS = (999, 499, 199, 99)
# A nonlinear mean is refitted iteratively, which costs about this many times as much for each cell.
NONLINEAR_COST_FACTOR = 4
# The first stage of a sequential test draws about this many cells, which takes a second or two.
FIRST_STAGE_CELL_BUDGET = 3e7
# Conditioning on the observed cells makes a refit cost about this many times as much.
INCOMPLETE_COST_FACTOR = 4


def get_default_simulation_count(model: Model, observation_count: int) -> int:
    """Return a count that depends only on the problem size, so that results are reproducible."""
    return _select_count(CELL_BUDGET / estimate_refit_cost(model, observation_count))


def get_first_stage_count(model: Model, observation_count: int, has_missing_cells: bool) -> int:
    """Return the count after which the default checks may stop. It depends only on the size."""
    cost = estimate_refit_cost(model, observation_count)
    cost *= INCOMPLETE_COST_FACTOR if has_missing_cells else 1
    return _select_count(FIRST_STAGE_CELL_BUDGET / cost)


def estimate_refit_cost(model: Model, observation_count: int) -> int:
    """Return the cost of one refit to complete data, in cells under a linear mean."""
    cell_count = observation_count * model.covariance.rank
    return cell_count * (1 if model.mean.is_linear else NONLINEAR_COST_FACTOR)


def _select_count(max_count: float) -> int:
    counts = (count for count in DEFAULT_SIMULATION_COUNTS if count <= max_count)
    return next(counts, DEFAULT_SIMULATION_COUNTS[-1])


@dataclass(frozen=True)
class Simulation:
    """Each batch has its own generator, so the results do not depend on `job_count`.

    Attributes:
        first_stage_count: If set, the checks stop after this many if their verdict is settled.
        device_array: An array on the device that runs the batches where it can; None for NumPy.
    """

    count: int
    rng: np.random.Generator
    job_count: int = -1
    on_progress: Callable[[str], None] | None = None
    first_stage_count: int | None = None
    device_array: Array = None

    @property
    def stage_counts(self) -> list[int]:
        """The number of simulations in each stage of a sequential test."""
        first_count = min(self.first_stage_count or self.count, self.count)
        return [first_count, self.count - first_count] if first_count < self.count else [self.count]

    @property
    def is_sequential(self) -> bool:
        return len(self.stage_counts) > 1

    def run_batches[Result](
        self, simulate_batch: Callable[[int, np.random.Generator], list[Result]], batch_size: int
    ) -> list[Result]:
        """Concatenate the lists that `simulate_batch(size, rng)` returns for all batches."""
        from joblib import Parallel, delayed

        def run_batch(size: int, seed: np.random.SeedSequence) -> list[Result]:
            with limit_blas_threads():
                return simulate_batch(size, np.random.default_rng(seed))

        sizes = [min(batch_size, self.count - start) for start in range(0, self.count, batch_size)]
        seeds = np.random.SeedSequence(self.rng.integers(1 << 63)).spawn(len(sizes))
        tasks = map(delayed(run_batch), sizes, seeds, strict=True)
        job_count, results = self.job_count if len(sizes) > 1 else 1, []
        parallel = Parallel(job_count, _select_backend(), prefer="threads", return_as="generator")
        with limit_blas_threads():
            for completed_count, batch_results in enumerate(parallel(tasks), 1):
                results += batch_results
                if self.on_progress:
                    self.on_progress(
                        f"{min(completed_count * batch_size, self.count)} of {self.count}"
                    )
        return results


def _select_backend() -> str | None:
    """Threads instead of joblib's local process pools; None keeps any other active backend.

    The pools would pickle the model for each batch, and `multiprocessing` cannot pickle closures.
    """
    from joblib import parallel

    backend, _ = parallel.get_active_backend(prefer="threads")
    is_process_pool = isinstance(backend, parallel.LokyBackend | parallel.MultiprocessingBackend)
    return "threading" if is_process_pool else None
