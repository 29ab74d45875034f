"""Whether full factors have a unique maximum-likelihood estimate."""

from collections.abc import Sequence
from enum import Enum
from math import prod

import numpy as np

from ..linalg import Array


class Maximum(Enum):
    """Whether the likelihood has a maximum. Each value completes "The likelihood ..."."""

    UNIQUE = "has a unique maximum"
    NOT_UNIQUE = "has many equally good maxima"
    UNBOUNDED = "is unbounded"


def classify_maximum(
    sizes: Sequence[int], replicates: int, are_only_factors: bool = True
) -> Maximum:
    """Classify the maximum for generic data with full factors of `sizes`, by castling transforms.

    If `are_only_factors` is false, other factors are estimated too, which needs spare fibers.
    """
    while True:
        sizes = sorted(size for size in sizes if size > 1)
        if not sizes:
            return Maximum.UNIQUE if replicates else Maximum.UNBOUNDED
        *other_sizes, largest = sizes
        fiber_count = replicates * prod(other_sizes)
        if largest > fiber_count:
            return Maximum.UNBOUNDED
        if largest == fiber_count:
            return Maximum.UNIQUE if are_only_factors and not other_sizes else Maximum.NOT_UNIQUE
        if 2 * largest <= fiber_count:
            is_square_pencil = (replicates, other_sizes) in ((2, [largest]), (1, [2, largest]))
            return Maximum.NOT_UNIQUE if is_square_pencil else Maximum.UNIQUE
        sizes = [*other_sizes, fiber_count - largest]


def count_required_replicates(
    sizes: Sequence[int], multiplier: int = 1, are_only_factors: bool = True
) -> int:
    """Return the fewest replicates with a unique maximum, if each counts `multiplier` times."""
    replicates = max(1, max(sizes, default=1) ** 2 // (prod(sizes) * multiplier))
    while classify_maximum(sizes, replicates * multiplier, are_only_factors) is not Maximum.UNIQUE:
        replicates += 1
    return replicates


def find_degenerate_block(constant_mask: Array) -> tuple[Array, Array] | None:
    """Return the rows and columns of a constant r x c block with r / d₁ + c / d₂ > 1, or None.

    The variance of such a block can tend to zero, so the likelihood is unbounded. The block with
    the largest sum is the complement of a minimum vertex cover, found by a minimum cut, of the
    bipartite graph that has an edge for each cell that is false in `constant_mask`.
    """
    height, width = constant_mask.shape
    if constant_mask.sum(axis=0).max() / height + constant_mask.sum(axis=1).max() / width <= 1:
        return None
    from scipy.sparse import coo_array, csgraph

    rows, columns = np.nonzero(~constant_mask)
    source, sink = height + width, height + width + 1
    tails = np.concat([np.full(height, source), rows, height + np.arange(width)])
    heads = np.concat([np.arange(height), height + columns, np.full(width, sink)])
    capacities = np.repeat([width, constant_mask.size, height], [height, len(rows), width])
    edges = (tails.astype(np.int32), heads.astype(np.int32))
    graph = coo_array((capacities.astype(np.int32), edges), shape=(sink + 1, sink + 1)).tocsr()
    flow = csgraph.maximum_flow(graph, source, sink)
    if flow.flow_value == constant_mask.size:
        return None
    is_reachable = np.zeros(sink + 1, bool)
    is_reachable[csgraph.breadth_first_order(graph - flow.flow > 0, source)[0]] = True
    return np.flatnonzero(is_reachable[:height]), np.flatnonzero(~is_reachable[height:source])
