"""The models of the mean: their specifications, estimators and results."""
