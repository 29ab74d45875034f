"""Generate the rearrangements of a tested design that a null hypothesis makes equally likely."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, combinations, product
from math import exp, lgamma

import numpy as np

from ..errors import InputError
from ..linalg import Array

# Design columns have unit norm, so smaller singular values and differences are round-off.
DESIGN_TOLERANCE = 1e-8
# Counts above exp(40) exceed any `n_permutations`, and are clipped so that they cannot overflow.
MAX_LOG_COUNT = 40.0
# Sign flips of fewer clusters cannot give a p-value below 0.05.
MIN_FLIP_COUNT = 6


def remove_span(columns: Array, basis: Array) -> Array:
    """Return the residuals of `columns` on the orthonormal columns of `basis`."""
    return columns - basis @ (basis.mT @ columns)


def orthonormalize_columns(columns: Array) -> Array:
    """Return an orthonormal basis of a matrix, or of each in a batch, padded with zero columns."""
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors * (singular_values > DESIGN_TOLERANCE)[..., None, :]


def compute_basis(columns: Array) -> Array:
    """Return an orthonormal basis of the span of `columns`."""
    vectors = orthonormalize_columns(columns)
    return vectors[:, vectors.any(axis=0)]


class PermutationScheme(ABC):
    """Generates designs of shape (observations, columns), stacked on axis 0.

    Attributes:
        description: The name of the designs, in summaries.
    """

    description: str

    @abstractmethod
    def get_observed_design(self) -> Array:
        """Return the design of the data. Any columns after the tested ones are the nuisance."""

    @abstractmethod
    def count_designs(self) -> int:
        """Return the number of distinct designs, the observed one included."""

    @abstractmethod
    def enumerate_designs(self, batch_size: int) -> Iterator[Array]:
        """Yield every distinct design once, in batches."""

    @abstractmethod
    def draw_designs(self, count: int, rng: np.random.Generator) -> Array:
        """Return `count` independent, uniformly distributed designs."""


@dataclass
class RowPermutations(PermutationScheme):
    """Permutes the `rows` of the units within each block.

    Attributes:
        unit_indices: The unit of each observation.
        block_indices: The block of each unit, in ascending order.
    """

    rows: Array
    unit_indices: Array
    block_indices: Array
    description: str

    def get_observed_design(self) -> Array:
        return self.rows[self.unit_indices]

    def _label_blocks(self) -> list[Array]:
        """Return for each block the index of the first row that equals each of its rows."""
        _, first_indices, inverse = np.unique(
            np.round(self.rows / DESIGN_TOLERANCE), return_index=True, return_inverse=True, axis=0
        )
        return np.split(first_indices[inverse], np.flatnonzero(np.diff(self.block_indices)) + 1)

    def count_designs(self) -> int:
        log_count = sum(
            lgamma(len(labels) + 1) - sum(map(lgamma, np.unique_counts(labels).counts + 1))
            for labels in self._label_blocks()
        )
        return round(exp(min(log_count, MAX_LOG_COUNT)))

    def enumerate_designs(self, batch_size: int) -> Iterator[Array]:
        orders = product(*map(_enumerate_orders, self._label_blocks()))
        for batch in batched(map(np.concat, orders), batch_size, strict=False):
            yield self.rows[np.array(batch)[:, self.unit_indices]]

    def draw_designs(self, count: int, rng: np.random.Generator) -> Array:
        orders = (self.block_indices + rng.random((count, len(self.rows)))).argsort(axis=1)
        return self.rows[orders[:, self.unit_indices]]


@dataclass
class SignFlips(PermutationScheme):
    """Multiplies the `rows` of each cluster by 1 or -1.

    The rows include the nuisance columns, so that this equals flipping the residuals and refitting
    the full design: the wild bootstrap under the null hypothesis.
    """

    rows: Array
    cluster_indices: Array
    description: str = "sign flips"

    @property
    def cluster_count(self) -> int:
        return int(self.cluster_indices.max()) + 1

    def get_observed_design(self) -> Array:
        return self.rows

    def count_designs(self) -> int:
        return 1 << self.cluster_count

    def enumerate_designs(self, batch_size: int) -> Iterator[Array]:
        for batch in batched(product((1, -1), repeat=self.cluster_count), batch_size, strict=False):
            yield self.rows * np.array(batch)[:, self.cluster_indices, None]

    def draw_designs(self, count: int, rng: np.random.Generator) -> Array:
        signs = rng.choice((1, -1), (count, self.cluster_count))
        return self.rows * signs[:, self.cluster_indices, None]


def select_schemes(
    tested: Array, nuisance: Array, cluster_indices: Array
) -> list[PermutationScheme]:
    """Return the schemes that apply to a design. A test must reject under each of them.

    Permutations are exact for exchangeable noise of any shape, but mix unequal variances. Sign
    flips preserve each cluster's variance and dependence, but need nearly symmetric noise.

    Args:
        tested: The tested columns, with norms of at most 1.
        nuisance: An orthonormal basis of the reduced design.
        cluster_indices: Ascending from 0. Independent observations are clusters of size 1.
    """
    full_basis = np.hstack([compute_basis(remove_span(tested, nuisance)), nuisance])
    flips = SignFlips(full_basis, cluster_indices)
    if (permutations := _build_permutations(tested, nuisance, cluster_indices)) is None:
        return [flips]
    return [permutations, flips] if flips.cluster_count >= MIN_FLIP_COUNT else [permutations]


def _build_permutations(
    tested: Array, nuisance: Array, cluster_indices: Array
) -> RowPermutations | None:
    """Return None if `tested` varies both within and between clusters."""
    count, sizes = len(tested), np.bincount(cluster_indices)
    starts = sizes.cumsum() - sizes

    def center_clusters(columns: Array) -> Array:
        return columns - (np.add.reduceat(columns, starts) / sizes[:, None])[cluster_indices]

    if abs(center_clusters(tested)).max() < DESIGN_TOLERANCE:
        # Only the reduced design's directions that are constant within clusters can be removed.
        _, singular_values, directions = np.linalg.svd(center_clusters(nuisance), False)
        between = compute_basis(nuisance[starts] @ directions[singular_values < DESIGN_TOLERANCE].T)
        rows = compute_basis(remove_span(tested[starts], between))
        if between.shape[1] + rows.shape[1] >= len(sizes):
            raise InputError(
                f"The mean fits each of the {len(sizes)} independent observations or clusters "
                "exactly, so the effect cannot be distinguished from noise. Use fewer groups or "
                "covariates."
            )
        units = "observations" if len(sizes) == count else "whole clusters"
        blocks = np.zeros(len(sizes), int)
        return RowPermutations(rows, cluster_indices, blocks, f"permutations of {units}")
    rows = compute_basis(remove_span(tested, nuisance))
    if any(
        abs(columns - columns.mean(axis=0) - center_clusters(columns)).max() < DESIGN_TOLERANCE
        for columns in (tested, rows)
    ):
        description = "permutations within clusters"
        return RowPermutations(rows, np.arange(count), cluster_indices, description)
    return None


def _enumerate_orders(labels: Array) -> Iterator[Array]:
    """Yield each distinct ordering of `labels`, which may repeat."""
    other_labels = labels[labels != labels[0]]
    if not len(other_labels):
        yield labels
        return
    for other_order in _enumerate_orders(other_labels):
        for indices in combinations(range(len(labels)), len(other_labels)):
            order = np.full(len(labels), labels[0])
            order[list(indices)] = other_order
            yield order
