"""Measure how each public operation grows with the observations, and with the length of a mode."""

import warnings
from contextlib import chdir
from copy import deepcopy
from dataclasses import astuple
from functools import partial
from math import inf
from tempfile import TemporaryDirectory
from time import process_time

from threadpoolctl import threadpool_limits

from .growth_cases import SUITES
from .harness import measure_peak_bytes, print_header, print_row

GROWTH_FACTOR, MISSING_FRACTION = 10, 0.05
# An operation is repeated up to this many times, until it has taken this many seconds in all.
MAX_REPEAT_COUNT, MIN_SECONDS = 3, 0.1


def create_cases(case_type, shape, structure, missing_fraction):
    """Return the usual case, one with more observations, and one with a longer mode."""
    count, length, *others = shape
    shapes = (
        shape,
        (GROWTH_FACTOR * count, length, *others),
        (count, GROWTH_FACTOR * length, *others),
    )
    return [case_type(each, missing_fraction, structure) for each in shapes]


def prepare_inputs(operation, cases):
    """Compute the cached properties that `operation` reads. Its first run also warms it up."""
    probe = deepcopy(cases[0])
    operation(probe)
    for case in cases:
        for name in vars(probe):
            getattr(case, name)


def measure_cost(operation, case):
    """Return the time and the peak memory. Each run gets a copy, since fits cache results."""
    best, total = inf, 0.0
    for _ in range(MAX_REPEAT_COUNT):
        copy, start = deepcopy(case), process_time()
        operation(copy)
        duration = process_time() - start
        best, total = min(best, duration), total + duration
        if total > MIN_SECONDS:
            break
    return best, measure_peak_bytes(partial(operation, deepcopy(case)))


def measure_growth(operation, cases):
    """Return, for each larger case, the growth of the time and of the memory."""
    prepare_inputs(operation, cases)
    (time, memory), *larger_costs = (measure_cost(operation, case) for case in cases)
    return [f"{each[0] / time:.1f} / {each[1] / memory:.1f}" for each in larger_costs]


def format_structure(structure):
    if isinstance(structure, str):
        return structure
    return f"{type(structure).__name__}({astuple(structure)[0]})"


def main():
    warnings.simplefilter("ignore")
    columns = "10 n", "10 n, missing", "needed for 10 n", "10 d", "10 d, missing", "needed for 10 d"
    print_header("Growth", "operation", "factor", *columns)
    with TemporaryDirectory() as directory, chdir(directory), threadpool_limits(1):
        for case_type, shape, structure, operations, powers in SUITES:
            variants = [
                create_cases(case_type, shape, structure, each) for each in (0, MISSING_FRACTION)
            ]
            for name, operation in operations.items():
                growths = [measure_growth(operation, cases) for cases in variants]
                by_axis = zip(*growths, (GROWTH_FACTOR**power for power in powers), strict=True)
                print_row(
                    name,
                    format_structure(structure),
                    *(cell for cells in by_axis for cell in cells),
                )
