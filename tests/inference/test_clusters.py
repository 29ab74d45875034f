"""Clusters of dependent observations."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensornormal as tn


def create_trials():
    values = np.random.default_rng(0).normal(size=(6, 3, 2))
    coords = {"trial": list("uvwxyz"), "subject": ("trial", list("bbaacc"))}
    return xr.DataArray(values, dims=("trial", "channel", "time"), coords=coords)


def test_clusters_are_read_from_a_coordinate_or_aligned_by_label():
    data = create_trials()
    permuted_labels = pd.Series(list("bbaacc"), index=list("uvwxyz")).iloc[[5, 0, 3, 2, 1, 4]]
    for clusters in ("subject", list("bbaacc"), permuted_labels):
        fit = tn.fit(data, "trial", clusters=clusters)
        assert fit.record.cluster_indices.tolist() == [0, 0, 1, 1, 2, 2]
    assert tn.fit(data, "trial").record.cluster_indices is None


@pytest.mark.parametrize("include_data", [True, False])
def test_clusters_are_saved(tmp_path, include_data):
    tn.fit(create_trials(), "trial", clusters="subject").save(tmp_path / "fit", include_data)
    assert tn.load(tmp_path / "fit").record.cluster_indices.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("sample_dim", "clusters", "message"),
    [
        (None, "subject", "one tensor"),
        ("trial", "patient", "no coordinate 'patient'"),
        ("trial", [1] * 6, "At least 2 clusters"),
        ("trial", [1, 2], "cluster labels have 2 rows"),
        ("trial", [1, 1, 2, 2, None, 3], "no cluster label"),
    ],
)
def test_invalid_clusters_are_rejected(sample_dim, clusters, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(create_trials(), sample_dim, mean="zero", clusters=clusters)


def test_compare_gives_no_p_value_for_clustered_observations():
    data = create_trials()
    fits = {
        "free": tn.fit(data, "trial", covariance="identity"),
        "groups": tn.fit(data, "trial", tn.Groups("subject"), "identity", clusters="subject"),
    }
    row = tn.compare(fits).loc["groups"]
    assert row.tested_against == "free"
    assert row.lr_statistic > 0
    assert np.isnan(row.p_value)


def test_the_serial_finding_names_the_option():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(40, 4, 3)) + rng.normal(size=(10, 4, 3)).repeat(4, axis=0)
    assert "clusters=" in str(tn.diagnose(tn.fit(data, 0), n_simulations=199))
