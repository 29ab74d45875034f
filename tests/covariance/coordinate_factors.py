"""Factors on coordinates with fixed parameters, and their dense matrices by textbook formulas."""

from dataclasses import replace

import numpy as np
import xarray as xr
from scipy import linalg, special

from tensornormal.covariance.factors.autoregression import Autoregression
from tensornormal.covariance.factors.base import ModeSummary
from tensornormal.covariance.factors.matern import MarkovMatern, MaternFactor
from tensornormal.covariance.factors.subset import embed_factor
from tensornormal.covariance.structures import AR, Matern
from tensornormal.data.coordinates import Slices
from tensornormal.data.frame import Frame


def build_slices(labels, **coordinates):
    """Return all slices of a mode "t" that has `labels` and further `coordinates`."""
    coords = {"t": labels} | {name: ("t", values) for name, values in coordinates.items()}
    array = xr.DataArray(np.zeros(len(labels)), coords, "t")
    return Slices.from_mode(Frame.from_array(array, array.values), 0)


def create_factor(spec, slices):
    ones = np.ones(len(slices.indices))
    return spec.create_factor(ModeSummary(slices.indices, ones, 1, frame=slices.frame))


def build_matern_factor(spec, slices, length, noise_share):
    factor = create_factor(spec, slices)
    point = MaternFactor.link.transform(np.array([length, noise_share]))
    inner = replace(getattr(factor, "inner", factor), linked_parameters=point)
    return embed_factor(inner, getattr(factor, "active_indices", slices.indices), factor.size)


def build_matern_matrix(distances, nu, length, noise_share):
    z = np.sqrt(2 * nu) * np.where(distances > 0, distances, 1) / length
    signal = 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)
    return (1 - noise_share) * np.where(distances > 0, signal, 1) + noise_share * np.eye(len(z))


def build_ar_factor(positions, partial_correlations):
    return Autoregression(np.asarray(positions), np.arctanh(partial_correlations))


def build_ar_matrix(positions, coefficients):
    """Return the correlation matrix, from the stationary covariance of the companion form."""
    order = len(coefficients)
    transition = np.vstack([coefficients, np.eye(order)[:-1]])
    state = linalg.solve_discrete_lyapunov(transition, np.diag(np.eye(order)[0]))
    covariances = [
        (np.linalg.matrix_power(transition, lag) @ state)[0, 0]
        for lag in range(np.ptp(positions) + 1)
    ]
    return np.array(covariances)[abs(np.subtract.outer(positions, positions))] / covariances[0]


def get_coefficients(factor):
    parameters = factor.list_parameters()
    return [each.values[0] for each in parameters if each.name.startswith("coefficient")]


def build_contract_factors(size):
    """Return a factor of each class that depends on coordinates, by name."""
    steps = np.delete(np.arange(size + 1), 2)
    matern = build_matern_factor(Matern(), build_slices(steps * 1.5), 4.0, 0.2)
    dates = np.roll(steps, 2).astype("M8[D]").astype("M8[s]")
    return {
        "matern": matern,
        "markov matern": MarkovMatern(**matern.to_record()),
        "ar2": build_ar_factor(np.arange(size), [0.6, -0.3]),
        "ar2 with an absent step": build_ar_factor(steps, [0.6, -0.3]),
        "permuted": create_factor(AR(1), build_slices(dates)).from_vector(np.array([0.5])),
    }
