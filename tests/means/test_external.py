"""Means that other software fitted."""

from types import SimpleNamespace

import dense
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from tensorly import decomposition, random
from tensorly.decomposition import non_negative_parafac, parafac, tucker
from test_low_rank import draw_noisy_cp

import tensornormal as tn

X = draw_noisy_cp((7, 6, 5))[0]
CP, TUCKER = parafac(X, 2, normalize_factors=True), tucker(X, [3, 2, 2])
# These have the attributes of pyttb's ktensor and ttensor.
KTENSOR = SimpleNamespace(weights=CP.weights, factor_matrices=CP.factors)
TTENSOR = SimpleNamespace(
    core=SimpleNamespace(double=TUCKER.core.copy), factor_matrices=TUCKER.factors
)


def run_norm_check(fit):
    return tn.diagnose(fit, n_simulations=19).table.loc["norm"]


@pytest.mark.parametrize(
    ("external_result", "source", "n_parameters"),
    [
        (CP, CP, 32),
        (tuple(CP), CP, 32),
        ((None, [CP.factors[0] * CP.weights, *CP.factors[1:]]), CP, 32),
        ((CP, [0.3, 0.2]), CP, 32),
        (KTENSOR, CP, 32),
        ((KTENSOR, KTENSOR, {"fit": 0.9}), CP, 32),
        (TUCKER, TUCKER, 38),
        (tuple(TUCKER), TUCKER, 38),
        (TTENSOR, TUCKER, 38),
        (CP.to_tensor(), CP, 0),
    ],
)
def test_the_mean_is_kept_and_the_noise_is_fitted(external_result, source, n_parameters):
    fit, mean = tn.fit(X, mean=tn.External(external_result), covariance="full"), source.to_tensor()
    assert_allclose(fit.fitted, mean, atol=1e-12)
    assert fit.log_likelihood == pytest.approx(dense.run_flip_flop((X - mean)[None])[0], abs=1e-6)
    assert fit.n_parameters == n_parameters + 28 + 21 + 15 - 2


def test_non_negative_cp_keeps_its_constraint_and_its_arrays():
    x = abs(X)
    result = non_negative_parafac(x, 2, n_iter_max=20, random_state=0)
    mean = result.to_tensor()
    fit = tn.fit(x, mean=tn.External(result))
    assert_allclose(result.to_tensor(), mean)
    result.factors[0][:] = 0
    assert_allclose(fit.fitted, mean)


@pytest.mark.parametrize("spec", [tn.CP, tn.Tucker])
def test_a_tensornormal_decomposition_reproduces_its_fit(spec):
    x = xr.DataArray(X, {"a": list("tuvwxyz"), "b": np.arange(6), "c": np.arange(5)})
    fit = tn.fit(x, mean=spec(2), covariance="ar1")
    for external_result in fit.mean_model, fit.mean_model.to_tensorly():
        external_fit = tn.fit(x, mean=tn.External(external_result), covariance="ar1")
        assert external_fit.log_likelihood == pytest.approx(fit.log_likelihood)
        assert external_fit.n_parameters == fit.n_parameters


def test_labeled_arrays_and_factors_are_aligned():
    x = xr.DataArray(X, {"a": list("tuvwxyz"), "b": np.arange(6), "c": np.arange(5)})
    fit = tn.fit(x, mean=tn.CP(2), covariance="identity")
    for external_result in fit.fitted.T, fit.mean_model:
        external_fit = tn.fit(x[::-1], mean=tn.External(external_result), covariance="identity")
        assert_allclose(external_fit.fitted, fit.fitted[::-1])


@pytest.mark.parametrize("axis", [0, 2])
def test_a_decomposition_may_span_the_observations_or_one_of_them(axis):
    fit = tn.fit(X, axis, tn.External(CP), "ar1")
    assert_allclose(fit.fitted, CP.to_tensor(), atol=1e-12)
    average = parafac(X.mean(axis=axis), 1)
    shared = tn.fit(X, axis, tn.External(average), "ar1")
    assert_allclose(shared.distribution.mean, average.to_tensor(), atol=1e-12)
    assert shared.score(X).sum() == pytest.approx(shared.log_likelihood)


@pytest.mark.parametrize("external_result", [CP, CP.to_tensor()])
def test_without_a_refit_the_norm_check_has_no_reference(external_result):
    row = run_norm_check(
        tn.fit(X, mean=tn.External(external_result), covariance="identity", scale=2.0)
    )
    assert row.reference == "none"
    assert np.isnan(row.p_value)
    assert "refit" in row.note


