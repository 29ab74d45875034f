"""The statistics against dense calculations, batched refits, and invariances."""

from itertools import combinations

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.estimation.optimizer import Status
from tensornormal.inference.bootstrap import BootstrapDesign

SHAPE = (4, 2, 3)
PARAMETERS = dense.draw_parameters(SHAPE)


def run_checks(*arguments, **options):
    return tn.diagnose(*arguments, n_simulations=19, **options)


def whiten_cells(parameters, x):
    """Return the whitened `x`, the standardized `x`, and the inverse correlation matrix."""
    matrix = dense.build_covariance(parameters)
    deviations = np.sqrt(matrix.diagonal())
    correlation = matrix / np.outer(deviations, deviations)
    standardized = dense.flatten_observations(x - parameters.mean) / deviations
    rows = standardized @ dense.compute_matrix_power(correlation, -0.5)
    whitened = np.array([row.reshape(parameters.mean.shape, order="F") for row in rows])
    return whitened, standardized, np.linalg.inv(correlation)


def compute_identity_distance(whitened, modes):
    transposed = np.moveaxis(whitened, [mode + 1 for mode in modes], range(len(modes)))
    size = np.prod(transposed.shape[: len(modes)])
    rows = transposed.reshape(size, -1)
    return ((rows @ rows.T / rows.shape[1] - np.eye(size)) ** 2).sum() * (
        rows.shape[1] / (size * (size + 1))
    )


def compute_rank_one_energy(tensor):
    max_energy = 0.0
    for seed in range(20):
        _, b, c = map(np.random.default_rng(seed).standard_normal, tensor.shape)
        for _ in range(100):
            a = np.einsum("abc,b,c->a", tensor, b, c)
            b = np.einsum("abc,a,c->b", tensor, a, c)
            a, b = a / np.linalg.norm(a), b / np.linalg.norm(b)
            c = np.einsum("abc,a,b->c", tensor, a, b)
        max_energy = max(max_energy, c @ c)
    return max_energy


def compute_dense_statistics(parameters, x):
    """Return the value of each variant of each check, computed with dense matrices."""
    whitened, standardized, precision = whiten_cells(parameters, x)
    scale = np.sqrt((whitened**2).mean())  # only the norm depends on the scale
    observation_count = len(x)
    modes = range(3)
    whitened = whitened / scale
    precision_product = standardized @ precision / scale
    norms = dense.compute_squared_norms(parameters, x)
    slices = []
    centered = whitened - whitened.mean(axis=0)
    for mode in modes:
        energies = (whitened**2).mean(
            axis=tuple(other_mode + 1 for other_mode in modes if other_mode != mode)
        )
        variance = 2 / (9 * whitened[0].size / whitened.shape[mode + 1])
        slices.append((np.cbrt(energies.max()) - 1 + variance) / variance**0.5)
    statistics = {
        "norm": [norms.sum()],
        "mode_covariance": [compute_identity_distance(whitened, [mode]) for mode in modes],
        "nugget": [(precision_product**2).sum() / (observation_count * precision.trace())],
        "tails": [(whitened**4).mean()],
        "slice": slices,
        "cell": [abs(precision_product / np.sqrt(precision.diagonal())).max()],
        "cell_variance": [
            (((whitened**2).mean(axis=axis) - 1) ** 2).mean() * whitened.shape[axis] / 2
            for axis in ([0] if observation_count > 1 else [1, 2, 3])
        ],
    }
    if observation_count == 1:
        pairs = np.einsum("abc,ade->bcde", whitened[0], whitened[0]) / whitened.shape[1]
        return statistics | {
            "separability": [np.einsum("bcde,bedc", pairs, pairs) / whitened[0, 0].size]
        }
    return statistics | {
        "separability": [
            compute_identity_distance(whitened, pair) for pair in combinations(modes, 2)
        ],
        "observation": [norms.max() / scale**2],
        "serial": [
            abs((centered[1:] * centered[:-1]).sum() / (centered**2).sum() + 1 / observation_count)
        ],
    }


@pytest.mark.parametrize("case", ["known", "held-out"])
@pytest.mark.parametrize("observation_count", [1, 3, 12])
def test_the_statistics_match_a_dense_calculation(observation_count, case):
    x = dense.draw_observations(PARAMETERS, observation_count, seed=3)
    model = tn.TensorNormal(*PARAMETERS)
    parameters = PARAMETERS
    if case == "held-out":
        model = tn.fit(dense.draw_observations(PARAMETERS, 20), 0)
        parameters = dense.get_parameters(model.distribution)
    table = run_checks(model, x).table
    for name, variant_values in compute_dense_statistics(parameters, x).items():
        assert any(table.statistic[name] == pytest.approx(value) for value in variant_values), name


