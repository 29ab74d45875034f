"""Read the clusters of dependent observations."""

from typing import Any

from ..errors import InputError
from ..linalg import Array
from ..messages import format_option
from .covariates import read_group_labels
from .stack import Stack


def read_cluster_indices(source: Any, data: Stack) -> Array | None:
    """Return the cluster of each observation, numbered from 0 in order of first appearance."""
    if source is None:
        return None
    import pandas

    option = format_option("clusters")
    if data.values.shape[0] < 2:
        raise InputError(
            option
            + " needs several observations, but the data is one tensor. Set "
            + format_option("sample_dim")
            + "."
        )
    indices = pandas.factorize(read_group_labels(source, data, "cluster"))[0]
    if not indices.any():
        raise InputError(
            option + " gives every observation the same label. At least 2 clusters are needed."
        )
    return indices
