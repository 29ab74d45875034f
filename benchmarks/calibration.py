"""The level and the power of the checks. Model i of every row has seed i."""

import warnings

import numpy as np
from joblib import Parallel, delayed

import tensornormal as tn

from .harness import print_header, print_row
from .scenarios import MISSPECIFIED_MODELS, TRUE_MODELS

TRUE_COUNT, MISSPECIFIED_COUNT, SIMULATION_COUNT, LEVEL = 400, 100, 99, 0.05


def compute_p_values(scenario, seed, include_naive=False):
    """Return the p-value of each check and of the verdict, and optionally the textbook one."""
    rng = np.random.default_rng([seed, len(scenario.name)])
    with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
        model, new_data, options = scenario.build_case(rng)
    checks = tn.diagnose(model, new_data, SIMULATION_COUNT, rng, n_jobs=1, **options)
    p_values = checks.table.p_value.to_dict() | {"verdict": checks.p_value}
    if include_naive:
        p_values["naive"] = scenario.compute_naive_p_value(model, new_data, checks)
    return p_values


def simulate_rejections(scenario, model_count, n_jobs, include_naive=False):
    """Return for each check whether it rejects each model, omitting models where it is NaN."""
    runs = Parallel(n_jobs)(
        delayed(compute_p_values)(scenario, seed, include_naive) for seed in range(model_count)
    )
    columns = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    return {name: values[~np.isnan(values)] <= LEVEL for name, values in columns.items()}


def format_rate(rejections):
    return f"{np.mean(rejections):.1%}" if len(rejections) else "-"


def print_levels(scenarios=TRUE_MODELS, model_count=TRUE_COUNT, n_jobs=-1):
    print_header("True models rejected", "data and model", "verdict", "worst check", "textbook χ²")
    pooled = {}
    for scenario in scenarios:
        rejections_by_check = simulate_rejections(scenario, model_count, n_jobs, include_naive=True)
        for name, rejections in rejections_by_check.items():
            pooled.setdefault(name, []).extend(rejections)
        checks = [
            name
            for name in rejections_by_check
            if name not in ("verdict", "naive") and len(rejections_by_check[name])
        ]
        worst_check = max(checks, key=lambda name: rejections_by_check[name].mean())
        cells = (
            format_rate(rejections_by_check["verdict"]),
            f"{format_rate(rejections_by_check[worst_check])} (`{worst_check}`)",
        )
        print_row(scenario.name, *cells, format_rate(rejections_by_check["naive"]))
    print_header("Over the whole grid", "check", "models", "rejected")
    for name, rejections in pooled.items():
        if name != "naive":
            print_row(
                name if name == "verdict" else f"`{name}`", len(rejections), format_rate(rejections)
            )


def print_power():
    print_header(
        "Misspecified models rejected",
        "misspecification",
        "check",
        "by that check",
        "by the verdict",
    )
    for scenario, check in MISSPECIFIED_MODELS:
        rejections_by_check = simulate_rejections(scenario, MISSPECIFIED_COUNT, -1)
        print_row(
            scenario.name,
            f"`{check}`",
            format_rate(rejections_by_check[check]),
            format_rate(rejections_by_check["verdict"]),
        )


def main():
    print_levels()
    print_power()
