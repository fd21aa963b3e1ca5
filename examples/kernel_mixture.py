"""Learn a mixture of kernels for a series with a trend and a season, and forecast with it."""

import matplotlib.pyplot as plt
import numpy as np

import jaxsvm
from jaxsvm.kernels import RBF, Linear, Periodic


def main(picture="kernel_mixture.png", steps=30):
    rng, years = np.random.default_rng(0), np.arange(0, 8, 1 / 16)[:, None]
    truth = 0.5 * years[:, 0] + np.sin(2 * np.pi * years[:, 0]) ** 3
    values, past = truth + 0.15 * rng.normal(size=len(years)), years[:, 0] < 6

    # Each fold holds out a run of years, so only a kernel that can extrapolate does well.
    rows = np.arange(past.sum())
    folds = [(np.setdiff1d(rows, run), run) for run in np.array_split(rows, 3)]
    start = sum([Linear() / 3, Periodic(period=1.01) / 3, RBF(1.0) / 3])
    tuned = jaxsvm.tune(start, years[past], values[past], folds=folds, task="svr", steps=steps)
    for weight, term in zip(tuned.kernel.weights, tuned.kernel.terms, strict=True):
        print(f"{weight:.3f} × {type(term).__name__}")

    plain = jaxsvm.fit_svr(RBF(10.0), years[past], values[past], C=10.0)
    forecasts = {"mixture": jaxsvm.predict(tuned.model, years), "RBF": jaxsvm.predict(plain, years)}
    errors = {
        name: np.mean((found - truth)[~past] ** 2) ** 0.5 for name, found in forecasts.items()
    }
    print("Forecast RMSE:", ", ".join(f"{name} {error:.2f}" for name, error in errors.items()))

    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    axes.scatter(years, values, s=6, color="gray")
    for name, found in forecasts.items():
        axes.plot(years, found, label=name)
    axes.axvspan(6, 8, color="gray", alpha=0.15, label="not seen in training")
    axes.set(xlabel="year")
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)
    return tuned.kernel.weights, errors


if __name__ == "__main__":
    main()
