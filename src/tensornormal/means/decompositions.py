"""Reconstruct the tensor of a decomposition from TensorLy, TLViz, pyttb or this package."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..data.covariates import get_layout
from ..data.frame import Frame, is_labeled, match_labels
from ..data.labels import (
    get_axis_names,
    get_indexes,
    has_same_labels,
    is_default_index,
    is_pandas,
    label_array,
)
from ..data.stack import Stack
from ..data.validation import read_finite_numbers
from ..decomposition.contraction import reconstruct_cp, reconstruct_tucker
from ..errors import InputError
from ..linalg import Array
from .counting import count_cp_parameters, count_tucker_parameters
from .factorization import Factorization, build_factorization

FACTOR_DESCRIPTION, WEIGHTS_DESCRIPTION = (
    "A factor of the decomposition",
    "The decomposition's core or weights",
)
PARTIAL_TUCKER_MESSAGE = (
    "A partial Tucker decomposition does not record which modes its factors belong to. Pass its "
    "reconstruction, tensorly.tenalg.multi_mode_dot(core, factors, modes)."
)


@dataclass(frozen=True)
class Reconstruction:
    """The tensor of a decomposition. `parameter_count` is 0 and `ranks` is empty if unknown."""

    tensor: Any
    name: str
    parameter_count: int = 0
    ranks: tuple[int, ...] = ()
    factorization: Factorization | None = None


class FactorPair(NamedTuple):
    """CP weights or a Tucker core, and for each factor its rows, its axis name and its labels."""

    core: Array
    matrices: list[Array]
    names: Sequence[Any]
    indexes: Sequence[Any]


def reconstruct_decomposition(decomposition: Any, data: Stack) -> Reconstruction:
    """Reconstruct a decomposition of `data`. Anything else is taken to be the fitted array."""
    if isinstance(decomposition, tuple | list) and decomposition:
        first, *others = decomposition
        if _is_pair(decomposition):
            return _reconstruct_pair(first, others[0], data)
        if _is_pair(first):  # partial_tucker returns ((core, factors), errors)
            raise InputError(PARTIAL_TUCKER_MESSAGE)
        has_sparse_part = isinstance(first, tuple) and first and _is_result(first[0])
        if _is_result(first) or has_sparse_part:
            return _add_sparse_part(reconstruct_decomposition(first, data), others)
    if not _is_result(decomposition):
        return Reconstruction(decomposition, "array")
    if hasattr(decomposition, "projections"):
        if len({len(projection) for projection in decomposition.projections}) > 1:
            raise InputError(
                "The slices of this PARAFAC2 decomposition differ in length, so it is not a "
                "tensor. Decompose slices of equal length."
            )
        return Reconstruction(decomposition.to_tensor(), "PARAFAC2")
    if not (hasattr(decomposition, "core") or hasattr(decomposition, "weights")):
        return Reconstruction(decomposition.to_tensor(), type(decomposition).__name__)
    return _reconstruct_pair(*_unpack_result(decomposition), data)


def find_pair(decomposition: Any) -> tuple[Any, Any] | None:
    """Return the weights or core and the factors of a CP or Tucker result, or else None."""
    if _is_pair(decomposition):
        return decomposition[0], decomposition[1]
    if isinstance(decomposition, tuple) and decomposition and _is_result(decomposition[0]):
        decomposition = decomposition[0]  # errors follow it
    has_pair = hasattr(decomposition, "core") or hasattr(decomposition, "weights")
    return _unpack_result(decomposition) if _is_result(decomposition) and has_pair else None


def _unpack_result(result: Any) -> tuple[Any, Any]:
    return (
        result.core if hasattr(result, "core") else result.weights,
        result.factors if hasattr(result, "factors") else result.factor_matrices,
    )


def _is_result(decomposition: Any) -> bool:
    """Return whether this is a decomposition object, as opposed to a tuple or an array."""
    if is_labeled(decomposition) or is_pandas(decomposition):  # their labels are attributes too
        return False
    has_factors = hasattr(decomposition, "factors") or hasattr(decomposition, "factor_matrices")
    return has_factors and any(
        hasattr(decomposition, name) for name in ("core", "weights", "to_tensor")
    )


def _is_pair(decomposition: Any) -> bool:
    """Return whether this is (weights or core, factor matrices)."""
    if not (isinstance(decomposition, tuple | list) and len(decomposition) == 2) or _is_result(
        decomposition[0]
    ):
        return False
    is_sequence = isinstance(decomposition[1], tuple | list) and len(decomposition[1]) > 0
    return is_sequence and all(getattr(part, "ndim", 0) == 2 for part in decomposition[1])


def _add_sparse_part(result: Reconstruction, others: Sequence[Any]) -> Reconstruction:
    """Add the array that `parafac(sparsity=...)` returns. Errors and starts are ignored."""
    if not others or getattr(others[0], "ndim", 0) < 2:
        return result
    sparse_part, _ = read_finite_numbers(others[0], "The decomposition's sparse part")
    if sparse_part.shape != tuple(result.tensor.shape) or get_indexes(others[0]):
        raise InputError(
            f"The decomposition's sparse part must be a plain array of shape "
            f"{tuple(result.tensor.shape)}, not a {type(others[0]).__name__} of shape "
            f"{sparse_part.shape}. Pass the sum of both parts instead."
        )
    count = result.parameter_count and result.parameter_count + np.count_nonzero(sparse_part)
    name = f"{result.name}, with a sparse part"
    return Reconstruction(result.tensor + sparse_part, name, int(count), result.ranks)


def read_pair(weights: Any, factors: Sequence[Any], layout: Frame) -> FactorPair:
    """Validate CP weights or a Tucker core and its factors, and align their components."""
    factors = [_orient_factor(factor, layout) for factor in factors]
    names = [next(iter(get_axis_names(factor)), None) for factor in factors]
    matrices = [read_finite_numbers(factor, FACTOR_DESCRIPTION)[0].T for factor in factors]
    ranks = tuple(map(len, matrices))
    core_dims = [f"{name}_component" for name in names]
    if is_labeled(weights) and sorted(map(str, weights.dims)) == sorted(core_dims):
        weights = weights.transpose(*core_dims)
    core = (
        np.ones(ranks[0])
        if weights is None
        else read_finite_numbers(weights, WEIGHTS_DESCRIPTION)[0]
    )
    core = core.astype(np.float64)
    if core.ndim > len(ranks):
        raise InputError(PARTIAL_TUCKER_MESSAGE)
    is_cp = core.ndim == 1 and set(ranks) == {core.size}
    if (
        len(ranks) < 2
        or {matrix.ndim for matrix in matrices} != {2}
        or not (is_cp or core.shape == ranks)
    ):
        raise InputError(
            f"The decomposition's factors have shapes {[matrix.T.shape for matrix in matrices]}, "
            f"which do not match a core or weights of shape {core.shape}."
        )
    indexes, components = zip(
        *(get_indexes(factor) or (None, None) for factor in factors), strict=True
    )
    matrices = _align_components(matrices, components, get_indexes(weights), core)
    return FactorPair(core, matrices, names, indexes)


def _reconstruct_pair(weights: Any, factors: Sequence[Any], data: Stack) -> Reconstruction:
    """Reconstruct CP weights or a Tucker core, with the labels of the factors' rows."""
    layout = get_layout(data, len(factors))
    core, matrices, names, indexes = read_pair(weights, factors, layout)
    ranks, shape = tuple(map(len, matrices)), [matrix.shape[-1] for matrix in matrices]
    if core.ndim == 1:
        tensor = reconstruct_cp([core[:, None] * matrices[0], *matrices[1:]])
        name, count = f"CP, rank {ranks[0]}", count_cp_parameters(shape, ranks[0])
    else:
        tensor = reconstruct_tucker(core, matrices)
        name = f"Tucker, ranks {', '.join(map(str, ranks))}"
        count = count_tucker_parameters(shape, ranks)
    if layout.is_labeled and any(map(get_indexes, factors)):
        tensor = label_array(tensor, names, indexes, FACTOR_DESCRIPTION, layout)
    return Reconstruction(tensor, name, count, ranks, build_factorization(core, matrices))


