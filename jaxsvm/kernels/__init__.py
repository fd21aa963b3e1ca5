"""Kernels: immutable pytrees that say how alike two points are.

To write one, wrap a function of two points in `Custom`, or subclass `Kernel` with annotated
fields and a `__call__`. That method alone defines a kernel. `blocks` has faster forms, which it
uses only where `built_in_type` shows that the definition is a built-in one.
"""

from jaxsvm.backend.pytree import static
from jaxsvm.kernels.additive import Chi2, Periodic
from jaxsvm.kernels.base import Constant, Kernel, Power, Product, Scaled, Sum
from jaxsvm.kernels.inner_product import Cosine, Linear, Polynomial, Sigmoid, Tanimoto
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.radial import RBF, Gaussian, Laplacian, Matern32, Matern52, RationalQuadratic
from jaxsvm.kernels.wrappers import Columns, Custom, Mapped

__all__ = [
    "RBF",
    "Chi2",
    "Columns",
    "Constant",
    "Cosine",
    "Custom",
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Mapped",
    "Matern32",
    "Matern52",
    "Periodic",
    "Polynomial",
    "Power",
    "Precomputed",
    "Product",
    "RationalQuadratic",
    "Scaled",
    "Sigmoid",
    "Sum",
    "Tanimoto",
    "static",
]

for _name in __all__:  # pickles hold this name, which stays when a class moves to another file
    globals()[_name].__module__ = __name__
