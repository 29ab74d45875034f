"""The covariance and the family that a user asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..covariance.factors.base import Factor, FactorSpec
from ..covariance.factors.dense import Full
from ..covariance.factors.diagonal import Identity
from ..covariance.kronecker import Kronecker
from ..data.frame import Frame
from ..errors import InputError
from ..families.base import Family
from ..linalg import check_dense_size
from ..naming import AxisNames

# "auto" gives a longer mode a structured factor.
MAX_AUTO_DENSE_SIZE = 2000
# The number of matrices of its size that fitting a dense factor holds at once.
WORKING_MATRIX_COUNT = 16


@dataclass(frozen=True)
class ModelSpec:
    """A mode that is in neither `structures` nor `known_factors` is "auto".

    Attributes:
        modes: The axes of an observation, with their coordinates.
        scale: The known scale, if any.
        is_ordered: For each mode, whether an autoregression is a candidate of "auto".
        family: The family, with the initial value of any parameter.
    """

    modes: Frame
    structures: Mapping[int, FactorSpec]
    known_factors: Mapping[int, Factor]
    scale: float | None
    is_ordered: Sequence[bool]
    family: Family

    @property
    def names(self) -> AxisNames:
        return self.modes.names

    @property
    def auto_modes(self) -> list[int]:
        specified_modes = {*self.structures, *self.known_factors}
        return [mode for mode in range(len(self.modes.shape)) if mode not in specified_modes]

    def build_fixed_covariance(self, scale: float) -> Kronecker:
        """Return the known factors, with white noise in the other modes."""
        pairs = enumerate(self.modes.shape)
        factors = (self.known_factors.get(mode) or Identity(size) for mode, size in pairs)
        return Kronecker(tuple(factors), self.scale or scale)

    def is_estimated(self, mode: int) -> bool:
        return mode not in self.known_factors and self.structures.get(mode) is not Identity

    def may_be_dense(self, shape: Sequence[int]) -> list[bool]:
        """Return whether each mode may get an estimated dense factor."""
        return [
            size <= MAX_AUTO_DENSE_SIZE and self.scale is None
            if mode in self.auto_modes
            else mode in self.structures and self.structures[mode].is_dense
            for mode, size in enumerate(shape)
        ]

    def may_drop_slices(self) -> list[bool]:
        modes = range(len(self.modes.shape))
        return [self.scale is None and mode not in self.known_factors for mode in modes]

    def check_shape(self, observation_count: int) -> None:
        """Refuse a specification that cannot work on any data of this shape."""
        for mode, size in enumerate(self.modes.shape):
            is_auto, mode_name = mode in self.auto_modes, self.names.format_mode(mode)
            structure = Full if is_auto and observation_count > 1 else self.structures.get(mode)
            if structure is None or size == 1:
                continue
            if self.scale is not None and structure.has_variances:
                raise InputError(
                    f"The scale cannot be fixed while {mode_name} may have a {structure.name} "
                    'factor, which would absorb it. Leave scale out, or give every mode "identity",'
                    ' "ar1", "exchangeable" or a known matrix.'
                )
            if structure.is_dense and not is_auto:
                remedy = 'Use "ar1", "diagonal", "exchangeable" or "auto" for it.'
                subject = f"A {structure.name} factor on {mode_name}"
                check_dense_size(size, subject, remedy, WORKING_MATRIX_COUNT)
