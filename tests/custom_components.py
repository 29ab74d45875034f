"""Components that the package does not define, written against its interfaces only."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from tensornormal.components import LOG_LINK, Parameter, register
from tensornormal.covariance.base import Covariance, CovarianceStatistics, CovarianceUpdate
from tensornormal.covariance.factors.parametric import ParametricFactor
from tensornormal.covariance.kronecker import Kronecker
from tensornormal.means.base import Mean


@register
@dataclass(frozen=True, eq=False)
class PoweredExponential(ParametricFactor):
    """The correlation exp(-(distance / range) ** power) between a mode's coordinates."""

    power: float = 1.0

    name = record_kind = "powered exponential"
    parameter_names = ("range",)

    def initialize_parameters(self, coordinates):
        return [np.ptp(coordinates) / len(coordinates)]

    def compute_matrix(self, parameters):
        distances = abs(np.subtract.outer(self.coordinates, self.coordinates))
        return np.exp(-((distances / parameters[..., None]) ** self.power))


@register
@dataclass(eq=False)
class ScaledPattern(Mean):
    """A known `pattern` times an estimated `amplitude`."""

    pattern: np.ndarray
    amplitude: np.ndarray = 0.0

    name = record_kind = "scaled pattern"
    record_keys = ("pattern", "amplitude")
    parameter_names = ("amplitude",)

    def get_values(self, rows=slice(None)):
        return np.multiply.outer(self.amplitude, self.pattern)

    def refit(self, data, covariance, tol):
        axes = tuple(range(-self.pattern.ndim, 0))
        average = data.mean(axis=axes[0] - 1)
        weights = covariance.solve(np.broadcast_to(self.pattern, average.shape))
        amplitude = (weights * average).sum(axes) / (weights * self.pattern).sum(axes)
        return replace(self, amplitude=amplitude)

    def count_parameters(self, covariance):
        return 1


@dataclass(frozen=True, eq=False)
class KroneckerPlusWhite(Covariance):
    """`scale` times (K + `ratio` I) for known factors K: a covariance that is not separable."""

    known: Kronecker
    ratio: np.ndarray
    scale: np.ndarray = 1.0

    parameter_count = 1

    @property
    def separable_part(self):
        return self.known.with_scale(self.scale)

    @property
    def blocks(self):
        return [len(self.shape)]

    @cached_property
    def eigenpairs(self):
        matrices = [factor.build_matrix() for factor in self.known.factors]
        return np.linalg.eigh(reduce(np.kron, matrices))

    @property
    def spectrum(self):
        """The eigenvalues without the scale, after any batch axis."""
        return self.eigenpairs.eigenvalues + np.expand_dims(self.ratio, -1)

    @property
    def log_det_per_cell(self):
        return np.log(self.scale) + np.log(self.spectrum).mean(axis=-1)

    def rotate(self, x):
        return x.reshape(*x.shape[: -len(self.shape)], -1) @ self.eigenpairs.eigenvectors

    def apply_power(self, x, exponent):
        rotated = self.rotate(x)
        gains = (self.spectrum * np.expand_dims(self.scale, -1)) ** exponent
        gains = gains.reshape(*gains.shape[:-1], *[1] * (rotated.ndim - gains.ndim), -1)
        return (rotated * gains @ self.eigenpairs.eigenvectors.T).reshape(x.shape)

    def whiten(self, x):
        return self.apply_power(x, -0.5)

    whiten_transposed = whiten

    def colorize(self, z):
        return self.apply_power(z, 0.5)

    def apply(self, x):
        return self.apply_power(x, 1)

    def apply_symmetric_root(self, x, inverse):
        return self.apply_power(x, -0.5 if inverse else 0.5)

    def compute_diagonal(self, exponent):
        gains = (self.spectrum * np.expand_dims(self.scale, -1)) ** exponent
        diagonal = gains @ self.eigenpairs.eigenvectors.T**2
        return diagonal.reshape(*gains.shape[:-1], *self.shape)

    def compute_deviations(self):
        return np.sqrt(self.compute_diagonal(1))

    def compute_variance_inflations(self):
        return self.compute_diagonal(1) * self.compute_diagonal(-1)

    def sum_statistics(self, x, blocks, batch=0):
        squares = self.rotate(x) ** 2
        sums = squares.sum(axis=tuple(range(batch, squares.ndim - 1)))
        return [sums if blocks else (sums / self.spectrum).sum(axis=-1)]

    def average_statistics(self, means, blocks, deferred=None):
        if not blocks:
            return CovarianceStatistics(means[0], {})
        variances = means[0] * self.rank
        return CovarianceStatistics(
            (variances / self.spectrum).mean(axis=-1), {blocks[0]: variances}
        )

    def update_parameters(self, statistics, free_scale):
        """Iterate the majorization steps in the ratio and the scale."""
        if not statistics:
            return CovarianceUpdate(self, 0.0)
        (variances,) = statistics.values()
        ratio, multiplier = self.ratio, np.ones(variances.shape[:-1])
        for _ in range(200):
            spectrum = replace(self, ratio=ratio).spectrum
            if free_scale:
                multiplier = (variances / spectrum).mean(axis=-1)
            slope = (variances / spectrum**2).sum(axis=-1) / multiplier
            ratio = ratio * slope / (1 / spectrum).sum(axis=-1)
        updated = replace(self, ratio=ratio, scale=self.scale * multiplier)
        spectra = self.spectrum, updated.spectrum * multiplier[..., None]
        old, new = (np.log(spectrum) + variances / spectrum for spectrum in spectra)
        return CovarianceUpdate(updated, (old - new).mean(axis=-1) / 2)

    def to_vector(self, origin):
        return np.log([self.ratio / origin.ratio])

    def from_vector(self, vector):
        return replace(self, ratio=self.ratio * np.exp(vector[0]))

    def list_parameters(self):
        yield from super().list_parameters()
        yield Parameter("ratio", np.expand_dims(self.ratio, -1), LOG_LINK)
