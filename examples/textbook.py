"""Textbook SVMs by two paths: the native solver, and a JAX Gram matrix solved by cvxopt.

Needs scikit-learn, for the data.
"""

import numpy as np
from sklearn.datasets import load_iris, make_classification

import jaxsvm
import reference
from jaxsvm.kernels import RBF, Linear, Polynomial


def both_paths(kernel, X, y, C):
    """Each path's name, model and dual objective."""
    native = jaxsvm.fit_svc(kernel, X, y, C=C)
    yield "native", native, native.info.objective
    dual = reference.solve_dual(jaxsvm.gram(kernel, X), y, C=C)
    yield (
        "cvxopt",
        jaxsvm.Model.from_dual(kernel, X, y * dual.alpha, dual.intercept),
        dual.objective,
    )


def hard_margin():
    X, species = load_iris(return_X_y=True)
    X, y = X[:100, [0, 2]], np.where(species[:100] == 1, 1, -1)
    print("Iris, setosa against versicolor, hard margin. The optimum: w = (0, 20/11), b = -49/11.")
    print(f"{'path':8}{'w':>20}{'b':>12}{'|w|^2 / 2':>12}")
    planes = [("primal", reference.solve_hard_margin(X, y))]
    planes += [(path, model) for path, model, _ in both_paths(Linear(), X, y, np.inf)]
    for path, plane in planes:
        w = plane.weights
        print(f"{path:8}{w[0]:z10.6f}{w[1]:10.6f}{plane.intercept:12.6f}{w @ w / 2:12.6f}")


def soft_margins():
    X, y = make_classification(100, 2, n_redundant=0, flip_y=0, random_state=5)
    y = 2 * y - 1
    print("\nTwo overlapping classes. Only free support vectors, those below C, fix the intercept.")
    print(f"{'kernel':20}{'C':>6}  {'path':8}{'objective':>12}{'vectors (free)':>16}{'b':>10}")
    for name, kernel, C in [
        ("x.z", Linear(), 100),
        ("(1 + x.z)^5", Polynomial(degree=5), 0.01),
        ("Gaussian, sigma 5", RBF.from_sigma(5.0), 0.01),
    ]:
        for path, model, objective in both_paths(kernel, X, y, C):
            vectors = f"{len(model.support)} ({(abs(model.dual_coef) < C).sum()})"
            print(f"{name:20}{C:6}  {path:8}{objective:12.6f}{vectors:>16}{model.intercept:10.5f}")


if __name__ == "__main__":
    hard_margin()
    soft_margins()
