"""Attack a scikit-learn model by projected gradient descent (Madry et al. 2018)."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import jaxsvm

FIRST, SECOND = np.triu_indices(10, 1)  # the classes of each one-vs-one score
STEPS = 20


def margin(image, digit, model):
    """The lowest score of the true digit against any other."""
    signs = 1.0 * (digit == FIRST) - (digit == SECOND)
    return jnp.where(signs != 0, signs * jaxsvm.binary_scores(model, image), jnp.inf).min()


def attack(image, digit, model, budget):
    """Lower the margin, while no pixel changes by more than the budget."""
    low, high = jnp.maximum(image - budget, 0), jnp.minimum(image + budget, 1)

    def step(_, image):
        slope = jax.grad(margin)(image, digit, model)
        return jnp.clip(image - budget / 8 * jnp.sign(slope), low, high)

    return jax.lax.fori_loop(0, STEPS, step, image)


def main(picture="adversarial.png", budget=0.15):
    images, digits = load_digits(return_X_y=True)
    (train, test), (known, truth) = np.split(images / 16, [1500]), np.split(digits, [1500])
    estimator = SVC().fit(train, known)
    model = jaxsvm.Model.from_sklearn(estimator)
    attacked = np.asarray(jax.jit(jax.vmap(attack, (0, 0, None, None)))(test, truth, model, budget))

    noise = budget * np.random.default_rng(0).choice([-1, 1], test.shape)
    sets = {"clean": test, "random noise": (test + noise).clip(0, 1), "attacked": attacked}
    accuracy = {name: estimator.score(rows, truth) for name, rows in sets.items()}
    print("Accuracy:", ", ".join(f"{name} {value:.1%}" for name, value in accuracy.items()))

    fooled = (estimator.predict(test) == truth) & (estimator.predict(attacked) != truth)
    figure, grid = plt.subplots(2, 8, figsize=(8, 2.6), layout="constrained")
    for row, name in zip(grid, ("clean", "attacked"), strict=True):
        for axes, image in zip(row, sets[name][fooled], strict=False):
            axes.imshow(image.reshape(8, 8), cmap="gray_r", vmin=0, vmax=1)
            axes.set(title=estimator.predict([image])[0], xticks=[], yticks=[])
        row[0].set_ylabel(name)
    figure.savefig(picture, dpi=110)
    return accuracy, abs(attacked - test).max()


if __name__ == "__main__":
    main()