def test_a_refit_calibrates_the_norm_on_data_like_the_original():
    x, refit_inputs = xr.DataArray(X, dims=["a", "b", "c"]), []

    def refit(data):
        refit_inputs.append(data)
        return parafac(data.values, 2, n_iter_max=20)

    row = run_norm_check(tn.fit(x, mean=tn.External(CP, refit), covariance="identity", scale=2.0))
    assert row.reference == "simulated"
    assert row.expected == pytest.approx(X.size - 32, rel=0.1)
    assert len({data.values.tobytes() for data in refit_inputs}) == 19
    assert all(data.sizes == x.sizes for data in refit_inputs)


def test_refits_that_fail_are_counted():
    calls = []

    def refit(data):
        calls.append(None)
        if len(calls) % 4 == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        return parafac(data, 2, n_iter_max=5)

    row = run_norm_check(tn.fit(X, mean=tn.External(CP, refit), covariance="identity", scale=2.0))
    assert row.reference == "simulated"
    assert "fail" in row.note


def test_factors_that_the_decomposition_makes_singular_are_rejected():
    """A truncated SVD leaves a residual of lower rank, which says nothing about the noise."""
    x = draw_noisy_cp((30, 5))[0]
    with pytest.raises(tn.IllPosedError):
        tn.fit(x, mean=tn.External(tucker(x, [2, 2])), covariance=["identity", "full"])


def test_a_decomposition_does_not_narrow_the_support_of_the_default_fit():
    x = draw_noisy_cp((30, 5))[0]
    fit = tn.fit(x, mean=tn.External(tucker(x, [2, 2])))
    assert np.linalg.matrix_rank(fit.distribution.covariances[1]) == 5


@pytest.mark.parametrize(
    "external_result",
    [
        X.T,
        np.full(X.shape, np.inf),
        (CP.weights, CP.factors[:2]),
        (CP.weights, CP.factors[::-1]),
        (np.ones(3), CP.factors),
        (np.ones((2, 2, 2)), TUCKER.factors),
        (None, []),
        CP.factors,
        "cp",
        None,
    ],
)
def test_a_decomposition_that_does_not_match_the_data_is_rejected(external_result):
    with pytest.raises(tn.InputError, match="decomposition"):
        tn.fit(X, mean=tn.External(external_result))


def test_a_refit_must_be_a_function():
    with pytest.raises(tn.InputError, match="refit"):
        tn.fit(X, mean=tn.External(CP, refit=True))


def fit_external_mean(external_result, data=X):
    return tn.fit(data, mean=tn.External(external_result), covariance="identity").fitted


@pytest.mark.parametrize(
    "decompose",
    [
        lambda x: decomposition.parafac2(x, 2, n_iter_max=5, random_state=0),
        lambda x: decomposition.tensor_train(x, [1, 2, 2, 1]),
        lambda x: decomposition.tensor_ring(x, [2, 1, 2, 2]),
        lambda x: decomposition.non_negative_tucker(abs(x), [2, 2, 2], n_iter_max=5),
    ],
    ids=["PARAFAC2", "train", "ring", "non-negative Tucker"],
)
def test_other_tensorly_results_give_their_reconstruction(decompose):
    result = decompose(X)
    for external_result in result, (result, [0.3, 0.2]), (result, np.array([0.3, 0.2])):
        assert_allclose(fit_external_mean(external_result), result.to_tensor(), atol=1e-12)


def test_a_tensor_train_matrix_gives_its_reconstruction():
    x = dense.draw_data(3, (4, 3, 4))
    result = decomposition.tensor_train_matrix(x, [1, 2, 1])
    assert_allclose(fit_external_mean(result, x), result.to_tensor())


@pytest.mark.parametrize("return_errors", [False, True])
def test_a_sparse_part_is_part_of_the_mean(return_errors):
    result = parafac(X, 2, sparsity=6, n_iter_max=5, return_errors=return_errors)
    low_rank, sparse = result[0] if return_errors else result
    fit = tn.fit(X, mean=tn.External(result), covariance="identity")
    assert_allclose(fit.fitted, low_rank.to_tensor() + sparse, atol=1e-12)
    assert fit.n_parameters == 32 + 6 + 1


@pytest.mark.parametrize("modes", [[0], [1, 2], [0, 1, 2]])
def test_partial_tucker_is_rejected_because_its_modes_are_unknown(modes):
    x = dense.draw_data(5, (5, 5))
    with pytest.raises(tn.InputError, match="multi_mode_dot"):
        fit_external_mean(decomposition.partial_tucker(x, [2] * len(modes), modes), x)


