"""Numerical limits: the floor for divisors, and the maximum size of a dense matrix."""

from ..errors import InputError

# A floor that keeps a divisor or the argument of a logarithm positive. It is negligible beside any
# real value, and far enough above the smallest float64 that its reciprocal is finite.
TINY = 1e-300
# 3.2 GB in float64. Larger allocations risk exhausting memory instead of raising an error.
MAX_DENSE_CELLS = 20_000**2


def check_dense_size(size: int, subject: str, remedy: str, copy_count: int = 1) -> None:
    """Raise `InputError` if `copy_count` matrices of `size` x `size` exceed `MAX_DENSE_CELLS`.

    The message starts with `subject`, the name of the matrix, and ends with `remedy`.
    """
    if copy_count * size**2 > MAX_DENSE_CELLS:
        max_size = int((MAX_DENSE_CELLS / copy_count) ** 0.5)
        raise InputError(
            f"{subject} is {size:,} x {size:,} and needs "
            f"{8e-9 * copy_count * size**2:,.1f} GB of memory; the limit is {max_size:,} rows. "
            + remedy
        )
