"""Explain a classifier of the digits 3 and 8 on three images that it has not seen."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import jaxsvm
from jaxsvm.kernels import RBF

ROWS, C = 200, 0.3
TITLES = (
    "Unseen image",
    "Saliency\n(red favours 8)",
    "Nearest point\nacross",
    "Training row that\nmost favours 3",
    "Training row that\nmost favours 8",
)


def main(picture="explain.png"):
    images, digits = load_digits(return_X_y=True)
    X, y = images[np.isin(digits, (3, 8))] / 16, digits[np.isin(digits, (3, 8))]
    train, unseen, truth = (X[:ROWS], y[:ROWS]), X[ROWS:], y[ROWS:]
    model = jaxsvm.fit_svc(RBF(), *train, C=C)

    # A clear 3, the most doubtful image, and a clear 8.
    scores = jaxsvm.decision_function(model, unseen)
    chosen = [scores.argmin(), abs(scores).argmin(), scores.argmax()]
    points = unseen[chosen]
    saliency = jaxsvm.saliency(model, points)
    across = np.array([jaxsvm.nearest_across(model, point) for point in points])
    influence = jaxsvm.influence(jaxsvm.fit_svc, RBF(), *train, at=points, C=C)

    figure, axes = plt.subplots(len(points), len(TITLES), figsize=(7.5, 5), layout="constrained")
    for i, row in enumerate(axes):
        score, limit = scores[chosen[i]], abs(saliency[i]).max()
        distance, pull = np.linalg.norm(across[i] - points[i]), influence[i]
        panels = [
            (points[i], f"label {truth[chosen[i]]}, score {score:+.2f}"),
            (saliency[i], ""),
            (across[i], f"distance {distance:.2f}"),
            *((X[j], f"label {y[j]}, {pull[j]:+.3f}") for j in (pull.argmin(), pull.argmax())),
        ]
        print("; ".join(caption for _, caption in panels if caption))
        for ax, (image, caption) in zip(row, panels, strict=True):
            colours = ("gray_r", 0, 1) if caption else ("RdBu_r", -limit, limit)
            ax.imshow(image.reshape(8, 8), colours[0], vmin=colours[1], vmax=colours[2])
            ax.set(xticks=[], yticks=[])
            ax.set_xlabel(caption, fontsize="small")
    for ax, title in zip(axes[0], TITLES, strict=True):
        ax.set_title(title, fontsize="medium")
    figure.savefig(picture, dpi=80)
    plt.close(figure)
    return jaxsvm.predict(model, points), jaxsvm.predict(model, across)


if __name__ == "__main__":
    main()
