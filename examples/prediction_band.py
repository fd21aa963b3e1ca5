"""A 90% prediction band from two quantile regressions, on data whose noise grows."""

import matplotlib.pyplot as plt
import numpy as np

import jaxsvm
from jaxsvm.kernels import RBF


def sample(rng, rows):
    x = rng.uniform(0, 6, rows)
    return x[:, None], np.sin(x) + (0.1 + 0.1 * x) * rng.normal(size=rows)


def main(picture="prediction_band.png"):
    rng = np.random.default_rng(0)
    (X, y), (X_new, y_new) = sample(rng, 600), sample(rng, 5000)
    models = [jaxsvm.fit_quantile(RBF(0.3), X, y, C=10.0, quantile=q) for q in (0.05, 0.5, 0.95)]
    low, _, high = (jaxsvm.predict(model, X_new) for model in models)
    coverage = ((low <= y_new) & (y_new <= high)).mean()
    print(f"The band holds {coverage:.1%} of new points.")

    line = np.linspace(0, 6, 200)
    low, median, high = (jaxsvm.predict(model, line[:, None]) for model in models)
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.scatter(X, y, s=5, color="gray")
    axes.fill_between(line, low, high, alpha=0.25, label="5% to 95%")
    axes.plot(line, median, label="median")
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)
    return coverage


if __name__ == "__main__":
    main()
