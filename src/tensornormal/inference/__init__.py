"""The parametric bootstrap, and the intervals and tests that use it."""
