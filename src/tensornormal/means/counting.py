"""Degrees of freedom of low-rank means."""

from collections.abc import Sequence
from math import prod


def count_cp_parameters(shape: Sequence[int], rank: int) -> int:
    sizes = [size for size in shape if size > 1]
    if len(sizes) == 2:  # the components of a matrix are unique only up to a linear map
        return count_tucker_parameters(sizes, [min(rank, *sizes)] * 2)
    return min(rank * (sum(sizes) - len(sizes) + 1), prod(sizes))


def count_tucker_parameters(shape: Sequence[int], ranks: Sequence[int]) -> int:
    return prod(ranks) + sum(rank * (size - rank) for size, rank in zip(shape, ranks, strict=True))


def count_low_rank_residual_fibers(shape: Sequence[int], ranks: Sequence[int], mode: int) -> int:
    """Return the cell count of a slice of `mode`, minus the dimension of the low-rank slices."""
    pairs = enumerate(zip(shape, ranks, strict=True))
    others = [(size, rank) for other, (size, rank) in pairs if other != mode and size > 1]
    if len(others) < 2:
        return 0
    (max_size, rank), *remaining = sorted(others, reverse=True)
    rank = min(rank, prod(other for _, other in remaining))
    return max(max_size - rank, 0) * max(prod(size for size, _ in remaining) - rank, 0)
