"""Validate the arguments that several public functions share."""

from numbers import Integral
from typing import Any

from ..data.validation import parse_integer, parse_positive_number
from ..errors import InputError
from ..messages import Message


def parse_level(level: Any) -> float:
    if not (value := parse_positive_number(level, "level")) < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
    return value


def parse_job_count(n_jobs: Any) -> int:
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs must be a number of threads, or -1 for all, not {n_jobs!r}.")
    return -1 if n_jobs is None else int(n_jobs)


def parse_simulation_count(n_simulations: Any, minimum: int) -> int | None:
    """Return None if `n_simulations` is None, which selects the default."""
    name = Message("n_simulations", command_text="--simulations")
    return None if n_simulations is None else parse_integer(n_simulations, name, minimum)
