"""A loop's state as the rows of a table, so that one slice, gather or scatter moves all of it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...engine.protocols import Weighted
from ...numerics.xla.places import Blocked

#: One array ``[numbers, ...]`` for each dtype among the state's leaves.
Tables: TypeAlias = tuple[Array, ...]


class Layout:
    """Which rows of which table hold each leaf of a state."""

    def __init__(self, state: Weighted) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._leaves = [(x.dtype, x.shape[: x.ndim - state.weight.ndim]) for x in leaves]
        self._dtypes = list(dict.fromkeys(x.dtype for x in leaves))

    @property
    def numbers(self) -> int:
        """How many numbers one slot holds."""
        return sum(math.prod(event) for _, event in self._leaves)

    def tables(self, state: Weighted) -> Tables:
        """From leaves ``[*event, *rest]``, where ``rest`` is the shape of the weights."""
        rest = state.weight.shape
        rows: list[list[Array]] = [[] for _ in self._dtypes]
        for x, (dtype, event) in zip(jax.tree.leaves(state), self._leaves, strict=True):
            whole = jnp.broadcast_to(x, event + rest).astype(dtype)
            rows[self._dtypes.index(dtype)].append(whole.reshape(math.prod(event), *rest))
        return tuple(map(jnp.concatenate, rows))

    def state(self, tables: Sequence[Array]) -> Weighted:
        """Undo `tables`."""
        return self._state_from(lambda k, start, stop: lax.slice_in_dim(tables[k], start, stop))

    def state_at(self, table: Blocked, block: Array) -> Weighted:
        """The state in one block."""
        return self._state_from(functools.partial(Blocked.rows, *table.near(block)))

    def _state_from(self, rows_of: Callable[[int, int, int], Array]) -> Weighted:
        """The state whose leaves are ``rows_of(table's index, start, stop)``."""
        leaves, ends = [], [0] * len(self._dtypes)
        for dtype, event in self._leaves:
            k = self._dtypes.index(dtype)
            start, ends[k] = ends[k], ends[k] + math.prod(event)
            rows = rows_of(k, start, ends[k])
            leaves.append(rows.reshape(event + rows.shape[1:]))
        return jax.tree.unflatten(self._structure, leaves)
