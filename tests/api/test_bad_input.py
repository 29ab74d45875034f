"""Bad input raises one kind of error, which says what is wrong and where."""

import dense
import numpy as np
import pytest

import tensornormal as tn


@pytest.fixture
def x():
    return dense.draw_data(30, (3, 4))


def test_both_errors_are_value_errors():
    assert issubclass(tn.InputError, ValueError)
    assert issubclass(tn.IllPosedError, ValueError)


@pytest.mark.parametrize(
    ("dtype", "cell"),
    [(float, np.inf), (float, -np.inf), (complex, 1j), (object, "n/a")],
)
def test_the_first_bad_cell_is_named(dtype, cell):
    valid_data = dense.draw_labeled_data()
    fit, x = tn.fit(valid_data, "trial"), valid_data.astype(dtype)
    x[7, 2, 3] = x[9, 0, 0] = cell
    for call in lambda x: tn.fit(x, "trial"), fit.score, fit.distribution.logpdf:
        with pytest.raises(tn.InputError, match=r"107.*Pz.*1\.5"):
            call(x)


def test_text_is_rejected_even_if_it_parses_as_numbers():
    with pytest.raises(tn.InputError, match=r"text.*100.*Fz"):
        tn.fit(dense.draw_labeled_data().astype(str), "trial")


@pytest.mark.parametrize("dim", ["trial", "channel"])
def test_an_empty_axis_is_named(dim):
    with pytest.raises(tn.InputError, match=dim):
        tn.fit(dense.draw_labeled_data().isel({dim: slice(0)}), "trial")


@pytest.mark.parametrize("data", [None, "data.nc", 3.0, [], [[1, 2], [3]], {"a": 1}, np.ones(5)])
def test_data_that_is_not_a_stack_of_arrays_is_rejected(data):
    with pytest.raises(tn.InputError):
        tn.fit(data, 0)


def test_a_free_mean_for_one_tensor_suggests_sample_dim(x):
    with pytest.raises(tn.InputError, match="sample_dim"):
        tn.fit(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_dim": 3}, "3"),
        ({"sample_dim": "trial"}, "trial"),
        ({"sample_dim": 0.5}, "0.5"),
        ({"mean": "median"}, "median"),
        ({"mean": None}, "mean"),
        ({"mean": np.zeros((4, 3))}, "mean"),
        ({"mean": np.full((3, 4), np.inf)}, "mean"),
        ({"covariance": "toeplitz"}, "toeplitz"),
        ({"covariance": ["full"]}, "mode"),
        ({"covariance": []}, "mode"),
        ({"covariance": None}, "None"),
        ({"covariance": {2: "full"}}, "2"),
        ({"covariance": {1: "full", -1: "ar1"}}, "mode 1"),
        ({"covariance": "identity", "scale": 0}, "scale"),
        ({"covariance": "identity", "scale": np.nan}, "scale"),
        ({"tol": -1}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"rng": "seed"}, "rng"),
        ({"missing": "NA"}, "missing"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(x, options, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(x, **{"sample_dim": 0, **options})


BAD_FACTORS = {
    "asymmetric": np.triu(dense.build_ar1(4, 0.5)),
    "asymmetric in small units": np.triu(dense.build_ar1(4, 0.5)) * 1e-20,
    "indefinite": dense.build_exchangeable(4, -0.5),
    "negative": np.diag([1, 1, 1, -1e-20]),
    "wrongly sized": np.eye(3),
    "not square": np.ones((4, 3)),
    "zero": np.zeros((4, 4)),
    "infinite": np.diag([1, 1, 1, np.inf]),
    "complex": np.eye(4) * 1j,
}


@pytest.mark.parametrize("defect", BAD_FACTORS)
def test_a_bad_factor_is_rejected_by_its_mode(x, defect):
    factors = [np.eye(3), BAD_FACTORS[defect]]
    with pytest.raises(tn.InputError, match="mode 1"):
        tn.TensorNormal(np.zeros((3, 4)), factors)
    with pytest.raises(tn.InputError, match="mode 1"):
        tn.fit(x, 0, covariance=factors)
    with pytest.raises(tn.InputError, match="channel"):
        tn.fit(dense.draw_labeled_data(), "trial", covariance={"channel": BAD_FACTORS[defect]})


def test_round_off_asymmetry_is_accepted(x):
    parameters = dense.draw_parameters((3, 4))
    parameters.covariances[1][0, 1] *= 1 + 1e-13
    assert tn.TensorNormal(*parameters).logpdf(x) == pytest.approx(
        dense.compute_log_densities(parameters, x)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda distribution: distribution.logpdf(np.zeros((4, 3))),
        lambda distribution: distribution.logpdf(np.zeros(4)),
        lambda distribution: distribution.logpdf(np.zeros((5, 3, 1))),
        lambda distribution: distribution.whiten(np.full((3, 4), np.inf)),
        lambda distribution: distribution.scatter(np.zeros((3, 4)), 2),
        lambda distribution: distribution.sample(-1),
        lambda distribution: distribution.sample(1.5),
        lambda distribution: distribution.dense_covariance("K"),
        lambda distribution: distribution.kl_divergence(
            tn.TensorNormal(*dense.draw_parameters((4, 3)))
        ),
        lambda distribution: distribution.kl_divergence(None),
        lambda distribution: tn.TensorNormal(distribution.mean, distribution.covariances[:1]),
        lambda distribution: tn.TensorNormal(distribution.mean, distribution.covariances, -1),
        lambda distribution: tn.diagnose(distribution),
    ],
)
def test_a_distribution_rejects_bad_arguments(call):
    distribution = tn.TensorNormal(*dense.draw_parameters((3, 4)))
    with pytest.raises(tn.InputError):
        call(distribution)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("code", [-999, -9999, -99.99])
def test_a_likely_missing_value_code_is_rejected_unless_missing_is_empty(code, dtype):
    x = dense.draw_labeled_data().astype(dtype)
    x[7, 2, 3] = code
    with pytest.raises(tn.InputError, match=rf"Pz.*missing={code}.*missing=\[\]"):
        tn.fit(x, "trial")
    fit = tn.fit(x, "trial", missing=[])
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-9 * x.size
    )


def test_a_missing_value_code_is_detected_relative_to_its_slice(x):
    x[:, 0] *= 1e4
    x[3, 0, 1] = -999
    assert tn.fit(x, 0).converged
    x[3, 1, 1] = -999
    with pytest.raises(tn.InputError, match="missing"):
        tn.fit(x, 0)


def test_a_missing_value_code_is_treated_as_data_in_a_small_sample():
    x = np.arange(12.0).reshape(6, 2)
    x[0, 0] = -999
    assert tn.fit(x, 0).residuals[0, 0] == pytest.approx(-999 - x[:, 0].mean())
