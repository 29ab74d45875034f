"""The covariances "nugget" and "two_terms": which factors their second term has."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import inf, prod
from typing import ClassVar, Self

import numpy as np

from ...components import LOG_LINK, Link, Parameter, register
from ...errors import InputError
from ...linalg import Array
from ..base import Covariance
from ..factors.base import Factor
from ..factors.diagonal import Diagonal, Identity
from ..factors.known_diagonal import KnownDiagonal
from .kronecker_sum import KroneckerSum
from .pair import FactorPair
from .spectrum import TERMS

# The second term starts with this multiple of the first one's whitened variance.
INITIAL_RATIO = 0.3
# Each step takes the cube of the number of slices whose factor is correlated or estimated.
MAX_SLICE_COUNT = 2000

# These links reach 0 and 1, since a share or a variance of one term may be on its boundary.
SHARE_LINK = Link(
    lambda x: np.arcsin(np.sqrt(np.clip(x, 0, 1))), lambda x: np.sin(np.clip(x, 0, np.pi / 2)) ** 2
)
ROOT_LINK = Link(np.sqrt, lambda x: np.clip(x, 0, None) ** 2)


class SecondTermExtension(KroneckerSum):
    """A separable covariance that is extended by a second term."""

    second_term_name: ClassVar[str]

    @staticmethod
    @abstractmethod
    def _create_second_factor(first: Factor) -> Factor:
        """Return the initial factor of the second term, or `first` itself if they share it."""

    @classmethod
    def extend(cls, covariance: Covariance, replicates: float = inf) -> Self:
        """Return starting values from a fitted separable `covariance`.

        Args:
            replicates: The number of observations, less the rank of the mean's design; 1 for one
                tensor. Where the likelihood would be unbounded, a factor of the second term is
                diagonal instead of dense, or else fixed at the variances of `covariance`.

        Raises:
            InputError: If the data cannot determine the second term.
        """
        subject = f'nonseparable="{cls.record_kind}"'
        separable = covariance.require_separable(subject)
        firsts = [factor.nonconstant_factor for factor in separable.factors]
        _check_size(firsts, subject)
        pairs = []
        for mode, (reference, first) in enumerate(zip(separable.factors, firsts, strict=True)):
            second = first if first.rank == 1 else cls._create_second_factor(first)
            for simpler_type in (Diagonal, KnownDiagonal):
                if _can_collapse(firsts, second, mode, replicates):
                    second = simpler_type(np.sqrt(first.compute_variances()))
            pairs.append(FactorPair(reference, (first, second)))
        _check_pairs(pairs, subject)
        ratios = [np.divide(*pair.basis.eigenvalues[::-1]).mean() for pair in pairs]
        weights = 1.0, INITIAL_RATIO / float(prod(ratios))
        return cls(tuple(pairs), weights, separable.scale, separable.support_tolerance)

    @cached_property
    def _term_variances(self) -> list[Array]:
        """Each term's average variance over the observed cells, without the scale."""
        return [
            term.scale
            / self.scale
            * prod(factor.compute_average_variance() for factor in term.factors)
            for term in self.list_terms()
        ]

    @property
    def second_term_share(self) -> Array:
        """The second term's share of the total variance."""
        return self._term_variances[1] / sum(self._term_variances)

    def describe_extensions(self) -> dict[str, str]:
        structures = ", ".join(pair.factors[1].describe() for pair in self.pairs)
        share = (
            "whose share of the variance is not unique"
            if self.redundancy_count
            else f"with {self.second_term_share:.1%} of the variance"
        )
        return {self.record_kind: f"a second term ({structures}) {share}"}

    def list_parameters(self) -> Iterator[Parameter]:
        """The scale is the average variance of both terms together."""
        scale = self.scale * sum(self._term_variances)
        yield Parameter("scale", np.expand_dims(scale, -1), LOG_LINK)
        if self.redundancy_count:
            yield from self._list_marginal_parameters()
            return
        share = np.expand_dims(self.second_term_share, -1)
        yield Parameter(f"{self.second_term_name}_share", share, SHARE_LINK)
        for term, prefix in zip(TERMS, ("", f"{self.second_term_name}_"), strict=True):
            for mode, pair in enumerate(self.pairs):
                for parameter in pair.embed(pair.factors[term]).list_parameters():
                    link = ROOT_LINK if parameter.name == "variance" else parameter.link
                    yield replace(parameter, name=prefix + parameter.name, link=link, mode=mode)

    def _list_marginal_parameters(self) -> Iterator[Parameter]:
        """Yield each mode's covariance, averaged over the other modes. It depends only on Σ."""
        for mode, pair in enumerate(self.pairs):
            if not pair.factors[0].parameter_count:
                continue
            variances = sum(
                pair.basis.eigenvalues[term]
                * np.expand_dims(
                    total / pair.embed(pair.project_factor(term)).compute_average_variance(), -1
                )
                for term, total in enumerate(self._term_variances)
            )
            for parameter in pair.embed(pair.build_factor(variances)).list_parameters():
                yield replace(parameter, name=f"marginal_{parameter.name}", mode=mode)

    def contains_model(self, other: Covariance) -> bool:
        if not isinstance(other, KroneckerSum):
            return self.separable_part.contains_model(other)
        return all(
            factor.contains_model(other_factor)
            for pair, other_pair in zip(self.pairs, other.pairs, strict=True)
            for factor, other_factor in zip(pair.factors, other_pair.factors, strict=True)
        )


