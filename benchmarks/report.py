"""Time `tensornormal report` with its defaults on each real data set, from start to exit."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from .harness import format_duration, print_header, print_row

# Pairs of a data set and its --sample-dim. None fits one tensor, with a CP mean of selected rank.
CASES = [
    ("amino", None),
    ("dorrit", None),
    ("il2", None),
    ("irish_wind", None),
    ("irish_wind", "date"),
    ("sonnblick", None),
    ("sonnblick", "year"),
    ("covid_serology", None),
    ("covid_serology", "sample"),
    ("sugar", None),
    ("sugar", "sample"),
    ("eeg", None),
    ("eeg", "trial"),
    ("beijing_air", None),
    ("beijing_air", "day"),
]


def measure_report(path, sample_dim):
    """Return the wall time and the CPU time of the command, in seconds."""
    options = ["--sample-dim", sample_dim] if sample_dim else []
    program = [sys.executable, "-c", "from tensornormal.cli import main; main()"]
    with TemporaryDirectory() as output_directory:
        command = [*program, "report", path, "-o", Path(output_directory, "page.html"), *options]
        start_time, start_usage = perf_counter(), os.times()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        wall_time, usage = perf_counter() - start_time, os.times()
    user_time = usage.children_user - start_usage.children_user
    return wall_time, user_time + usage.children_system - start_usage.children_system


def main():
    if not (directory := os.environ.get("TENSORNORMAL_DATA")):
        print("\nTENSORNORMAL_DATA is not set, so no report is timed.")
        return
    print_header("The default report", "file", "`--sample-dim`", "wall time", "CPU time")
    for name, sample_dim in CASES:
        times = measure_report(Path(directory, f"{name}.nc"), sample_dim)
        print_row(f"`{name}`", sample_dim or "-", *map(format_duration, times))
