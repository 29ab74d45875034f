"""Compare fits to the same data."""

from collections.abc import Mapping
from typing import Any

from ..data.validation import parse_generator
from ..errors import InputError
from ..inference.simulation import Simulation
from ..report.progress import show_progress
from ..results.comparison import (
    LikelihoodRatioTest,
    explain_incomparability,
    is_special_case,
    run_likelihood_ratio_test,
)
from .result import Fit
from .validation import parse_job_count, parse_simulation_count

COLUMNS = [
    "log_likelihood",
    "n_parameters",
    "aic",
    "bic",
    "converged",
    "tested_against",
    "lr_statistic",
    "p_value",
    "failed_refits",
]


def compare(
    fits: Mapping[Any, Fit],
    n_simulations: int | None = None,
    rng: Any = 0,
    *,
    n_jobs: int | None = -1,
) -> Any:
    """Return a DataFrame of the fits' likelihoods, AIC and BIC, with tests between nested ones.

    Each fit is tested against the largest of the others that is a special case of it, named in
    `tested_against`. The p-value of the likelihood ratio comes from simulating that simpler fit.
    `failed_refits` counts the simulations that were left out; the p-value is NaN if they leave
    fewer than 19. It is also NaN if either fit has `clusters`; use `Fit.test_effect` then. A
    default CP or Tucker fit in two stages is not a maximum, so it gets no test; name the structures
    to get one.

    Args:
        fits: By name.
        n_simulations: For each test. By default 999; 199 with missing cells or a low-rank mean,
            and fewer for very large data. 0 skips the tests.

    Raises:
        InputError: If the fits differ in their data, its missing cells or their support.
    """
    import pandas

    if (
        not isinstance(fits, Mapping)
        or not fits
        or not all(isinstance(fit, Fit) for fit in fits.values())
    ):
        raise InputError('Pass a dict of fits by name, such as {"ar1": first, "full": second}.')
    generator, job_count = parse_generator(rng), parse_job_count(n_jobs)
    count = parse_simulation_count(n_simulations, 0)
    records = {name: fit.record for name, fit in fits.items()}
    first_name = next(iter(records))
    for name, record in records.items():
        if reason := explain_incomparability(records[first_name], record):
            raise InputError(
                f"The likelihoods of {first_name!r} and {name!r} are not comparable: {reason}."
            )
    rows = []
    for name, fit in fits.items():
        nested_names = [key for key, other in records.items() if is_special_case(other, fit.record)]
        null_name = max(nested_names, key=lambda key: records[key].parameter_count, default=None)
        test = LikelihoodRatioTest()
        if null_name is not None:
            with show_progress(f"Testing {name}") as on_progress:
                simulation = Simulation(0, generator, job_count, on_progress)
                test = run_likelihood_ratio_test(records[null_name], fit.record, count, simulation)
        criteria = fit.log_likelihood, fit.n_parameters, fit.aic, fit.bic
        rows.append((*criteria, fit.converged, null_name, *test))
    index = pandas.Index(list(fits), name="model", tupleize_cols=False)
    return pandas.DataFrame(rows, index, COLUMNS)