@pytest.mark.parametrize("structure", ["full", "shrunk", "diagonal", "exchangeable"])
def test_in_sample_statistics_match_a_dense_calculation(structure):
    x = dense.draw_observations(PARAMETERS, 12)
    fit = tn.fit(x, 0, covariance=structure)
    parameters, table = dense.get_parameters(fit.distribution), run_checks(fit).table
    expected = compute_dense_statistics(parameters, x)
    applicable_names = table.index[table.reference != "none"]
    assert {"separability", "tails", "observation", "slice", "cell", "serial"} <= {
        *applicable_names
    }
    for name in applicable_names:
        assert any(
            table.statistic[name] == pytest.approx(value, 1e-3) for value in expected[name]
        ), name


def test_an_autoregression_is_checked_through_its_innovations():
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(9, 0.8), np.eye(3)), 10
    )
    fit = tn.fit(x, 0, "zero", ["ar1", "identity"])
    parameters = dense.get_parameters(fit.distribution)
    whitened = dense.multiply_mode(
        x, np.linalg.inv(np.linalg.cholesky(parameters.scale * parameters.covariances[0])), 0
    )
    assert run_checks(fit).table.statistic["tails"] == pytest.approx((whitened**4).mean())


@pytest.mark.parametrize("observation_count", [1, 5])
def test_leftover_rank_is_the_energy_of_the_best_rank_one_term(observation_count):
    x = dense.draw_observations(PARAMETERS, observation_count, seed=4)
    whitened = whiten_cells(PARAMETERS, x)[0]
    max_energy = (
        compute_rank_one_energy(whitened.mean(axis=0) * observation_count**0.5)
        / (whitened**2).mean()
    )
    actual = run_checks(tn.TensorNormal(*PARAMETERS), x).table.statistic["leftover_rank"]
    assert 0.97 * max_energy <= actual <= max_energy * (1 + 1e-6)


def test_the_norm_with_missing_cells_is_exact_on_the_observed_cells():
    x = dense.draw_observations(PARAMETERS, 6)
    x[np.random.default_rng(0).random(x.shape) < 0.3] = np.nan
    matrix, norm = dense.build_covariance(PARAMETERS), 0.0
    for row in dense.flatten_observations(x - PARAMETERS.mean):
        observed_mask = ~np.isnan(row)
        norm += row[observed_mask] @ np.linalg.solve(
            matrix[np.ix_(observed_mask, observed_mask)], row[observed_mask]
        )
    row = run_checks(tn.TensorNormal(*PARAMETERS), x).table.loc["norm"]
    assert row.reference == "exact"
    assert (row.statistic, row.expected) == pytest.approx((norm, np.isfinite(x).sum()))


RNG = np.random.default_rng(5)
MEANS = {
    "free": "free",
    "zero": "zero",
    "constant": "constant",
    "known": PARAMETERS.mean,
    "linear": tn.Linear(RNG.standard_normal((*SHAPE, 2))),
    "varying": tn.Linear(RNG.standard_normal((14, *SHAPE, 2))),
    "additive": tn.Additive(),
    "groups": tn.Groups(np.arange(14) % 3),
    "regression": tn.Regression(RNG.standard_normal((14, 2))),
    "cp": tn.CP(1),
    "tucker": tn.Tucker((2, 2, 2)),
}
STRUCTURES = [
    "full",
    "shrunk",
    "diagonal",
    "ar1",
    "exchangeable",
    "identity",
    PARAMETERS.covariances,
]


@pytest.mark.parametrize("structure", STRUCTURES, ids=[*STRUCTURES[:-1], "known"])
@pytest.mark.parametrize("mean", MEANS)
def test_batched_refits_match_separate_fits(mean, structure):
    low_rank_signals = {"cp": np.full(SHAPE, 3.0), "tucker": 3 + 3 * PARAMETERS.mean}
    signal = low_rank_signals.get(mean, np.zeros(SHAPE))
    start = tn.fit(
        dense.draw_observations(PARAMETERS._replace(mean=signal), 14), 0, MEANS[mean], structure
    )
    noise = dense.get_parameters(start.distribution)._replace(mean=np.zeros(SHAPE))
    data_sets = np.array(
        [start.fitted + dense.draw_observations(noise, 14, seed) for seed in (11, 12, 13)]
    )
    original_data_sets = data_sets.copy()
    refits = BootstrapDesign(start.record.model, 14).refit(data_sets, start.record.model)
    assert np.all(refits.status != Status.DEGENERATE)
    assert np.array_equal(data_sets, original_data_sets)
    separate_log_likelihoods = [
        tn.fit(x, 0, MEANS[mean], structure).log_likelihood for x in data_sets
    ]
    assert_allclose(refits.log_likelihood, separate_log_likelihoods, atol=0.05, rtol=0)


