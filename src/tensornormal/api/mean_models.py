"""The types of `Fit.mean_model`, at their documented path."""

from ..means.results import AdditiveModel, CPModel, LinearModel, MeanModel, TuckerModel

__all__ = ["AdditiveModel", "CPModel", "LinearModel", "MeanModel", "TuckerModel"]
