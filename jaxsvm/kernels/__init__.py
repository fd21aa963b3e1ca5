"""Kernels: immutable pytrees that say how alike two points are.

To write one, wrap a function of two points in `Custom`, or subclass `Kernel` with annotated
fields and a `__call__`. That method alone defines a kernel. `blocks` has faster forms, which it
uses only where `built_in_type` shows that the definition is a built-in one.
"""

from jaxsvm.kernels.base import Custom, Kernel, Product, Scaled, Sum
from jaxsvm.kernels.inner_product import Linear, Polynomial, Sigmoid
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.radial import RBF, Gaussian, Laplacian, Matern32, Matern52

__all__ = [
    "RBF",
    "Custom",
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern32",
    "Matern52",
    "Polynomial",
    "Precomputed",
    "Product",
    "Scaled",
    "Sigmoid",
    "Sum",
]

for _name in __all__:  # pickles hold this name, which stays when a class moves to another file
    globals()[_name].__module__ = __name__
