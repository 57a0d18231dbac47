"""What every result says about itself."""

import dataclasses
from collections.abc import Iterator
from typing import Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..numerics.indexing import Index, indexed, iterated
from ..numerics.xla.device import fenced
from ..numerics.xla.lanes import any_nan

Tree = TypeVar("Tree")


class ConvergenceWarning(RuntimeWarning):
    """An eager call ran out of iterations, and returned its best point."""


class RangeWarning(RuntimeWarning):
    """An eager call reports 0 or infinity for a value that its floating-point type cannot hold."""


class Result(eqx.Module):
    """What every result says of each mixture of the batch.

    Attributes:
        ok: Whether the input was valid and the result is free of NaN. Where not, all the values
            are NaN. An eager call raises instead.
        converged: Whether every iteration reached its tolerance. If not, an eager call warns.
    """

    ok: Array = eqx.field(kw_only=True)
    converged: Array = eqx.field(kw_only=True)

    def __getitem__(self, index: Index) -> Self:
        """Index the batch axes."""
        return indexed(self, index, self.ok.shape)

    def __iter__(self) -> Iterator[Self]:
        """Go along the first batch axis."""
        return iterated(self, self.ok.shape)


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@fenced
def _one_or_nan(ok: Array) -> Array:
    # Fused with the products, the booleans would keep them from being vectorised.
    return jnp.where(ok, 1, jnp.nan).astype(jnp.float32)


def poison(tree: Tree, ok: Array) -> Tree:
    """Turn the values, and so the gradients, of the lanes that are not ``ok`` into NaN."""
    factor = _one_or_nan(ok)
    return jax.tree.map(lambda x: x * factor.astype(x.dtype) if _is_float(x) else x, tree)


def without_nan(result: Result) -> Result:
    """A result in lanes, which is not ``ok`` in those that hold a NaN."""
    floats = [x for x in jax.tree.leaves(result) if _is_float(x) and x.size]
    return dataclasses.replace(result, ok=result.ok & ~any_nan(floats)) if floats else result
