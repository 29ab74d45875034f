"""Compare the t family with the normal family."""

from itertools import product

import numpy as np

import tensornormal as tn

from .harness import build_ar1, load_real_data, print_header, print_row

REPLICATE_COUNT = 400
# For the slower and the secondary rows.
REDUCED_REPLICATE_COUNT = 50
# Each data set gives an interval for both of its modes.
INTERVAL_REPLICATE_COUNT = REPLICATE_COUNT // 2
OUTLIER_TYPES = (
    "white noise, s.d. 10",
    "white noise, s.d. 2",
    "white noise, s.d. 0.5",
    "one shared offset, s.d. 5",
)


def compute_factor_error(fit, factors):
    pairs = zip(fit.distribution.covariances, factors, strict=True)
    return np.mean(
        [np.linalg.norm(estimate - truth) / np.linalg.norm(truth) for estimate, truth in pairs]
    )


def add_outliers(clean, outlier_type, rng):
    """Return a copy of `clean` with extra noise in its first tenth."""
    data, count = clean.copy(), len(clean) // 10
    size = clean.shape[1:] if "shared" in outlier_type else data[:count].shape
    data[:count] += rng.normal(0, float(outlier_type.split()[-1]), size)
    return data


def benchmark_outliers():
    print_header(
        "Factor error with 10% outlying observations",
        *("Data", "Outlier type", "Data sets", "Normal, clean data", "Normal", "t"),
        "t over clean",
    )
    for (n, shape), outlier_type in product([(2000, (6, 5)), (100, (10, 8, 6))], OUTLIER_TYPES):
        factors = [build_ar1(size, 0.7) for size in shape]
        distribution, errors = tn.TensorNormal(np.zeros(shape), factors), []
        is_main_row = (n, outlier_type) == (2000, OUTLIER_TYPES[0])
        replicate_count = REPLICATE_COUNT if is_main_row else REDUCED_REPLICATE_COUNT
        for rng in map(np.random.default_rng, range(replicate_count)):
            clean = distribution.sample(n, rng)
            data = add_outliers(clean, outlier_type, rng)
            fits = tn.fit(clean, 0), tn.fit(data, 0), tn.fit(data, 0, family="t", tol=1e-7)
            errors.append([compute_factor_error(fit, factors) for fit in fits])
        means = np.mean(errors, axis=0)
        print_row(
            *(" x ".join(map(str, (n, *shape))), outlier_type, replicate_count),
            *(f"{error:.3f}" for error in means),
            f"{means[2] / means[0]:.2f}",
        )


def benchmark_rho_intervals():
    print_header(
        "rho = 0.7 with 10% outlying observations, 2000 x 6 x 5",
        *("Outlier type", "Mean estimate", "Coverage of 95% intervals"),
    )
    distribution = tn.TensorNormal(np.zeros((6, 5)), [build_ar1(6, 0.7), build_ar1(5, 0.7)])
    outlier_type, rows = OUTLIER_TYPES[0], []
    for rng in map(np.random.default_rng, range(INTERVAL_REPLICATE_COUNT)):
        data = add_outliers(distribution.sample(2000, rng), outlier_type, rng)
        fit = tn.fit(data, 0, covariance="ar1", family="t", tol=1e-6)
        table = fit.confidence_intervals(n_simulations=9, rng=rng, n_jobs=1)
        rows += table.query("parameter == 'rho'")[["estimate", "lower", "upper"]].values.tolist()
    estimates, lower, upper = np.transpose(rows)
    coverage = np.mean((lower < 0.7) & (upper > 0.7))
    print_row(outlier_type, f"{estimates.mean():.4f}", f"{coverage:.1%}")


def benchmark_false_exclusions():
    print_header(
        f"Fits that exclude an observation, of {REPLICATE_COUNT} to data from the model",
        *("Data", "Normal", "df = 5", "df = 2"),
    )
    mean, factors = np.zeros((6, 5)), [build_ar1(6, 0.7), build_ar1(5, 0.7)]
    distributions = (
        tn.TensorNormal(mean, factors),
        *(tn.TensorT(mean, factors, df=df) for df in (5, 2)),
    )
    for n in 50, 200:
        counts = (
            sum(
                bool(
                    tn.fit(
                        distribution.sample(n, seed), 0, family="t", tol=1e-5
                    ).record.model.excluded_observations
                )
                for seed in range(REPLICATE_COUNT)
            )
            for distribution in distributions
        )
        print_row(f"{n} x 6 x 5", *counts)


def load_replicated_data_sets():
    for name in "covid_serology", "sugar", "sonnblick":
        yield name, load_real_data(name).values
    wind = load_real_data("irish_wind").values
    yield "irish_wind, in weeks", wind[: len(wind) // 7 * 7].reshape(-1, 7, wind.shape[1])
    yield "eeg", load_real_data("eeg").values
    yield "beijing_air, logs", np.log(load_real_data("beijing_air").values)


def benchmark_held_out_scores():
    print_header(
        "Held-out log-likelihood per cell",
        *("Data", "Shape", "Normal", "t", "df", "Observations that t scores higher"),
    )
    for name, data in load_replicated_data_sets():
        train_count = len(data) * 3 // 4
        train, test = data[:train_count], data[train_count:]
        fits = [tn.fit(train, 0, family=family, tol=1e-6) for family in ("normal", "t")]
        normal_scores, t_scores = (fit.score(test) for fit in fits)
        cells = (
            f"{scores.sum() / np.isfinite(test).sum():.4f}" for scores in (normal_scores, t_scores)
        )
        t_higher_count = f"{(t_scores > normal_scores).sum()} of {len(test)}"
        print_row(
            name, " x ".join(map(str, data.shape)), *cells, f"{fits[1].df:.1f}", t_higher_count
        )


def main():
    benchmark_outliers()
    benchmark_rho_intervals()
    benchmark_false_exclusions()
    if load_real_data("covid_serology") is not None:
        benchmark_held_out_scores()
    else:
        print("\nSet TENSORNORMAL_DATA to measure the real data sets too.")
