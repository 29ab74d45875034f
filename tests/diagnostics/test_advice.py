"""Findings suggest only remedies that are safe for the checked model."""

import re

import dense
import numpy as np
import pytest

import tensornormal as tn

UNSAFE_FOR_COMPONENTS = re.compile(r'logarithm|transformation|stacked|"full"|"shrunk"|Try a higher')


def list_findings(fit):
    return tn.diagnose(fit, n_simulations=39, n_jobs=1).findings


@pytest.mark.parametrize("covariance", ["identity", "auto"])
def test_low_rank_mean_gets_no_advice_that_breaks_its_form(covariance):
    rng = np.random.default_rng(0)
    signal = np.einsum("ir,jr,kr->ijk", *(rng.uniform(size=(size, 3)) for size in (5, 30, 8)))
    data = signal * (1 + 0.03 * rng.standard_t(2, signal.shape))
    text = " ".join(list_findings(tn.fit(data, None, tn.CP(2), covariance)))
    assert "tails are heavy" in text
    assert not UNSAFE_FOR_COMPONENTS.search(text)


def test_linear_mean_may_be_transformed():
    data = np.exp(np.random.default_rng(0).normal(size=(30, 4, 5)))
    assert "logarithm" in " ".join(list_findings(tn.fit(data, 0)))


@pytest.mark.parametrize(("count", "expected"), [(4, ["shrunk"]), (30, ["full", "shrunk"])])
def test_suggested_structures_can_be_fitted(count, expected):
    parameters = dense.build_centered_parameters(dense.build_ar1(20, 0.9), np.eye(3))
    data = dense.draw_observations(parameters, count)
    findings = list_findings(tn.fit(data, 0, covariance="identity"))
    finding = next(text for text in findings if "factor of mode 0 does not fit" in text)
    assert re.findall(r'"(\w+)"', finding) == expected
    for name in expected:
        assert tn.fit(data, 0, covariance=[name, "identity"]).converged


def test_declared_clusters_are_summarized_and_not_advised_again():
    rng, subjects = np.random.default_rng(0), np.arange(40) // 4
    data = rng.standard_normal((10, 4, 3))[subjects] + rng.standard_normal((40, 4, 3))
    fit = tn.fit(data, 0, clusters=subjects)
    assert "clusters 10" in " ".join(str(fit).split())
    findings = tn.diagnose(fit, n_simulations=39).record.faults
    finding = next(text for text, name in findings.items() if name == "serial")
    assert "allow for dependence within the declared clusters" in finding
    assert "clusters=" not in finding
