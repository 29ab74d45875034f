"""Bring the JSON record of a saved fit from an earlier format version to the current one."""

from typing import Any

# What version 2 added, with the values that describe a fit of version 1.
FIT_DEFAULTS: dict[str, Any] = {
    "selected_modes": [],
    "clusters": None,
    "errors": None,
    "statistics": None,
}
MODEL_DEFAULTS = {"excluded_observations": {"kind": "tuple", "items": []}, "mean_covariance": None}
MEAN_DEFAULTS_BY_KIND: dict[str, dict[str, Any]] = {
    "regression": {"covariates": []},
    "external": {"factorization": None},
}


def migrate_version_1(record: dict[str, Any]) -> dict[str, Any]:
    mean = record["model"]["mean"]
    mean = MEAN_DEFAULTS_BY_KIND.get(mean["kind"], {}) | mean
    return FIT_DEFAULTS | record | {"model": MODEL_DEFAULTS | record["model"] | {"mean": mean}}


# The first entry converts version 1 to version 2, and so on.
MIGRATIONS = [migrate_version_1]
