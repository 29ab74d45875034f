"""Least-squares CP and Tucker decompositions of a plain tensor.

A factor has one row for each component. Axes before a tensor's modes, and before a factor's rows,
hold a batch of independent problems.
"""
