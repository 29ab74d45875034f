"""The values of the `mean` option. Each builds its estimator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from ..data.covariates import (
    align_to_data,
    is_coordinate_names,
    read_group_labels,
)
from ..data.mode_entries import assign_to_modes
from ..data.stack import Stack
from ..data.validation import parse_integer, read_finite_numbers
from ..errors import InputError
from ..messages import Message, format_option
from ..naming import format_shape
from .additive import AdditiveMean
from .base import KnownMean, Mean, MeanPlan, MeanSpec
from .categories import read_training_design
from .cp import CPMean, build_zero_factors
from .decompositions import reconstruct_decomposition
from .design import describe_rank_deficiency
from .external import ExternalMean, align_factorization, wrap_refit_function
from .free import FreeMean
from .groups import GroupMean
from .linear import LinearMean
from .nonnegative_cp import NonnegativeCPMean
from .regression import RegressionMean
from .starts import read_start
from .tucker import TuckerMean

CP_EXAMPLE = Message("tn.CP(3)", command_text="cp:3")


class Free(MeanSpec):
    """The option "free": a parameter for each cell."""

    can_stream = True

    def create_mean(self, data: Stack) -> MeanPlan:
        _check_replicated(data, "A free mean")
        return MeanPlan(FreeMean.from_data(data.values))


class Zero(MeanSpec):
    """The option "zero"."""

    can_stream = True

    def create_mean(self, data: Stack) -> MeanPlan:
        return MeanPlan(KnownMean(np.zeros(data.modes.shape), name="zero"))


@dataclass(frozen=True, eq=False)
class Known(MeanSpec):
    """A known number, or an array shaped like one observation or like the data."""

    value: Any

    can_stream = True

    def create_mean(self, data: Stack) -> MeanPlan:
        shape = data.modes.shape
        if np.isscalar(self.value):
            number, _ = read_finite_numbers(self.value, "The mean")
            return MeanPlan(KnownMean(np.full(shape, number / 1.0)))
        array, _ = align_to_data(self.value, data, "The mean")
        return MeanPlan(KnownMean(array, is_shared=array.ndim == len(shape)))


@dataclass(frozen=True, eq=False)
class Linear(MeanSpec):
    """The mean `design @ coefficients`, by generalized least squares.

    Args:
        design: Of shape `(*shape, p)`, or `(n, *shape, p)` if it differs between observations.
    """

    design: Any

    def create_mean(self, data: Stack) -> MeanPlan:
        design, columns = align_to_data(self.design, data, "The design", extra_ndim=1)
        mean, labels = LinearMean.from_data(data.values, design), columns.get_labels(0)
        terms = range(design.shape[-1]) if labels is None else list(labels)
        return MeanPlan(mean, describe_rank_deficiency(mean.span), terms)


@dataclass(frozen=True)
class Additive(MeanSpec):
    """A level, plus an effect for each slice of these modes.

    Args:
        modes: Names or indices. By default, all modes.
    """

    modes: Sequence[int | str] | int | str | None = None

    can_stream = True

    def create_mean(self, data: Stack) -> MeanPlan:
        keys = range(len(data.modes.shape)) if self.modes is None else self.modes
        return MeanPlan(AdditiveMean.from_data(data.values, _find_modes(keys, data)))


@dataclass(frozen=True, eq=False)
class Groups(MeanSpec):
    """A free mean for each group of observations.

    Args:
        labels: One for each observation, or the name of a coordinate that holds them.
    """

    labels: Any

    def create_mean(self, data: Stack) -> MeanPlan:
        import pandas

        _check_replicated(data, "Groups")
        groups, terms = pandas.factorize(read_group_labels(self.labels, data), sort=True)
        coordinate = self.labels if isinstance(self.labels, str) else None
        # `tolist` gives Python scalars, but turns dates and durations into integers.
        labels = list(terms) if terms.dtype.kind in "mM" else terms.tolist()
        return MeanPlan(GroupMean.from_data(data.values, groups), [], labels, coordinate)


@dataclass(frozen=True, eq=False)
class Regression(MeanSpec):
    """For every cell, an intercept and a slope on each covariate.

    Args:
        covariates: An array of shape `(n,)` or `(n, q)`, or the names of coordinates. A text
            covariate gets a term for each category after the first in sorted order.
    """

    covariates: Any

    def create_mean(self, data: Stack) -> MeanPlan:
        _check_replicated(data, "Regression")
        matrix, covariates = read_training_design(self.covariates, data)
        mean = replace(RegressionMean.from_data(data.values, matrix), covariates=covariates)
        names = [term for covariate in covariates for term in covariate.list_terms()]
        coordinates = self.covariates if is_coordinate_names(self.covariates, data) else None
        return MeanPlan(
            mean, describe_rank_deficiency(mean.span), ["intercept", *names], coordinates
        )


@dataclass(frozen=True)
class CP(MeanSpec):
    """A sum of `rank` outer products of vectors (PARAFAC).

    Args:
        nonnegative: True for non-negative factors in all modes, or the names or indices of some.
        start: The factors to start from, instead of a search: a matrix for each mode with a column
            for each component, a `fit.mean_model`, or a CP result of TensorLy, TLViz or pyttb.
    """

    rank: int
    nonnegative: bool | Sequence[int | str] | int | str = field(default=False, kw_only=True)
    start: Any = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        parse_integer(self.rank, "The CP rank")

    def create_mean(self, data: Stack) -> MeanPlan:
        shape = data.modes.shape
        if len(shape) > 1 and self.rank > (limit := prod(shape) // max(shape)):
            raise InputError(
                f"No tensor of {format_shape(shape)} needs a CP rank above {limit}, but the rank "
                f"is {self.rank}. Lower the rank."
            )
        factors = build_zero_factors(shape, int(self.rank))
        start = None if self.start is None else read_start(self.start, len(factors[0]), data)
        if not (modes := _parse_nonnegative_modes(self.nonnegative, data)):
            return _plan_low_rank_mean(CPMean(factors, start=start), data)
        mean = NonnegativeCPMean(factors, start=start, nonnegative_modes=modes)
        plan = _plan_low_rank_mean(mean, data)
        return replace(plan, notes=plan.notes + mean.check_signs(data.values))


@dataclass(frozen=True)
class Tucker(MeanSpec):
    """A small core tensor, times a basis for each mode.

    Args:
        ranks: The size of the core: one rank for each mode, a dict by mode, or one for all. A
            mode that is None or absent from the dict gets the highest rank that is possible.
    """

    ranks: Sequence[int | None] | Mapping[Any, int | None] | int

    def create_mean(self, data: Stack) -> MeanPlan:
        ranks = _parse_tucker_ranks(self.ranks, data)
        return _plan_low_rank_mean(TuckerMean.create_zero(data.modes.shape, ranks), data)


@dataclass(frozen=True, eq=False)
class External(MeanSpec):
    """A mean that other software fitted to the same data.

    Args:
        decomposition: A result of TensorLy, TLViz or pyttb, or the fitted array.
        refit: Takes data like that of the fit, and returns its decomposition. The checks call it
            on simulated data; without it they cannot allow for the noise that the mean has fitted.
    """

    decomposition: Any
    refit: Callable[[Any], Any] | None = None

    def create_mean(self, data: Stack) -> MeanPlan:
        result = reconstruct_decomposition(self.decomposition, data)
        array, _ = align_to_data(result.tensor, data, "The external decomposition")

        refit_function = None if self.refit is None else wrap_refit_function(self.refit, data)
        is_shared = array.ndim < data.values.ndim
        mean = ExternalMean(
            array,
            f"external {result.name}",
            is_shared,
            result.parameter_count,
            refit_function,
            result.ranks,
            align_factorization(result.factorization, result.tensor, data),
        )
        notes = [
            "The mean was fitted elsewhere and is taken as it is; only the noise was estimated."
        ]
        if not result.parameter_count:
            source = (
                "a plain array" if result.name == "array" else f"the {result.name} decomposition"
            )
            notes.append(f"The parameters behind {source} are unknown, so AIC and BIC omit them.")
        return MeanPlan(mean, notes)


NAMED_MEANS: dict[str, MeanSpec] = {"free": Free(), "zero": Zero(), "constant": Additive(())}


def parse_mean(option: Any) -> MeanSpec:
    """Return the specification for a value of the `mean` option."""
    if isinstance(option, MeanSpec):
        return option
    if isinstance(option, type):
        raise InputError(f"Call {option.__name__} with its arguments, as in mean=tn.CP(3).")
    if not isinstance(option, str):
        return Known(option)
    if option not in NAMED_MEANS:
        names = ", ".join(f'"{name}"' for name in NAMED_MEANS)
        raise InputError(
            f"Unknown mean {option!r}. Choose {names}, an array, or a model such as "
            + CP_EXAMPLE
            + "."
        )
    return NAMED_MEANS[option]


def _check_replicated(data: Stack, description: str) -> None:
    if data.values.shape[0] < 2:
        raise InputError(
            f"{description} needs several observations, and this data is one tensor. Pass "
            + format_option("sample_dim")
            + " to name the axis of observations, or choose a mean such as "
            + CP_EXAMPLE
            + ' or "constant".'
        )


def _find_modes(keys: Any, data: Stack) -> list[int]:
    """Return the sorted indices of one or several modes, given by name or by index."""
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        keys = [keys]
    return sorted({*map(data.modes.find_axis, keys)})


def _parse_nonnegative_modes(option: Any, data: Stack) -> tuple[int, ...]:
    if option is None or isinstance(option, bool | np.bool):
        option = range(len(data.modes.shape) if option else 0)
    return tuple(_find_modes(option, data))


def _plan_low_rank_mean(start: Mean, data: Stack) -> MeanPlan:
    if len(data.mode_axes) < 2:
        message = (
            "A low-rank mean needs two modes or more, and an observation has shape "
            f"{data.modes.shape}."
        )
        if data.sample_axes:
            message = message + " Leave " + format_option("sample_dim") + " out."
        raise InputError(message)
    if not data.sample_axes:
        return MeanPlan(start)
    note = (
        "The low-rank mean is the one that all observations share. For a score for each "
        "observation, leave " + format_option("sample_dim") + " out."
    )
    return MeanPlan(start, [note])


def _parse_tucker_ranks(option: Any, data: Stack) -> list[int]:
    modes = data.modes
    entries = (
        assign_to_modes(option, modes)
        if isinstance(option, Iterable)
        else [option] * len(modes.shape)
    )
    ranks = [
        size if entry is None else parse_integer(entry, "A Tucker rank")
        for entry, size in zip(entries, modes.shape, strict=True)
    ]
    for mode, entry in enumerate(entries):
        if entry is None:  # the highest rank that the others allow
            ranks[mode] = min(ranks[mode], prod(ranks) // ranks[mode])
    sizes = [(size, "its size") for size in modes.shape]
    products = [(prod(ranks) // rank, "the product of the other ranks") for rank in ranks]
    for limits in [sizes, products] if len(ranks) > 1 else [sizes]:
        for mode, (rank, (limit, reason)) in enumerate(zip(ranks, limits, strict=True)):
            if rank > limit:
                raise InputError(
                    f"The Tucker rank of {modes.names.format_mode(mode)} is {rank}, but can be at "
                    f"most "
                    f"{limit}, {reason}. Lower it."
                )
    return ranks
