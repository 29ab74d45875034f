"""Text covariates of a regression are categories."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import tensornormal as tn

RNG = np.random.default_rng(0)
SITES, AGES = np.tile(["north", "east", "west"], 8), RNG.uniform(20, 80, 24)
DATA = xr.DataArray(
    RNG.standard_normal((24, 3, 4)),
    {"site": ("trial", SITES), "age": ("trial", AGES)},
    ("trial", "channel", "time"),
)
TABLE = pd.DataFrame({"site": SITES, "age": AGES})


@pytest.mark.parametrize(
    ("covariates", "terms"),
    [
        (["site", "age"], ["site[north]", "site[west]", "age"]),
        (TABLE, ["site[north]", "site[west]", "age"]),
        (TABLE.astype({"site": "category"}), ["site[north]", "site[west]", "age"]),
        (TABLE.to_numpy().tolist(), ["x0[north]", "x0[west]", "x1"]),
    ],
)
def test_categories_equal_indicator_columns(covariates, terms):
    result = tn.fit(DATA, "trial", tn.Regression(covariates)).mean_model
    design = np.c_[np.ones(24), SITES == "north", SITES == "west", AGES]
    assert result.terms == ["intercept", *terms]
    expected = np.linalg.lstsq(design, DATA.values.reshape(24, -1))[0]
    assert_allclose(result.coefficients.values.reshape(4, -1), expected)


@pytest.mark.parametrize("labels", [SITES, SITES.tolist(), SITES.astype("S"), SITES.astype("T")])
def test_one_text_covariate_equals_groups(labels):
    fit = tn.fit(DATA, "trial", tn.Regression(labels))
    assert_allclose(fit.fitted, tn.fit(DATA, "trial", tn.Groups("site")).fitted)


@pytest.mark.parametrize("include_data", [True, False])
def test_a_loaded_fit_encodes_new_data_that_lacks_some_categories(tmp_path, include_data):
    fit = tn.fit(DATA, "trial", tn.Regression(["site", "age"]))
    fit.save(tmp_path / "fit.tnfit", data=include_data)
    loaded, expected = tn.load(tmp_path / "fit.tnfit"), fit.score(DATA)
    assert_allclose(loaded.score(DATA[2::3]), expected[2::3])
    assert_allclose(loaded.score(DATA[2]), expected[2])
    assert_allclose(loaded.score(DATA.values[:2], TABLE[["age", "site"]][:2]), expected[:2])
    assert_allclose(loaded.score(DATA.values[0], ["north", AGES[0]]), expected[0])


@pytest.mark.parametrize(
    ("new_table", "message"),
    [
        (TABLE.replace("west", "south"), "'site' has no category 'south'.*'east', 'north', 'west'"),
        (TABLE.assign(site=1.0), "'site' has no category 1.0"),
        (TABLE.assign(age="old"), "'age' is numeric in the fit"),
        (TABLE.replace("west", None), "'site' has text.*observation 2"),
    ],
)
def test_incompatible_new_covariates_are_rejected(new_table, message):
    fit = tn.fit(DATA.values, 0, tn.Regression(TABLE))
    with pytest.raises(tn.InputError, match=message):
        fit.score(DATA.values, new_table)
