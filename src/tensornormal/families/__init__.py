"""Distributions of an observation's squared distance: normal and Student t."""
