"""Names for the kinds of values that pass through the library."""

from typing import Any, Literal, TypeAlias

import jax
import numpy as np

Engine: TypeAlias = Literal["numpy", "xla"]

# An array of either engine.
Array: TypeAlias = jax.Array | np.ndarray
# One number or truth value, which may be traced, or one for each problem of a batch.
Scalar: TypeAlias = Array | float
# What a branch tests. `any` and `all` of a NumPy array give a type of their own.
Condition: TypeAlias = Scalar | np.bool_
# Nested containers of arrays. Python's types cannot describe these.
Tree: TypeAlias = Any