def test_a_degenerate_data_set_does_not_affect_its_batch():
    data_sets = np.array([dense.draw_observations(PARAMETERS, 10, seed) for seed in range(5)])
    start = tn.fit(data_sets[0], 0, covariance="full").record.model
    data_sets[3, :, 0] = 0
    refits, valid_indices = BootstrapDesign(start, 10).refit(data_sets, start), [0, 1, 2, 4]
    assert np.flatnonzero(refits.status != Status.DEGENERATE).tolist() == valid_indices
    expected = [dense.maximize_with_full_factors(data_sets[index]) for index in valid_indices]
    assert_allclose(refits.log_likelihood[valid_indices], expected, atol=0.05, rtol=0)


def assert_same_results(first, second, compare_p_values=True):
    assert list(first.table.reference) == list(second.table.reference)
    assert_allclose(first.table.statistic, second.table.statistic, rtol=2e-3)
    if compare_p_values:
        assert_allclose(first.table.p_value, second.table.p_value, rtol=1e-6)
        assert first.p_value == second.p_value


def diagnose_case(case, transform=lambda x: x, covariance="full", **options):
    x = dense.draw_observations(PARAMETERS, 20)
    new_data = dense.draw_observations(PARAMETERS, 6, seed=2)
    if case == "missing cells":
        x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    fit = tn.fit(transform(x), 0, covariance=covariance)
    return run_checks(fit, transform(new_data) if case == "held-out" else None, **options)


@pytest.mark.parametrize("observation_count", [1, 8])
def test_results_are_invariant_to_moving_scale_between_factors(observation_count):
    first, second, third = PARAMETERS.covariances
    rescaled = tn.TensorNormal(
        PARAMETERS.mean, [first * 1e40, second * 1e-30, third], PARAMETERS.scale * 1e-10
    )
    x = dense.draw_observations(PARAMETERS, observation_count)
    assert_same_results(run_checks(tn.TensorNormal(*PARAMETERS), x), run_checks(rescaled, x))


@pytest.mark.parametrize("case", ["in-sample", "held-out", "missing cells"])
@pytest.mark.parametrize(
    "transform", [lambda x: x * 1e-150, lambda x: x * 1e150, lambda x: x + 1e9]
)
def test_results_are_invariant_to_the_unit_and_origin(transform, case):
    assert_same_results(diagnose_case(case), diagnose_case(case, transform))


@pytest.mark.parametrize("unit", [1e-150, 1e150])
@pytest.mark.parametrize("mean", [tn.CP(1), tn.Tucker(1)])
def test_results_are_invariant_to_the_unit_under_a_low_rank_mean(mean, unit):
    x = (
        dense.draw_observations(
            dense.build_centered_parameters(dense.build_ar1(9, 0.5), np.eye(6), np.eye(5)), 1
        )[0]
        + 2
    )
    assert_same_results(*(run_checks(tn.fit(data, None, mean, "ar1")) for data in (x, x * unit)))


@pytest.mark.parametrize("covariance", ["full", "shrunk", "diagonal"])
@pytest.mark.parametrize("case", ["in-sample", "held-out"])
def test_statistics_are_invariant_to_the_units_and_order_of_slices(case, covariance):
    units, baseline = np.array([1e6, 1, 1e-6]), diagnose_case(case, covariance=covariance)
    assert_same_results(
        baseline, diagnose_case(case, lambda x: x * units, covariance), compare_p_values=False
    )
    reordered = diagnose_case(case, lambda x: x[:, [2, 0, 3, 1]], covariance)
    assert_same_results(baseline, reordered, compare_p_values=False)


def test_new_data_is_aligned_by_its_labels():
    x = dense.draw_labeled_data(40)
    fit, new_data = tn.fit(x[:30], "trial"), x[30:]
    shuffled = new_data.isel(channel=[2, 0, 3, 1]).transpose("time", "trial", "channel")
    baseline, actual = run_checks(fit, new_data), run_checks(fit, shuffled)
    assert_same_results(baseline, actual)
    xr.testing.assert_allclose(
        baseline.whitened, actual.whitened.transpose(*x.dims).reindex_like(new_data)
    )


def test_the_result_depends_only_on_the_seed():
    fit = tn.fit(dense.draw_observations(PARAMETERS, 10), 0)
    serial, parallel = (
        tn.diagnose(fit, n_simulations=520, n_jobs=job_count) for job_count in (1, 2)
    )
    assert serial.table.equals(parallel.table)
    assert serial.p_value == parallel.p_value
    assert run_checks(fit, rng=7).table.equals(run_checks(fit, rng=np.random.default_rng(7)).table)
    assert not run_checks(fit, rng=7).table.equals(run_checks(fit, rng=8).table)
