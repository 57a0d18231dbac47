"""The one way to check each kind of argument."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.types import ArrayInput, Shape, UserTree
from .arrays import as_floats
from .packing import PerSlot
from .protocols import MixtureLike
from .units import as_scaled

#: The most slots that a result may be asked to have.
MAX_SIZE = 10_000_000


class Batched(NamedTuple):
    """A traced operand: a pytree of arrays that all lead with the axes ``batch_shape``.

    If it is ``per_slot``, their next axis runs over the slots of the verb's first mixture. An
    operand that refers to those slots in another way gives the function that packs it.
    """

    tree: UserTree
    batch_shape: Shape
    per_slot: PerSlot = False


def static_size(size: object, name: str = "size", most: int = MAX_SIZE) -> int:
    """A count from 1 to ``most``, which is static under ``jax.jit``."""
    try:
        count = operator.index(size)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"{name} must be an integer that is static under jax.jit, not {size!r}."
        ) from None
    if not 1 <= count <= most:
        raise ValueError(f"{name} must be at least 1 and at most {most:,}, not {count}.")
    return count


def size_range(size: object, min_size: object, name: str = "size") -> tuple[int, int]:
    """The most and the fewest components to end with."""
    most, fewest = static_size(size, name), static_size(min_size, "min_size")
    if fewest > most:
        raise ValueError(f"min_size ({fewest}) must not exceed {name} ({most}).")
    return most, fewest


def setting(value: ArrayInput, name: str, most: float = np.inf) -> Batched:
    """A traced operand from 0 to ``most``. If a tracer is outside, the kernel must refuse it."""
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        value = jnp.stack(jnp.broadcast_arrays(*value), -1)
    (array,) = as_floats(value)
    if not isinstance(array, jax.core.Tracer):
        given = np.asarray(array)
        if not ((given >= 0) & (given <= most)).all():
            allowed = f"from 0 to {most}" if most < np.inf else "zero or more"
            raise ValueError(f"{name} must be {allowed}, not {value}.")
    return Batched(array, array.shape)


def scaled_setting(value: ArrayInput, name: str) -> Batched:
    """`setting` as a `Scaled`, for a threshold that may be outside float32's range."""
    operand = setting(value, name)
    return operand._replace(tree=as_scaled(operand.tree))


def require_one_of(value: object, name: str, choices: Sequence[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}.")


def require_key(key: Array) -> None:
    """A single JAX random key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if (is_typed and not shape) or (not is_typed and dtype == np.uint32 and np.ndim(key) == 1):
        return
    if isinstance(key, int | np.integer):
        raise TypeError(f"The key must be a JAX random key: pass jax.random.key({key}), not {key}.")
    given = type(key).__name__ if shape is None else f"an array {shape} of {dtype}"
    raise TypeError(f"The key must be one JAX random key, such as jax.random.key(0), not {given}.")


def require_mixture(given: object, name: str = "mixture") -> None:
    if not (hasattr(given, "weights") and hasattr(given, "components")):
        hint = " Pass its .mixture." if hasattr(given, "mixture") else ""
        raise TypeError(f"The {name} must be a Mixture, not {type(given).__name__}.{hint}")


def require_divergence(divergence: object, components: UserTree, *, merging: bool) -> None:
    """A divergence that has a meaning for the components, and for ``merging`` a barycenter."""
    if isinstance(divergence, type) or not hasattr(divergence, "require"):
        raise TypeError(f"The divergence must be an instance such as KL(), not {divergence!r}.")
    divergence.require(components, merging=merging)


def require_at_most(
    mixture: MixtureLike,
    limit: int,
    method: str,
    advice: str = "Bring it down with reduce or reduce_large first.",
) -> None:
    require_mixture(mixture)
    if (n := mixture.weights.shape[-1]) > limit:
        raise ValueError(
            f"The mixture has {n:,} components, and the limit for {method} is {limit:,}. {advice}"
        )
