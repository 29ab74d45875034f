"""Public data sets, if TENSORNORMAL_DATA names a directory that contains them."""

import dense
import numpy as np
import pytest
from scipy import linalg

import tensornormal as tn


def test_serology(real_data):
    fit = tn.fit(real_data("covid_serology"), "sample")
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-28756.0016, abs=1e-4)


def test_unprocessed_eeg(real_data):
    x = real_data("eeg")
    fit = tn.fit(x, "trial")
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-9 * x.size
    )


def test_average_referenced_eeg_in_float32(real_data):
    x = real_data("eeg")
    x = x - x.mean("channel")
    assert x.dtype == np.float32
    fit = tn.fit(x, "trial")
    reduced = dense.multiply_mode(x.values.astype(float), linalg.null_space(np.ones((1, 64))).T, 0)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(reduced), abs=1e-7 * x.size
    )
    assert any("null" in note.lower() and "channel" in note for note in fit.notes)
    assert np.isfinite(tn.fit(x[:60], "trial").score(x[60:])).all()


def test_weather_in_mixed_units_with_a_constant_cell(real_data):
    fit = tn.fit(real_data("sonnblick").dropna("year"), "year")
    assert fit.log_likelihood == pytest.approx(-20539.6342, abs=1e-4)
    assert any("SP" in note for note in fit.notes)


@pytest.mark.parametrize("covariance", ["auto", "identity"])
def test_amino_acid_scores_correlate_with_the_concentrations(real_data, covariance):
    x = real_data("amino")
    fit = tn.fit(x, mean=tn.CP(3), covariance=covariance)
    concentrations = [x[f"conc_{name}"] for name in ("trp", "tyr", "phe")]
    correlations = np.corrcoef(concentrations, fit.mean_model.factors[0].T)[:3, 3:]
    assert fit.converged
    assert sorted(correlations.argmax(axis=1)) == [0, 1, 2]
    assert correlations.max(axis=1).min() >= 0.99
