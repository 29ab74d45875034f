"""Run benchmark topics, print their tables, and with --write put them into the manual."""

import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO

from .manual import write_tables

SPEED_TOPICS = [
    "operations",
    "growth",
    "fit",
    "density",
    "low_rank",
    "nonnegative",
    "nugget",
    "missing_cells",
    "checks",
    "report",
    "chunks",
    "gpu",
    "reading",
]
# The topics that measure levels, coverage and accuracy.
CALIBRATION_TOPICS = [
    "calibration",
    "missing_checks",
    "standard_errors",
    "coverage",
    "effects",
    "imputation",
    "heavy_tails",
    "classifier",
    "recovery",
    "projection",
    "nonseparable",
    "model_selection",
    "coordinates",
    "forecasting",
]


class EchoingBuffer(StringIO):
    def write(self, text):
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", choices=SPEED_TOPICS + CALIBRATION_TOPICS)
    parser.add_argument("--calibration", action="store_true", help="default to these, not speed")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    for topic in arguments.topics or (
        CALIBRATION_TOPICS if arguments.calibration else SPEED_TOPICS
    ):
        with redirect_stdout(EchoingBuffer()) as output:
            import_module(f"benchmarks.{topic}").main()
        for header in write_tables(output.getvalue()) if arguments.write else ():
            print(f"No page of the manual has the table {header}", file=sys.stderr)


if __name__ == "__main__":
    main()