@pytest.mark.parametrize(
    "external_result",
    [
        random.random_parafac2([(6, 5)] * 6 + [(4, 5)], 2, random_state=0),
        tuple(random.random_parafac2([(6, 5)] * 7, 2, random_state=0)),
        random.random_tt(X.shape, [1, 2, 2, 1], random_state=0).factors,
        decomposition.partial_tucker(X, [2, 2], [1, 2])[0],
        (X / 2, X / 4),  # the form of robust_pca
        (CP, X[0]),
        decomposition.CP(2),
    ],
)
def test_results_without_a_clear_reconstruction_are_rejected(external_result):
    with pytest.raises(tn.InputError, match="decomposition"):
        fit_external_mean(external_result)


LABELED = xr.DataArray(X, {"a": list("tuvwxyz"), "b": 10 + np.arange(6), "c": list("klmno")})


def label_factors(result):
    """Return the factors as DataFrames, labeled as in TLViz."""
    pairs = zip(result.factors, LABELED.dims, strict=True)
    return [pd.DataFrame(factor, LABELED.indexes[dim]) for factor, dim in pairs]


@pytest.mark.parametrize("result", [CP, TUCKER], ids=["CP", "Tucker"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda factor: factor[::-1],
        lambda factor: factor[::-1].rename_axis(None),
        lambda factor: factor[::-1].assign(site="north").set_index("site", append=True),
        lambda factor: xr.DataArray(factor[::-1]).T,
        lambda factor: factor.to_numpy() if len(factor) == 6 else factor[::-1],
    ],
    ids=["named", "unnamed", "metadata", "transposed", "partly plain"],
)
def test_dataframe_factors_are_aligned(result, transform):
    external_result = result[0], [*map(transform, label_factors(result))]
    assert_allclose(fit_external_mean(external_result, LABELED), result.to_tensor(), atol=1e-12)
    assert_allclose(fit_external_mean(external_result, LABELED.T), result.to_tensor().T, atol=1e-12)


def test_factors_with_unknown_labels_are_rejected():
    first, *others = label_factors(CP)
    with pytest.raises(tn.InputError, match="unknown labels q"):
        fit_external_mean((CP.weights, [first.rename({"t": "q"}), *others]), LABELED)


def test_components_are_matched_by_label():
    first, second, third = label_factors(CP)
    factors = [first, second.iloc[:, ::-1], third]
    actual = fit_external_mean((pd.Series(CP.weights)[::-1], factors), LABELED)
    assert_allclose(actual, CP.to_tensor(), atol=1e-12)
    with pytest.raises(tn.InputError, match="column order"):
        fit_external_mean((CP.weights, factors), LABELED)
    fit = tn.fit(LABELED, mean=tn.Tucker(2), covariance="identity")
    external_result = fit.mean_model.core[::-1].T, list(fit.mean_model.factors)
    assert_allclose(fit_external_mean(external_result, LABELED), fit.fitted)


def test_the_result_of_refit_is_aligned():
    def refit_unlabeled(data):
        return parafac(data.values, 2, n_iter_max=5, random_state=0)

    def refit_labeled(data):
        result = refit_unlabeled(data)
        return result.weights, [factor[::-1] for factor in label_factors(result)][::-1]

    actual, expected = (
        run_norm_check(
            tn.fit(LABELED, mean=tn.External(CP, refit), covariance="identity", scale=2.0)
        )
        for refit in (refit_labeled, refit_unlabeled)
    )
    assert actual.expected == pytest.approx(expected.expected)


def test_pyttb_tensors_are_data():
    pyttb = pytest.importorskip("pyttb")
    tensor = pyttb.tensor(X)
    ktensor = pyttb.ktensor(list(CP.factors), CP.weights)
    sparse = pyttb.tensor(X * (X > 0)).to_sptensor()
    for external_result, values in (tensor, X), (ktensor, CP.to_tensor()), (sparse, X * (X > 0)):
        assert_allclose(
            tn.fit(external_result, mean="zero", covariance="identity").residuals, values
        )
    fit = tn.fit(X, 0)
    assert_allclose(fit.score([*map(pyttb.tensor, X)]), fit.score(X))


def test_pyttb_results_give_their_reconstruction():
    pyttb = pytest.importorskip("pyttb")
    tensor = pyttb.tensor(X)
    for result in (
        pyttb.cp_als(tensor, 2, maxiters=3, init="nvecs", printitn=0),
        pyttb.tucker_als(tensor, [2, 2, 2], maxiters=3, init="nvecs", printitn=0),
    ):
        assert_allclose(fit_external_mean(result), result[0].double(), atol=1e-12)
    total = pyttb.sumtensor([result[0], pyttb.tensor(X / 10)])
    assert_allclose(fit_external_mean(total), result[0].double() + X / 10, atol=1e-12)
