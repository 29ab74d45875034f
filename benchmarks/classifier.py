"""Measure the accuracy, the log loss and the fit time of `TensorLDA`."""

from time import process_time

import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import StratifiedShuffleSplit

import tensornormal as tn
from tensornormal.sklearn import TensorLDA

from .harness import build_ar1, format_duration, load_real_data, print_header, print_row

REPLICATE_COUNT = 400
# For the t family, which takes several times as long, and for the smaller training set.
REDUCED_REPLICATE_COUNT = 50
TEST_COUNT = 500
SCORE_COLUMNS = "Accuracy", "Balanced accuracy", "Log loss", "Fit time"


def score_classifier(model, train_data, train_classes, test_data, test_classes):
    """Return the values of `SCORE_COLUMNS`. The classes are indices."""
    start = process_time()
    model = clone(model).fit(train_data, train_classes)
    seconds = process_time() - start
    probabilities = model.predict_proba(test_data)
    is_correct = probabilities.argmax(axis=1) == test_classes
    recalls = np.bincount(test_classes, is_correct) / np.bincount(test_classes)
    # scikit-learn's log loss clips at the same value.
    true_probabilities = probabilities[np.arange(len(test_classes)), test_classes]
    loss = -np.log(true_probabilities.clip(np.finfo(float).eps)).mean()
    return is_correct.mean(), recalls.mean(), loss, seconds


def format_scores(scores):
    *means, seconds = np.mean(scores, axis=0)
    return *(f"{mean:.3f}" for mean in means), format_duration(seconds)


def benchmark_serology(data):
    rows, shape = data.values.reshape(len(data), -1), data.shape[1:]
    classes = np.unique(data["status"].values.astype(str), return_inverse=True)[1]
    models = {
        "`TensorLDA()`": TensorLDA(shape),
        "`TensorLDA(calibrate=False)`": TensorLDA(shape, calibrate=False),
        '`TensorLDA(family="t")`': TensorLDA(shape, family="t"),
        "Shrinkage LDA": LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
        "The class shares": DummyClassifier(),
    }
    print_header(
        "Classifying covid_serology", "Training set", "Splits", "Classifier", *SCORE_COLUMNS
    )
    for train_size in 350, 120:
        for name, model in models.items():
            is_main_row = train_size == 350 and '"t"' not in name
            split_count = REPLICATE_COUNT if is_main_row else REDUCED_REPLICATE_COUNT
            splitter = StratifiedShuffleSplit(split_count, train_size=train_size, random_state=0)
            scores = [
                score_classifier(model, rows[train], classes[train], rows[test], classes[test])
                for train, test in splitter.split(rows, classes)
            ]
            print_row(train_size, split_count, name, *format_scores(scores))


def benchmark_true_model():
    """Three classes in the ratio 3:2:1, whose means are draws of the noise times 0.35."""
    print_header("Classifying data from the model", "Training set", "Calibrated", *SCORE_COLUMNS)
    noise = tn.TensorNormal(np.zeros((6, 5)), [build_ar1(6, 0.7), build_ar1(5, 0.7)])
    for train_size in 300, 30:
        classes = np.resize([0, 0, 0, 1, 1, 2], train_size + TEST_COUNT)
        scores = {True: [], False: []}
        for rng in map(np.random.default_rng, range(REPLICATE_COUNT)):
            data = 0.35 * noise.sample(3, rng)[classes] + noise.sample(len(classes), rng)
            split = data[:train_size], classes[:train_size], data[train_size:], classes[train_size:]
            for calibrate, rows in scores.items():
                rows.append(score_classifier(TensorLDA(calibrate=calibrate), *split))
        for calibrate, rows in scores.items():
            print_row(train_size, "yes" if calibrate else "no", *format_scores(rows))


def main():
    benchmark_true_model()
    if (data := load_real_data("covid_serology")) is None:
        print("\nSet TENSORNORMAL_DATA to measure covid_serology too.")
    else:
        benchmark_serology(data)
