"""Fits to data with missing cells maximize the dense likelihood of the observed cells."""

import dense
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from test_missing_density import (
    compute_gradient,
    compute_reference,
    contract_other_modes,
    mask_cells,
)

import tensornormal as tn
from tensornormal.cli import main

OBSERVATION_COUNT, SHAPE = 24, (3, 4)
RNG = np.random.default_rng(7)
GROUPS, COVARIATE = np.arange(OBSERVATION_COUNT) % 2, RNG.standard_normal(OBSERVATION_COUNT)
DESIGN, KNOWN_MEAN = RNG.standard_normal((OBSERVATION_COUNT, *SHAPE, 2)), RNG.standard_normal(SHAPE)
CELL_DESIGN = np.eye(12).reshape(*SHAPE, 12)


def build_cellwise_design(*columns):
    return np.concat([np.multiply.outer(column, CELL_DESIGN) for column in columns], axis=-1)


# Each mean, with its known part and its design.
MEANS = {
    "free": ("free", 0, CELL_DESIGN),
    "zero": ("zero", 0, CELL_DESIGN[..., :0]),
    "constant": ("constant", 0, np.ones((*SHAPE, 1))),
    "known": (KNOWN_MEAN, KNOWN_MEAN, CELL_DESIGN[..., :0]),
    "external": (tn.External(KNOWN_MEAN), KNOWN_MEAN, CELL_DESIGN[..., :0]),
    "shared design": (tn.Linear(DESIGN[0]), 0, DESIGN[0]),
    "design": (tn.Linear(DESIGN), 0, DESIGN),
    "additive": (
        tn.Additive(),
        0,
        np.dstack([np.eye(3)[:, None].repeat(4, 1), [np.eye(4)[:, 1:]] * 3]),
    ),
    "groups": (tn.Groups(GROUPS), 0, build_cellwise_design(GROUPS, 1 - GROUPS)),
    "regression": (
        tn.Regression(COVARIATE),
        0,
        build_cellwise_design(np.ones(OBSERVATION_COUNT), COVARIATE),
    ),
}


def maximize_likelihood(x, structures, design, scale=None):
    """Return the largest observed-cell log-likelihood that a general-purpose optimizer finds."""
    shape, observed_mask = x.shape[1:], ~np.isnan(dense.flatten_observations(x))
    design = np.broadcast_to(design, (*x.shape, design.shape[-1]))
    columns = np.stack(
        [
            *map(dense.flatten_observations, np.moveaxis(design, -1, 0)),
            dense.flatten_observations(x),
        ],
        axis=-1,
    )
    columns = np.where(observed_mask[..., None], columns, 0)
    counts = list(map(dense.count_parameters, structures, shape, strict=True))

    def compute_loss(vector):
        segments = np.split(vector, np.cumsum(counts))
        matrix = dense.compute_kronecker_product(
            list(map(dense.build_factor, structures, shape, segments[:-1], strict=True))
        )
        roots = np.linalg.cholesky(
            np.where(observed_mask[:, None] & observed_mask[..., None], matrix, np.eye(12))
        )
        whitened = np.linalg.solve(roots, columns).reshape(x.size, -1)
        residual = (
            whitened[:, -1]
            - whitened[:, :-1] @ np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[0]
        )
        mean_square = residual @ residual / observed_mask.sum()
        log_det = 2 * np.log(roots.diagonal(0, 1, 2)).sum() / observed_mask.sum()
        variance = scale or mean_square
        return (dense.LOG_2PI + log_det + np.log(variance) + mean_square / variance) / 2

    return (
        -observed_mask.sum()
        * optimize.minimize(compute_loss, np.zeros(sum(counts) + 1), tol=1e-6).fun
    )


def draw_incomplete_data(missing_fraction=0.25):
    return mask_cells(dense.draw_data(OBSERVATION_COUNT, SHAPE, condition=5), missing_fraction)


