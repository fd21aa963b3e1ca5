"""Train a feature network through a `vmap` of few-shot SVM fits, in the manner of MetaOptNet.

An episode draws two digits, fits an SVM to the features of a few images of each, and scores other
images. The network learns from the first half of the images, and is judged on the second half.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxsvm
from jaxsvm.kernels import Linear

SHOTS, QUERIES, EPISODES = 3, 10, 32
SUPPORT_LABELS, QUERY_LABELS = np.tile([-1, 1], SHOTS), np.tile([-1, 1], QUERIES)


def draw_episodes(rng, images, digits, count):
    """For each episode, images of its two digits in turn: first the support, then the queries."""

    def episode():
        pair = rng.choice(10, 2, replace=False)
        rows = [rng.choice(np.flatnonzero(digits == d), SHOTS + QUERIES, False) for d in pair]
        return images[np.ravel(rows, "F")]

    return np.stack([episode() for _ in range(count)])


def network(params, images):
    features = jax.nn.relu(images @ params["hidden"] + params["bias"]) @ params["output"]
    return features / jnp.linalg.norm(features, axis=-1, keepdims=True)


def margins(features, C):
    """Fit one episode's support. A margin is positive where its query is classified right."""
    model = jaxsvm.fit_svc(Linear(), features[: 2 * SHOTS], SUPPORT_LABELS, C=C)
    return QUERY_LABELS * jaxsvm.decision_function(model, features[2 * SHOTS :])


all_margins = jax.jit(jax.vmap(margins, (0, None)))
optimiser = optax.adam(3e-3)


@jax.jit
def step(params, state, episodes):
    def loss(params):
        found = all_margins(network(params, episodes), jnp.exp(params["log_C"]))
        return jax.nn.softplus(-3 * found).mean()

    updates, state = optimiser.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def error_rate(features, C):
    return float((all_margins(features, C) <= 0).mean())


def draw(history, pixel_error, features, digits, picture):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(list(history), 100 * np.array(list(history.values())), label="learned features")
    left.axhline(100 * pixel_error, color="gray", linestyle="--", label="pixels, best C")
    left.set(title="Error on unseen images (%)", xlabel="training step", ylim=0)
    left.legend(frameon=False)
    centred = features - features.mean(0)
    plane = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    right.scatter(*plane.T, c=digits, cmap="tab10", s=5, alpha=0.5)
    for digit in range(10):
        right.text(*np.median(plane[digits == digit], 0), str(digit), weight="bold")
    right.set(title="Their features: two principal axes", xticks=[], yticks=[])
    figure.savefig(picture, dpi=90)
    plt.close(figure)


def main(picture="svm_layer.png", steps=600, trials=1000):
    images, digits = load_digits(return_X_y=True)
    images, half, rng = images / 16, len(digits) // 2, np.random.default_rng(0)
    unseen = draw_episodes(rng, images[half:], digits[half:], trials)
    # The baseline may even choose its C on the test episodes.
    pixel_error = min(error_rate(unseen, C) for C in (0.01, 0.1, 1.0, 10.0))

    params = {
        "hidden": rng.normal(0, 1 / 8, (64, 128)),
        "bias": np.zeros(128),
        "output": rng.normal(0, 1 / 11, (128, 64)),
        "log_C": np.zeros(()),
    }
    state, history = optimiser.init(params), {}
    for done in range(steps + 1):
        if done % 20 == 0 or done == steps:
            history[done] = error_rate(network(params, unseen), float(np.exp(params["log_C"])))
        if done < steps:
            episodes = draw_episodes(rng, images[:half], digits[:half], EPISODES)
            params, state = step(params, state, episodes)

    print(f"{SHOTS}-shot error on unseen images: {pixel_error:.1%} on pixels, ", end="")
    print(f"{history[0]:.1%} on the untrained network, {history[steps]:.1%} after training")
    draw(history, pixel_error, np.asarray(network(params, images[half:])), digits[half:], picture)
    return pixel_error, history[0], history[steps]


if __name__ == "__main__":
    main()
