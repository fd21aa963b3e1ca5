"""Learn one length scale for each feature by gradient descent, and compare with a grid search.

The task is to tell odd digits from even, after 64 columns of noise are added to the 64 pixels.
Both methods see the same training rows, and are judged on all the others, over several splits.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import jaxsvm
from jaxsvm.kernels import RBF

PIXELS = NOISE = 64
ROWS = 250  # to train on, of 1,797


def compare(seed, steps):
    """The test errors of the grid's best model and of the tuned one, and the learned gammas."""
    images, digits = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(digits))
    X = np.hstack([images[order] / 16, rng.random((len(digits), NOISE))])
    y = digits[order] % 2
    train = X[:ROWS], y[:ROWS]

    kernels = [RBF(gamma) for gamma in np.geomspace(0.003, 1, 8)]
    grid = jaxsvm.grid_search(kernels, *train, Cs=np.geomspace(0.1, 1000, 9))
    searched = jaxsvm.fit_svc(grid.best_kernel, *train, C=grid.best_C)

    # One gamma for each feature: far too many parameters for a grid.
    tuned = jaxsvm.tune(RBF(np.full(X.shape[1], 0.05)), *train, steps=steps)

    errors = [np.mean(jaxsvm.predict(m, X[ROWS:]) != y[ROWS:]) for m in (searched, tuned.model)]
    print(f"split {seed}: test error {errors[0]:.1%} by grid search, {errors[1]:.1%} by gradients")
    return errors, tuned.kernel.gamma


def draw(errors, gamma, picture):
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.8), layout="constrained")
    for ax, part, name in zip(axes, np.split(gamma, [PIXELS]), ("pixels", "noise"), strict=False):
        image = ax.imshow(part.reshape(8, 8), vmin=0, vmax=gamma.max())
        ax.set(title=f"Learned gamma: {name}", xticks=[], yticks=[])
    figure.colorbar(image, ax=axes[1])
    splits = np.arange(len(errors))
    axes[2].bar(splits - 0.2, 100 * errors[:, 0], 0.4, label="grid search")
    axes[2].bar(splits + 0.2, 100 * errors[:, 1], 0.4, label="gradients")
    axes[2].set(title="Test error (%)", xlabel="split", xticks=splits, ylim=(0, 130 * errors.max()))
    axes[2].legend(ncols=2, fontsize="small", frameon=False, loc="upper center")
    figure.savefig(picture, dpi=90)
    plt.close(figure)


def main(picture="learn_hyperparameters.png", splits=5, steps=40):
    errors, gammas = zip(*(compare(seed, steps) for seed in range(splits)), strict=True)
    errors, gamma = np.array(errors), np.mean(gammas, 0)
    print("mean: {:.1%} by grid search, {:.1%} by gradients".format(*errors.mean(0)))
    draw(errors, gamma, picture)
    return errors, gamma


if __name__ == "__main__":
    main()
