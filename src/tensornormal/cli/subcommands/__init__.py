"""The subcommands, one in each module."""

from .check import run_check
from .fit import run_fit
from .impute import run_impute
from .predict import run_predict
from .project import run_project
from .report import run_report

SUBCOMMANDS = [run_report, run_fit, run_check, run_impute, run_predict, run_project]
