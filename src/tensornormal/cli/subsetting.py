"""Select a subset of data that is too large to load."""

from typing import Any

import click

from .. import Fit
from ..data import chunked

# The checks need several observations, even if one observation fills a chunk.
MIN_CHECKED_OBSERVATIONS = 10


def exceeds_load_limit(data: Any) -> bool:
    return chunked.is_large_file(data) and data.size > chunked.MAX_LOADED_CELLS


def select_checked_subset(data: Any, model: Fit) -> Any:
    """Return as many of the first observations as the checks can simulate."""
    modes = model.record.data.modes.dims
    dim = next((dim for dim in data.dims if dim not in modes), data.dims[0])
    subset = _load_first_observations(data, dim)
    click.echo(
        f"The checks cannot be streamed, so they take the first {subset.sizes[dim]:,} of "
        f"{data.sizes[dim]:,} observations.\n"
    )
    return subset


def _load_first_observations(data: Any, sample_dim: Any) -> Any:
    """Load about one chunk of observations from the start of `sample_dim`."""
    chunk_row_count = chunked.count_chunk_rows(data.shape, data.dims.index(sample_dim))
    subset = data.isel({sample_dim: slice(max(chunk_row_count, MIN_CHECKED_OBSERVATIONS))})
    return subset.copy(data=chunked.load_values(chunked.open_chunked(subset, ()), "The checks"))