@register
class Nugget(SecondTermExtension):
    """A Kronecker product plus independent noise, whose variances are a product over the modes.

    The noise has estimated variances on the modes whose factor has them. If a factor has null
    directions, the noise is projected on its support.
    """

    record_kind = second_term_name = "nugget"

    @staticmethod
    def _create_second_factor(first: Factor) -> Factor:
        deviations = np.sqrt(first.compute_variances())
        if first.has_variances:
            return Diagonal(deviations)
        if first.is_uncorrelated:
            return first
        return Identity(first.size) if first.parameter_count else KnownDiagonal(deviations)


@register
class TwoTerms(SecondTermExtension):
    """The sum of two Kronecker products with the same structures. They share known factors."""

    record_kind, second_term_name = "two_terms", "second"

    @staticmethod
    def _create_second_factor(first: Factor) -> Factor:
        """Fit the structure to the square root of the correlation, so that the terms differ."""
        if not first.parameter_count:
            return first
        if first.is_uncorrelated:
            return Diagonal(np.sqrt(first.compute_variances()))
        deviations = np.sqrt(first.compute_variances())[:, None]
        left, singular_values, _ = np.linalg.svd(first.build_root_matrix() / deviations, False)
        root = deviations * left * np.sqrt(singular_values)
        statistic = first.compute_statistic(first.whiten(root, -2) if first.is_dense else root, -2)
        return first.update_parameters(statistic, True).factor


def _can_collapse(firsts: list[Factor], second: Factor, mode: int, replicates: float) -> bool:
    """Return whether the likelihood is unbounded with the factor `second` on `mode`.

    It is if `second` and another mode's first factor can each become singular, in directions whose
    product is orthogonal to all of the data.
    """

    def count_free_angles(factor: Factor) -> int:
        return factor.rank - 1 if factor.is_dense and factor.maximizes_likelihood else 0

    cell_count = replicates * prod(factor.rank for factor in firsts)
    return second.has_variances and any(
        cell_count / (first.rank * firsts[mode].rank)
        <= count_free_angles(first) + count_free_angles(second)
        for other_mode, first in enumerate(firsts)
        if other_mode != mode and first.has_variances and first.rank > 1
    )


def _check_pairs(pairs: list[FactorPair], subject: str) -> None:
    """Raise an `InputError` if the sum is separable itself."""
    pairs = [pair for pair in pairs if pair.reference.rank > 1]
    if len(pairs) < 2:
        raise InputError(
            f"{subject} needs two or more modes with several slices, since any covariance of one "
            "mode is separable. Choose a richer structure in covariance= instead."
        )
    if all(pair.is_uncorrelated for pair in pairs):
        raise InputError(
            f"{subject} needs a correlated mode, but every factor is diagonal, so the second term "
            'would look like the first. For unequal variances use "cell_variance".'
        )
    distinct = [pair for pair in pairs if not pair.is_shared]
    if not distinct or (len(distinct) == 1 and distinct[0].can_absorb(0)):
        raise InputError(
            f"{subject} cannot be determined: the two terms could differ on "
            f"{'one mode only, whose factor already fits their sum' if distinct else 'no mode'}. "
            "Estimate a factor on another mode too, or leave the option out."
        )


def _check_size(factors: list[Factor], subject: str) -> None:
    slice_count = sum(
        factor.size for factor in factors if factor.parameter_count or not factor.is_uncorrelated
    )
    if slice_count > MAX_SLICE_COUNT:
        raise InputError(
            f"{subject} factorizes a matrix for each correlated or estimated mode. These have "
            f"{slice_count:,} slices together; the limit is {MAX_SLICE_COUNT:,}. Cut a long mode "
            "into replicates, or average neighboring slices."
        )
