"""A five-way few-shot head: optax trains a network through one-vs-rest SVMs on its features.

One-vs-rest scores make good logits, since each class has one margin of its own. One-vs-one's
`decision_function` is mostly a count of votes, which has no gradient. The network learns on the
first half of the digits data, and is judged on the second half.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxsvm
from jaxsvm.kernels import Cosine, Mapped

WAYS, SHOTS, QUERIES, EPISODES = 5, 2, 6, 16
LABELS, SUPPORT = np.tile(np.arange(WAYS), SHOTS + QUERIES), WAYS * SHOTS


def draw_episodes(rng, images, digits, count):
    """For each episode, images of its five digits in turn: first the support, then the queries."""

    def episode():
        chosen = rng.choice(10, WAYS, replace=False)
        rows = [rng.choice(np.flatnonzero(digits == d), SHOTS + QUERIES, False) for d in chosen]
        return images[np.ravel(rows, "F")]

    return np.stack([episode() for _ in range(count)])


def network(image, layers):
    return jax.nn.relu(image @ layers[0]) @ layers[1]


def logits(kernel, episode):
    model = jaxsvm.fit_svc(kernel, episode[:SUPPORT], LABELS[:SUPPORT], C=10.0, multiclass="ovr")
    return 4 * jaxsvm.decision_function(model, episode[SUPPORT:])


def loss(kernel, episodes):
    found = jax.vmap(logits, (None, 0))(kernel, episodes)
    labels = jnp.broadcast_to(LABELS[SUPPORT:], found.shape[:-1])
    error = (found.argmax(-1) != labels).mean()
    return optax.softmax_cross_entropy_with_integer_labels(found, labels).mean(), error


def main(picture="few_shot.png", steps=300, trials=20):
    images, digits = load_digits(return_X_y=True)
    rng, images, half = np.random.default_rng(0), images / 16 - 0.3, len(images) // 2
    tests = [draw_episodes(rng, images[half:], digits[half:], EPISODES) for _ in range(trials)]
    layers = rng.normal(size=(64, 96)) / 8, rng.normal(size=(96, 32)) / 8
    kernel, optimiser = Mapped(Cosine(), network, layers), optax.adam(3e-3)

    @jax.jit
    def step(kernel, state, episodes):
        gradient, error = jax.grad(loss, has_aux=True)(kernel, episodes)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(kernel, updates), state, error

    state, errors = optimiser.init(kernel), {}
    for done in range(steps + 1):
        if done % (steps // 10) == 0:
            errors[done] = np.mean([step(kernel, state, episodes)[2] for episodes in tests])
        episodes = draw_episodes(rng, images[:half], digits[:half], EPISODES)
        kernel, state, _ = step(kernel, state, episodes)

    print(f"Five-way error on unseen images: {errors[0]:.1%} at first, {errors[steps]:.1%} trained")
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    axes.plot(list(errors), 100 * np.array(list(errors.values())), marker="o")
    axes.set(title="Five-way, two-shot error on unseen images (%)", xlabel="training step", ylim=0)
    figure.savefig(picture, dpi=110)
    return errors[0], errors[steps]


if __name__ == "__main__":
    main()
