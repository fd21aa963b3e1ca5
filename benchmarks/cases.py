"""The benchmark's data sets. docs/speed.md names their public sources."""

import gzip
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist")  # where Debian's package puts it

BINARY = ("spam", "adult", "magic", "magic-C100", "shuttle", "shirts")
FAMILY = ("letter", "fashion-10k", "housing", "magic-nu", "magic-one-class")
GENERATED = ("generated-narrow", "generated-wide")
ESTIMATORS = {"housing": "SVR", "magic-nu": "NuSVC", "magic-one-class": "OneClassSVM"}


@dataclass
class Case:
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    estimator: str = "SVC"
    params: dict = field(default_factory=dict)


def split(X: np.ndarray, y: np.ndarray, rows: int, **settings: object) -> Case:
    X = np.ascontiguousarray(X, float)
    return Case(X[:rows], y[:rows], X[rows:], y[rows:], **settings)


def table(folder: Path, name: str, rows: int, relabel=lambda y: y, **settings: object) -> Case:
    import pandas as pd

    frame = pd.read_csv(folder / f"{name}.csv.gz")
    X, y = frame.iloc[:, :-1].to_numpy(float), np.array(frame.iloc[:, -1].tolist())
    y = relabel(y)
    if y.dtype.kind in "Ub":
        y = np.unique(y, return_inverse=True)[1]
    return split((X - X[:rows].mean(0)) / X[:rows].std(0), y, rows, **settings)


def fashion(part: str = "train") -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8)[header:]

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return images, read(f"{part}-labels-idx1-ubyte.gz", 8).astype(int)


def generated(rows: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A curved boundary with noise near it."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    a, b, c = (X @ np.linalg.qr(np.random.default_rng(0).normal(size=(features, 3)))[0]).T
    return X, (np.sin(2 * a) + b * c + 0.3 * rng.normal(size=rows) > 0).astype(int)


def ball(rows: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Normal rows inside or outside a sphere, with noise that mislabels about one in twenty."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    return X, (np.linalg.norm(X, axis=1) + 0.1 * rng.normal(size=rows) > features**0.5).astype(int)


def classes(count: int, rows: int, features: int) -> Case:
    """scikit-learn's generated classes, standardised. Wide rows are about half noise."""
    from sklearn import datasets, preprocessing

    X, y = datasets.make_classification(
        rows + rows // 4,
        features,
        n_informative=min(features - 2, 20),
        n_redundant=features // 2 if features > 40 else 0,
        n_classes=count,
        class_sep=1.5,
        random_state=2,
    )
    return split(preprocessing.scale(X), y, rows)


def blobs(sizes: list[int], features: int) -> tuple[np.ndarray, np.ndarray]:
    """Classes of these sizes, each normal around a normal centre."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return rng.normal(size=(len(sizes), features))[y] + rng.normal(size=(len(y), features)), y


def mixture(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Two classes of five overlapping normal clusters each, standardised."""
    rng = np.random.default_rng(0)
    centres, cluster = rng.normal(size=(10, features)), rng.integers(10, size=rows)
    centres[:5, : features // 2] += 2
    centres[5:, features // 2 :] += 2
    X = centres[cluster] + 3 * rng.normal(size=(rows, features))
    return (X - X.mean(0)) / X.std(0), cluster // 5


def text_like(rows: int, words: int = 100_000) -> Case:
    """tf-idf rows of 0.1% density, with Zipf's word frequencies and uneven lengths."""
    from scipy.sparse import csr_matrix
    from sklearn.feature_extraction.text import TfidfTransformer

    rng, total = np.random.default_rng(0), rows + rows // 10
    lengths = np.ceil(rng.lognormal(4.55, 0.7, total)).astype(int)
    frequency = 1 / (np.arange(words) + 5.0)
    columns = rng.choice(words, lengths.sum(), p=frequency / frequency.sum())
    places = np.repeat(np.arange(total), lengths), columns
    X = TfidfTransformer().fit_transform(
        csr_matrix((np.ones(len(columns)), places), (total, words))
    )
    score = X @ (rng.normal(size=words) * frequency**0.5)
    y = (score + 0.3 * score.std() * rng.normal(size=total) > np.median(score)).astype(int)
    return Case(X[:rows], y[:rows], X[rows:], y[rows:])


def first_rows(folder: Path | None, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of magic or, without the data, generated ones of its width."""
    if folder is None:
        return generated(rows, 10)
    case = load("magic", folder)
    return np.vstack([case.X, case.X_test])[:rows], np.append(case.y, case.y_test)[:rows]


def load(name: str, folder: Path) -> Case:
    case = _load(name, folder)
    case.estimator = ESTIMATORS.get(name, "SVC")
    return case


def _load(name: str, folder: Path) -> Case:
    match name:
        case "spam":
            return table(folder, name, 3600)
        case "adult":
            from sklearn.datasets import load_svmlight_file

            (X, y), (X_test, y_test) = (
                load_svmlight_file(folder / f"adult.{part}.libsvm.gz", n_features=123)
                for part in ("train", "test")
            )
            return Case(X.toarray(), y, X_test.toarray(), y_test)
        case "magic":
            return table(folder, name, 15000)
        case "magic-C100":
            return table(folder, "magic", 15000, params={"C": 100.0})
        case "magic-nu":
            return table(folder, "magic", 15000, params={"nu": 0.35})
        case "magic-one-class":
            return table(folder, "magic", 15000, params={"nu": 0.1})
        case "shuttle":
            return table(folder, name, 43500, lambda y: y == "Rad.Flow")
        case "letter":
            return table(folder, name, 16000, params={"C": 10.0})
        case "housing":
            return table(folder, name, 16000, lambda y: y / 100_000)
        case "shirts":
            X, y = fashion()
            keep = (y == 0) | (y == 6)
            return split(X[keep] / 255, y[keep], 10000, params={"C": 10.0})
        case "fashion-10k":
            X, y = fashion()
            return split(X[:15000] / 255, y[:15000], 10000, params={"C": 10.0})
        case "classes-6" | "classes-60" | "classes-100":
            from sklearn.datasets import make_classification

            classes = int(name.removeprefix("classes-"))
            X, y = make_classification(7500, n_informative=12, n_classes=classes, random_state=0)
            return split(X, y, 6000)
        case "text":
            return text_like(20_000)
        case "text-small":
            return text_like(3000)
        case "generated-narrow":
            return split(*generated(25000, 8), 20000)
        case "generated-wide":
            return split(*generated(8000, 300), 6000)
    raise ValueError(f"Unknown case {name!r}.")
