"""Covariances that extend a Kronecker product, and are not separable."""
