"""Apply --jobs to everything that a subcommand runs."""

import os

import click
from threadpoolctl import threadpool_limits

from ..linalg.workers import set_environment_variable

# joblib resolves n_jobs=-1, the default of every simulation, to at most this many threads.
JOBLIB_LIMIT_VARIABLE = "LOKY_MAX_CPU_COUNT"


def limit_threads(context: click.Context, _: click.Parameter, job_count: int) -> None:
    """Limit the threads of joblib and BLAS until the command ends. -1 sets no limit."""
    if job_count == -1:
        return
    if job_count < 1:
        raise click.BadParameter(f"{job_count} is not a number of threads, or -1 for all cores.")
    import scipy.linalg  # noqa: F401 (loads SciPy's own BLAS, so that the limit applies to it)

    root = context.find_root()  # unlike `context`, it is closed if a later option is invalid
    root.with_resource(threadpool_limits(min(job_count, os.process_cpu_count() or 1)))
    root.with_resource(set_environment_variable(JOBLIB_LIMIT_VARIABLE, str(job_count)))
