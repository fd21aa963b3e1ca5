"""Test log-loss beside scikit-learn's: python -m benchmarks.probabilities [DATA_FOLDER]."""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from sklearn import datasets, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from benchmarks import cases
from jaxsvm.sklearn import SVC


def splits(folder: Path | None) -> Iterator[tuple]:
    for name, rows in [("spam", 3600), ("magic", 3000), ("letter", 3000)] if folder else []:
        case = cases.load(name, folder)
        yield name, case.params, case.X[:rows], case.X_test, case.y[:rows], case.y_test
    for name, load in [("digits", datasets.load_digits), ("iris", datasets.load_iris)]:
        yield name, {}, *train_test_split(*load(return_X_y=True), test_size=0.4, random_state=0)


def main(folder: Path | None = None) -> None:
    warnings.simplefilter("ignore", FutureWarning)  # scikit-learn deprecates its probability=True
    print("data, rows, jaxsvm, CalibratedClassifierCV, SVC(probability=True)")
    for name, params, X, X_test, y, y_test in splits(folder):
        models = [
            SVC(probability=True, random_state=0, **params),
            CalibratedClassifierCV(svm.SVC(**params), ensemble=False),
            svm.SVC(probability=True, random_state=0, **params),
        ]
        losses = [log_loss(y_test, model.fit(X, y).predict_proba(X_test)) for model in models]
        print(name, len(X), *(f"{loss:.4f}" for loss in losses), sep=", ", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
