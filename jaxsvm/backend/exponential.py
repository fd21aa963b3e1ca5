"""exp in the form that is fastest on each engine, for the loops where a fit spends most time.

For XLA on a CPU that is a polynomial: with the sum that follows it, it is up to twice as fast.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.engine import is_traced
from jaxsvm.backend.types import Array, Scalar

_DEGREES = {32: 6, 64: 10}  # by a float's bits: the least whose error is about that of rounding


def fast_exp(x: Array) -> Array:
    """exp(x) for x below 80, within 4 + |x| units in the last place.

    It takes over the memory of x, and is not for derivatives.
    """
    if not is_traced(x):
        return np.exp(x, out=x)  # type: ignore[arg-type]
    return lax.platform_dependent(x, cpu=_by_polynomial, default=jnp.exp)


def _by_polynomial(x: Array) -> Array:
    limits = jnp.finfo(x.dtype)
    bias, integer = limits.maxexp - 1, np.dtype(f"int{limits.bits}")
    power = x * (1 / math.log(2))
    power = jnp.where(power < -bias, -bias, power)  # which gives 0, and keeps a NaN
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = power - whole
    series: Scalar
    series, *rest = _series(limits.bits)
    for coefficient in rest:
        series = series * fraction + coefficient
    # The addition leaves the biased exponent in the lowest bits.
    exponent = lax.bitcast_convert_type(whole + (2.0**limits.nmant + bias), integer)
    return series * lax.bitcast_convert_type(exponent << limits.nmant, x.dtype)


@functools.cache
def _series(bits: int) -> list[float]:
    """The coefficients of 2 ** x for |x| ≤ ½, highest first. At 0 it is exactly 1."""
    from numpy.polynomial import Chebyshev, Polynomial  # slow to import

    def slope(x: np.ndarray) -> np.ndarray:  # the number of nodes is even, so none is 0
        return np.expm1(x * math.log(2)) / x

    fitted = Chebyshev.interpolate(slope, _DEGREES[bits] - 1, domain=[-0.5, 0.5])
    return [*fitted.convert(kind=Polynomial).coef[::-1].tolist(), 1.0]
