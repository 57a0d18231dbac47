"""All that the engine knows of families, mixtures and divergences."""

from collections.abc import Iterator
from functools import singledispatch
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.types import Components, Shape, UserArray, UserTree


class Loss(NamedTuple):
    """What float32 would do to float64 input.

    Attributes:
        cause: In words, for a message.
        where: The slots that it applies to.
        fatal: Whether the values cannot even be held in float32. Otherwise they can, as singular
            ones, but float64 computes with them better.
    """

    cause: str
    where: UserArray
    fatal: bool = True


class FamilyLike(Protocol):
    """Components of one kind, as a pytree whose leaves lead with ``batch_shape``."""

    @property
    def batch_shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def numbers(self) -> int: ...
    def describe(self) -> str: ...
    def named_parameters(self) -> Iterator[tuple[str, UserArray]]: ...
    def float32_losses(self, live: np.ndarray) -> Iterator[Loss]: ...
    def widened_to(self, other: UserTree) -> UserTree: ...


class MixtureLike(Protocol):
    """Weights ``[..., n]`` on components with that batch shape."""

    @property
    def weights(self) -> UserArray: ...
    @property
    def components(self) -> UserTree: ...


class DivergenceLike(Protocol):
    """A hashable measure between components."""

    @property
    def floor(self) -> float: ...
    def require(self, components: UserTree, *, merging: bool) -> None: ...
    def in_lanes(self) -> UserTree: ...
    def __hash__(self) -> int: ...


class Row(NamedTuple):
    """The plainest `MixtureLike`. For ``far_logs``, see `log_weights.py`."""

    weights: UserArray
    components: UserTree
    far_logs: UserArray = None

    @classmethod
    def of(cls, components: FamilyLike) -> "Row":
        """Bare components ``[..., n]``, all of them live."""
        ones = np.broadcast_to(np.ones((), components.dtype), components.batch_shape)
        return cls(ones, components)


class Weighted(NamedTuple):
    """Weights with what they weigh, both in lanes."""

    weight: Array
    item: Components


class Examination(NamedTuple):
    """``faults`` maps each cause to where it applies; ``lift`` is the floor that is to be added.

    ``lift`` has the components' structure, and is ``None`` for a family that needs no floor.
    """

    faults: dict[str, Array]
    lift: Components = None


@singledispatch
def examine(components: Components, live: Array, strength: float) -> Examination:
    """Check components ``[..., n, lanes]``, of which the ``live`` ones are finite.

    The others may hold anything, and their floor must suit a copy of any live one. ``strength``
    scales the floor.
    """
    return Examination({})


@singledispatch
def unit(components: Components) -> Components:
    """Valid parameters of the same shapes, which padding holds."""
    return jax.tree.map(jnp.ones_like, components)


@singledispatch
def lifted(components: Components, lift: Components) -> Components:
    """The components with their floor, which are safe to invert."""
    return components