def _orient_factor(factor: Any, layout: Frame) -> Any:
    """Transpose a factor whose second axis is named after a dimension of the data."""
    is_data_dim = [name in layout.dims for name in get_axis_names(factor)]
    return factor.T if is_data_dim == [False, True] else factor


def _align_components(
    matrices: Sequence[Array], components: Sequence[Any], core_indexes: Sequence[Any], core: Array
) -> list[Array]:
    """Sort each matrix's rows, labeled by `components`, in the order of the core or weights."""
    expected = list(core_indexes) or [None] * core.ndim
    has_positional_weights = core.ndim == 1 and expected[0] is None
    if has_positional_weights:
        # A default index is the reference only if no factor has other labels.
        labeled = [index for index in components if index is not None]
        expected = [min(labeled, key=is_default_index, default=None)]
    aligned = []
    for mode, (matrix, index) in enumerate(zip(matrices, components, strict=True)):
        labels = expected[mode % core.ndim]
        if (is_default_index(labels) or is_default_index(index)) and not has_same_labels(
            labels, index
        ):
            index = None  # a default index beside other labels means positions
        order = match_labels(labels, index, "component", FACTOR_DESCRIPTION, WEIGHTS_DESCRIPTION)
        if order is not None and has_positional_weights and np.ptp(core):
            raise InputError(
                "The decomposition's factors list their components in different orders, so its "
                "unlabeled weights cannot be matched. Give all factors the same column order."
            )
        aligned.append(matrix if order is None else matrix[order])
    return aligned
