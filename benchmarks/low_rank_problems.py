"""Simulated tensors with known components: in noise of several kinds, or with realistic misfit."""

from functools import partial

import numpy as np

from . import baselines
from .harness import build_ar1

SHAPE = (20, 15, 12)
NOISE_FACTORS = {
    "white": lambda size, rng: np.eye(size),
    "AR(1), rho 0.8": lambda size, rng: build_ar1(size, 0.8),
    "slice variances spread 20-fold": lambda size, rng: np.diag(
        rng.permutation(np.geomspace(1, 20, size))
    ),
    "one slice 10 times noisier": lambda size, rng: np.diag(
        rng.permutation([100.0 if size == SHAPE[0] else 1.0] + [1.0] * (size - 1))
    ),
}
MISFITS = ("scatter", "proportional noise", "shifted peaks", "quenching")


def reconstruct(factors):
    return np.einsum("ir,jr,kr->ijk", *factors)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def draw_noisy_problem(noise_factor, rank, rng, signal_to_noise=0.7):
    """Return a noisy CP tensor and its true factors; `signal_to_noise` is a ratio of RMS values."""
    factors = [rng.standard_normal((size, rank)) for size in SHAPE]
    signal = reconstruct(factors)
    noise = baselines.draw(1, [noise_factor(size, rng) for size in SHAPE], rng)[0]
    return signal * signal_to_noise * compute_rms(noise) / compute_rms(signal) + noise, factors


def draw_spectra_problem(misfits, rank, rng):
    """Return fluorescence landscapes, sample x emission x excitation, and their true factors.

    Each of `misfits` adds 1 to 10% of the signal's RMS, on top of 0.3 to 3% of white noise.
    """
    sample_count = rng.integers(rank + 2, 30)
    emission, excitation = (
        np.linspace(0, 1, rng.integers(*sizes)) for sizes in ((30, 70), (12, 30))
    )
    scores = rng.uniform(size=(sample_count, rank)) * rng.uniform(0.3, 1, rank)
    # One peak in each of `rank` intervals: neighbors overlap, but do not coincide.
    centers = [
        rng.permutation(0.1 + 0.8 * (np.arange(rank) + rng.uniform(0.25, 0.75, rank)) / rank)
        for _ in range(2)
    ]
    widths = rng.uniform(0.06, 0.18, (2, rank))

    def compute_peaks(grid, mode, shifts=0.0):
        return np.exp(-0.5 * ((grid[:, None] - centers[mode] - shifts) / widths[mode]) ** 2)

    factors = [scores, compute_peaks(emission, 0), compute_peaks(excitation, 1)]
    signal = reconstruct(factors)
    shifted = compute_peaks(emission, 0, rng.normal(0, 0.005, (sample_count, 1, rank)))
    distances = emission[:, None] - rng.uniform(0.3, 1) * excitation + rng.uniform(-0.1, 0.3)
    ridge = np.exp(-0.5 * (distances / rng.uniform(0.015, 0.04)) ** 2)
    terms = {
        "scatter": rng.uniform(0.5, 1.5, (sample_count, 1, 1)) * ridge,
        "proportional noise": signal * rng.standard_normal(signal.shape),
        "shifted peaks": np.einsum("ir,ijr,kr->ijk", scores, shifted, factors[2]) - signal,
        "quenching": -signal * (scores @ factors[2].T)[:, None, :],
    }
    data = signal + compute_rms(signal) * 10 ** rng.uniform(-2.5, -1.5) * rng.normal(
        size=signal.shape
    )
    for name in misfits:
        size = compute_rms(signal) * 10 ** rng.uniform(-2, -1)
        data += size * terms[name] / compute_rms(terms[name])
    return data, factors


# Each takes a rank and a generator.
PROBLEMS = {
    **{name: partial(draw_noisy_problem, factor) for name, factor in NOISE_FACTORS.items()},
    **{f"spectra, {name}": partial(draw_spectra_problem, [name]) for name in MISFITS},
    "spectra, all four": partial(draw_spectra_problem, MISFITS),
}
