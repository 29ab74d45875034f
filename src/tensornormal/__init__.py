"""Fit tensor-normal models to multiway data, and check whether the fit can be trusted."""

from .api.checks import Checks
from .api.compare import compare
from .api.conditional import Conditional
from .api.diagnose import diagnose
from .api.effect import Effect
from .api.fit import fit
from .api.projection import Projection
from .api.read import read
from .api.result import Fit, load
from .api.select_model import ModelSelection, select_model
from .api.select_rank import RankSelection, select_rank
from .api.split_half import SplitHalf, validate_split_half
from .api.tensor_normal import Gradient, TensorNormal
from .api.tensor_t import TensorT
from .covariance.structures import AR, Matern
from .errors import (
    ApproximationWarning,
    ConvergenceWarning,
    IllPosedError,
    InputError,
    SupportWarning,
)
from .means.specs import CP, Additive, External, Groups, Linear, Regression, Tucker
from .version import VERSION

__version__ = VERSION

__all__ = [
    "AR",
    "CP",
    "Additive",
    "ApproximationWarning",
    "Checks",
    "Conditional",
    "ConvergenceWarning",
    "Effect",
    "External",
    "Fit",
    "Gradient",
    "Groups",
    "IllPosedError",
    "InputError",
    "Linear",
    "Matern",
    "ModelSelection",
    "Projection",
    "RankSelection",
    "Regression",
    "SplitHalf",
    "SupportWarning",
    "TensorNormal",
    "TensorT",
    "Tucker",
    "compare",
    "diagnose",
    "fit",
    "load",
    "read",
    "select_model",
    "select_rank",
    "validate_split_half",
]