@pytest.mark.parametrize("name", MEANS)
def test_every_linear_mean_reaches_the_maximum(name):
    (mean, known, design), x = MEANS[name], draw_incomplete_data()
    fit = tn.fit(x, 0, mean, ["full", "ar1"])
    assert fit.converged
    assert_allclose(
        fit.log_likelihood, maximize_likelihood(x - known, ["full", "ar1"], design), atol=1e-5
    )
    assert fit.n_parameters == design.shape[-1] + 7
    assert_array_equal(np.isnan(fit.residuals), np.isnan(x))
    noise = dense.get_parameters(fit.distribution)._replace(mean=np.zeros(SHAPE))
    expected = compute_reference(noise, x - fit.fitted)
    assert_allclose(fit.log_likelihood, expected.logpdf.sum(), rtol=1e-10)
    assert_allclose(fit.impute().mean, fit.fitted + expected.mean, atol=1e-8)
    assert_allclose(fit.distribution.condition(x).std, expected.std, atol=1e-8)
    assert_array_equal(fit.impute().std > 0, np.isnan(x))
    assert_allclose(
        fit.bic, fit.n_parameters * np.log(np.isfinite(x).sum()) - 2 * fit.log_likelihood
    )


@pytest.mark.parametrize(
    ("structures", "missing_fraction", "scale"),
    [
        (["full", "full"], 0.01, None),
        (["full", "full"], 0.4, None),
        (["diagonal", "full"], 0.3, None),
        (["diagonal", "diagonal"], 0.3, None),
        (["exchangeable", "diagonal"], 0.3, None),
        (["ar1", "exchangeable"], 0.7, None),
        (["identity", "ar1"], 0.7, None),
        (["identity", "identity"], 0.3, None),
        ([dense.build_ar1(3, 0.4), "full"], 0.3, None),
        (["ar1", "exchangeable"], 0.3, 3.0),
        ([dense.build_ar1(3, 0.4), dense.build_ar1(4, -0.7)], 0.3, 3.0),
    ],
)
def test_every_structure_reaches_the_maximum(structures, missing_fraction, scale):
    x = draw_incomplete_data(missing_fraction)
    fit = tn.fit(x, 0, covariance=structures, scale=scale)
    assert fit.converged
    assert_allclose(
        fit.log_likelihood, maximize_likelihood(x, structures, CELL_DESIGN, scale), atol=1e-5
    )
    assert_allclose(fit.score(x).sum(), fit.log_likelihood, rtol=1e-10)


def test_shrunk_factors_lie_between_diagonal_and_full_ones():
    fits = [
        tn.fit(draw_incomplete_data(), 0, covariance=kind)
        for kind in ("diagonal", "shrunk", "full")
    ]
    assert fits[0].log_likelihood < fits[1].log_likelihood < fits[2].log_likelihood
    expected = compute_reference(
        dense.get_parameters(fits[1].distribution), draw_incomplete_data()
    ).logpdf.sum()
    assert_allclose(fits[1].log_likelihood, expected, rtol=1e-10)


@pytest.mark.parametrize("covariance", ["identity", "ar1", ["diagonal", "identity", "ar1"]])
@pytest.mark.parametrize("mean", [tn.CP(2), tn.Tucker((2, 2, 2))])
def test_a_low_rank_fit_is_stationary(mean, covariance):
    rng, shape = np.random.default_rng(0), (6, 7, 8)
    signal = 4 * np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, 2)) for size in shape))
    x = mask_cells(
        dense.draw_observations(
            dense.Parameters(signal, [dense.build_ar1(size, 0.5) for size in shape], 1), 1
        ),
        0.25,
    )
    fit = tn.fit(x[0], mean=mean, covariance=covariance)
    parameters = dense.get_parameters(fit.distribution)
    mean_gradient, covariance_gradient = compute_gradient(parameters, x)
    assert fit.converged
    assert_allclose(fit.log_likelihood, compute_reference(parameters, x).logpdf[0], rtol=1e-10)
    assert np.sqrt(np.mean((fit.fitted - signal) ** 2)) < 0.8
    assert abs((covariance_gradient * dense.build_covariance(parameters)).sum()) < 0.02
    for mode, size in enumerate(shape):
        row_basis = np.linalg.svd(
            dense.unfold_mode(parameters.mean[None], mode), full_matrices=False
        ).Vh[:2]
        assert abs(dense.unfold_mode(mean_gradient[None], mode) @ row_basis.T).max() < 0.01
        if covariance == "ar1":
            rho = parameters.covariances[mode][0, 1]
            derivative = (
                dense.build_ar1(size, rho + 1e-6) - dense.build_ar1(size, rho - 1e-6)
            ) / 2e-6
            assert (
                abs(
                    (
                        contract_other_modes(covariance_gradient, parameters.covariances, mode)
                        * derivative
                    ).sum()
                )
                < 0.05
            )


