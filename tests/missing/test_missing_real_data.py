"""Public data sets with missing cells."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_missing_density import compute_reference, mask_cells

import tensornormal as tn


def test_sugar_lacks_the_same_cells_in_every_sample(real_data):
    x = real_data("sugar")
    fit = tn.fit(x, "sample", covariance="full")
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-112693.6361, abs=1e-3)
    assert fit.n_parameters == 53 * 7 - 16 + 53 * 54 // 2 + 7 * 8 // 2 - 1
    assert_array_equal(np.isnan(fit.impute().mean), np.isnan(x))


def test_incomplete_years_improve_the_sonnblick_fit(real_data):
    x = real_data("sonnblick")
    fit, complete = tn.fit(x, "year"), tn.fit(x.dropna("year"), "year")
    expected = compute_reference(dense.get_parameters(fit.distribution), x.fillna(np.nan).values)
    assert fit.converged
    assert_allclose(fit.log_likelihood, expected.logpdf.sum(), rtol=1e-9)
    assert fit.log_likelihood > complete.score(x).sum()
    assert_allclose(fit.impute().mean, expected.mean, atol=1e-6)


def test_il2_has_its_missing_blocks_filled(real_data):
    x = real_data("il2")
    fit = tn.fit(x, mean=tn.CP(3, nonnegative=True))  # unconstrained components diverge
    assert fit.converged
    assert_array_equal(np.isnan(fit.residuals), np.isnan(x))
    assert np.isfinite(fit.impute().mean).all()
    assert_allclose(fit.score(x), fit.log_likelihood, rtol=1e-9)


def test_dorrit_scores_correlate_with_the_concentrations(real_data):
    x = real_data("dorrit")
    x = x.isel(sample=~x.owner_excluded.values.astype(bool))
    fit = tn.fit(x, mean=tn.CP(4))
    truth = [x[f"conc_{name}"] for name in ("hydroquinone", "trp", "phe", "dopa")]
    correlations = np.corrcoef(truth, fit.mean_model.factors[0].T)[:4, 4:]
    assert fit.converged
    assert sorted(correlations.argmax(axis=1)) == [0, 1, 2, 3]
    assert correlations.max(axis=1).min() >= 0.96


def test_masked_cells_of_beijing_air_are_recovered(real_data):
    truth = np.log(real_data("beijing_air"))
    x = truth.copy(data=mask_cells(truth.values, 0.02))
    fit = tn.fit(x, "day")
    errors = (fit.impute().mean - truth).where(x.isnull())
    assert fit.converged
    assert np.sqrt((errors**2).mean()) <= 0.22
