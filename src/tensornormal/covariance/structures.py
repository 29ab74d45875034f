"""The structures that `covariance=` takes: by name, or as a specification with arguments."""

from .factors.ar1 import AR1
from .factors.autoregression import AR
from .factors.base import FactorSpec
from .factors.dense import Full, Shrunk
from .factors.diagonal import Diagonal, Identity
from .factors.exchangeable import Exchangeable
from .factors.matern_spec import Matern

__all__ = ["AR", "STRUCTURES", "Matern"]

STRUCTURES: dict[str, FactorSpec] = {
    structure.name: structure for structure in (Full, Shrunk, Diagonal, AR1, Exchangeable, Identity)
}