def test_a_noisy_slice_is_downweighted_as_in_generalized_least_squares():
    noise = dense.draw_observations(
        dense.build_centered_parameters(np.diag([1, 100, 1]), np.eye(4)), OBSERVATION_COUNT
    )
    x = mask_cells(DESIGN @ [1, -2] + noise, 0.3)
    fit, observed_mask = tn.fit(x, 0, tn.Linear(DESIGN), ["diagonal", "identity"]), ~np.isnan(x)
    deviations = fit.distribution.covariances[0].diagonal()[:, None] ** 0.5
    expected = np.linalg.lstsq(
        (DESIGN / deviations[..., None])[observed_mask], (x / deviations)[observed_mask]
    )[0]
    assert 8 < deviations[1, 0] / deviations[0, 0] < 13
    assert_allclose(fit.mean_model.coefficients, expected, atol=1e-4)


@pytest.mark.parametrize("structure", ["full", "ar1"])
def test_correlations_are_unbiased_and_intervals_cover(structure):
    truth = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(4, 0.7), dense.build_ar1(5, 0.7)), 1000
    )
    x = mask_cells(truth, 0.3)
    fit, missing_mask = tn.fit(x, 0, covariance=structure), np.isnan(x)
    for matrix in fit.distribution.covariances:
        assert matrix.diagonal(1).mean() == pytest.approx(0.7, abs=0.015)
    conditional = fit.impute()
    assert (
        0.93 < (abs(truth - conditional.mean) < 1.96 * conditional.std)[missing_mask].mean() < 0.97
    )


def test_auto_finds_the_structure_of_one_tensor_with_missing_cells():
    parameters = dense.build_centered_parameters(
        dense.build_ar1(12, 0.7), np.diag(np.geomspace(1, 30, 8)), np.eye(6)
    )
    x = mask_cells(dense.draw_observations(parameters, 1)[0], 0.4)
    expected = tn.fit(x, mean="zero", covariance=["ar1", "diagonal", "identity"])
    assert_allclose(tn.fit(x, mean="zero").bic, expected.bic, atol=1e-4)


@pytest.mark.parametrize("missing_fraction", [0.5, 0.8])
def test_auto_does_not_lose_a_correlation_when_most_cells_are_missing(missing_fraction):
    parameters = dense.build_centered_parameters(
        dense.build_ar1(30, 0.8), np.eye(10), dense.build_ar1(8, 0.6)
    )
    x = mask_cells(dense.draw_observations(parameters, 1)[0], missing_fraction, seed=1)
    expected = tn.fit(x, mean="zero", covariance=["ar1", "identity", "ar1"])
    assert tn.fit(x, mean="zero").bic < expected.bic + 1e-3


@pytest.mark.parametrize(
    ("shape", "missing_fraction", "seed"), [((15, 14, 13), 0.9, 2), ((30,) * 3, 0.95, 0)]
)
def test_a_cp_fit_to_few_cells_is_no_worse_than_the_truth(shape, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    signal = np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, 3)) + 1 for size in shape))
    x = mask_cells(signal + 0.3 * rng.standard_normal(shape), missing_fraction, seed + 9)
    fit = tn.fit(x, mean=tn.CP(3), covariance="identity")
    assert np.nanmean(fit.residuals**2) < np.nanmean((x - signal) ** 2)


