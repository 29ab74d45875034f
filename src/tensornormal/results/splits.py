"""Parse the `splits` argument of a split-half validation."""

from typing import Any

import numpy as np

from ..data.frame import Frame
from ..data.labels import get_indexes
from ..errors import InputError
from ..inference.split_half import Split, draw_splits
from ..linalg import Array
from ..naming import format_count, format_list

SPLITS_USAGE = (
    "splits must be the name of a coordinate, a pair of halves, or a list of such pairs. A half "
    "is a list of labels or indices, a Boolean mask or a slice."
)


def parse_splits(
    option: Any,
    samples: Frame,
    usable: Array,
    clusters: Array | None,
    count: int,
    rng: np.random.Generator,
) -> list[Split]:
    """Return the sorted indices of the halves of each split, among the indices `usable`.

    Args:
        clusters: For each sample, the group that a random split keeps together, if any.
        count: The maximum number of random splits.
    """
    if option is None or isinstance(option, str):
        labels = clusters if option is None else _read_coordinate(option, samples)
        return draw_splits(_group_indices(usable, labels), count, rng)
    if not isinstance(option, list | tuple | np.ndarray) or not len(option):
        raise InputError(SPLITS_USAGE)
    is_nested = isinstance(option[0], list | tuple | np.ndarray) and len(option[0]) == 2
    pairs = option if is_nested and _is_half(option[0][0]) else [option]
    return [_parse_pair(pair, samples, usable) for pair in pairs]


def check_half_sizes(splits: list[Split], min_size: int) -> None:
    if (size := min(len(half) for split in splits for half in split)) < min_size:
        raise InputError(
            f"A half has {format_count(size, 'sample')} with data, but this model needs "
            f"{min_size}. Split another mode, choose other splits, or lower the rank."
        )


def _read_coordinate(name: str, samples: Frame) -> Array:
    coords = samples.coords.coords if samples.is_labeled else {}
    names = [key for key, coordinate in coords.items() if coordinate.ndim]
    if name not in names:
        remedy = f"Choose from {format_list(map(repr, names))}." if names else SPLITS_USAGE
        raise InputError(f"The samples have no coordinate {name!r}. {remedy}")
    return np.asarray(coords[name])


def _group_indices(indices: Array, labels: Array | None) -> list[Array]:
    import pandas

    codes = pandas.factorize(indices if labels is None else labels[indices])[0]
    if codes.min() < 0:
        raise InputError(
            f"The coordinate of splits is missing for the sample at index "
            f"{indices[codes.argmin()]}. Give every sample a value."
        )
    if not codes.any():
        raise InputError("The samples form one group, and a split needs at least 2.")
    return np.split(indices[np.argsort(codes, kind="stable")], np.bincount(codes).cumsum()[:-1])


def _is_half(value: Any) -> bool:
    return isinstance(value, slice) or (hasattr(value, "__len__") and not isinstance(value, str))


def _parse_pair(pair: Any, samples: Frame, usable: Array) -> Split:
    if not (_is_half(pair) and not isinstance(pair, slice) and len(pair) == 2):
        raise InputError(SPLITS_USAGE)
    first, second = (_parse_half(half, samples) for half in pair)
    if len(shared := np.intersect1d(first, second)):
        labels = format_list(samples.names.format_label(0, index) for index in shared)
        raise InputError(f"Both halves of a split have the samples {labels}. Make them disjoint.")
    return np.intersect1d(first, usable), np.intersect1d(second, usable)


def _parse_half(half: Any, samples: Frame) -> Array:
    """Return indices. Integers are labels if the samples have numeric labels, else indices."""
    indices, labels = np.arange(samples.shape[0]), samples.get_labels(0)
    if isinstance(half, slice):
        return indices[half]
    if not _is_half(half) or (values := np.asarray(half)).ndim != 1:
        raise InputError(SPLITS_USAGE)
    if values.dtype == bool:
        if len(values) != len(indices):
            raise InputError(
                f"A mask in splits has {len(values)} values for {len(indices)} samples."
            )
        order = samples.match_labels(0, next(iter(get_indexes(half)), None), "A mask in splits")
        return indices[values if order is None else values[order]]
    import pandas

    is_index = labels is None or (values.dtype.kind in "iu" and labels.dtype.kind not in "iuf")
    known = pandas.Index(indices) if is_index else labels
    positions, unknown = known.get_indexer_non_unique(pandas.Index(values))
    if len(unknown):
        raise InputError(
            f"splits has the unknown samples {format_list(map(str, values[unknown]))}. The "
            f"{'indices' if is_index else 'labels'} are {format_list(map(str, known))}."
        )
    return positions
