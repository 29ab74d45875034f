"""Extend a separable fit to a covariance that is not separable."""