@pytest.mark.parametrize("fill_value", [0.0, -999.0, np.nan, 1e300])
@pytest.mark.parametrize("options", [{"sample_dim": 0}, {"mean": tn.CP(1), "covariance": "ar1"}])
def test_nan_masks_and_codes_give_identical_fits(options, fill_value):
    x = draw_incomplete_data(0.2)
    coded, expected = np.nan_to_num(x, nan=fill_value), tn.fit(x, **options)
    coded.flags.writeable = False
    masked = np.ma.array(coded, mask=np.isnan(x))
    for data, extra in (masked, {}), (coded, {"missing": fill_value}):
        fit = tn.fit(data, **options, **extra)
        assert fit.log_likelihood == expected.log_likelihood
        assert_array_equal(fit.residuals, expected.residuals)
        assert_array_equal(fit.impute().mean, expected.impute().mean)
        assert_array_equal(fit.score(data), expected.score(x))


@pytest.mark.parametrize("mean", ["free", "constant", tn.CP(1)])
def test_the_signaling_nan_that_r_writes_is_a_missing_cell(mean):
    x = draw_incomplete_data()
    signaling = x.copy()
    signaling.view(np.uint64)[np.isnan(x)] = 0x7FF00000000007A2
    fit, expected = tn.fit(signaling, 0, mean), tn.fit(x, 0, mean)
    assert fit.log_likelihood == expected.log_likelihood
    assert_array_equal(fit.residuals, expected.residuals)
    assert_array_equal(fit.impute().mean, expected.impute().mean)


def test_the_least_squares_error_is_that_of_the_observed_cells():
    x = draw_incomplete_data(0.2)
    fit = tn.fit(x, mean=tn.CP(1), covariance="identity")
    assert_allclose(fit.distribution.scale, np.nanmean((x - fit.fitted) ** 2), rtol=1e-9)


def test_an_undeclared_code_is_rejected_in_data_with_missing_cells():
    x = draw_incomplete_data()
    x[3, 1, 2] = -999
    with pytest.raises(tn.InputError, match="missing="):
        tn.fit(x, 0)


@pytest.mark.parametrize(
    ("unit", "offset"), [(1e-150, 0), (1e150, 0), (1, 1e9), (np.geomspace(1e-6, 1e6, 4), 0)]
)
def test_the_fit_is_invariant_to_units_and_offset(unit, offset):
    x = draw_incomplete_data()
    fit, expected = tn.fit(x * unit + offset, 0), tn.fit(x, 0)
    jacobian = (np.isfinite(x) * np.log(unit)).sum()
    assert_allclose(fit.log_likelihood + jacobian, expected.log_likelihood, atol=1e-4)
    assert_allclose((fit.impute().mean - offset) / unit, expected.impute().mean, atol=2e-3)


def test_imputation_preserves_labels():
    x = dense.draw_labeled_data()
    x = x.copy(data=mask_cells(x.values, 0.2))
    transposed = x.transpose("time", "trial", "channel")
    conditional, unlabeled = tn.fit(transposed, "trial").impute(), tn.fit(x.values, 0).impute()
    for actual, values in (conditional.mean, unlabeled.mean), (conditional.std, unlabeled.std):
        xr.testing.assert_allclose(
            actual, x.copy(data=values).transpose(*transposed.dims), atol=1e-3
        )
    assert conditional.sample(3, rng=0).dims == ("draw", *transposed.dims)


@pytest.mark.parametrize(("code", "option"), [(np.nan, ""), (-999, "--missing -999")])
def test_the_command_accepts_missing_cells(tmp_path, monkeypatch, code, option):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.nan_to_num(x := draw_incomplete_data(0.1), nan=code))
    command_line = f"report x.npy --sample-dim 0 {option}"
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0
    assert f"{tn.fit(x, 0).log_likelihood:.4f}" in result.stdout
    assert f"Missing cells: {np.isnan(x).sum()} of" in result.stdout
