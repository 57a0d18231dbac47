"""Reads and writes at one traced place, which a `single_kernel` can hold and does in place."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .device import in_single_kernel, moved
from .unstable import LINKS_ROUTINES

Tree = TypeVar("Tree")

_MOST_FUSED = 16  # XLA copies a slice of which a kernel reads more entries than about this


def read(tree: Tree, index: Array, axis: int = 0) -> Tree:
    """Every leaf at ``index``, which is not negative."""

    def one(x: Array) -> Array:
        return lax.dynamic_index_in_dim(x, index, axis, False, allow_negative_indices=False)

    return jax.tree.map(one, tree)


def write(tree: Tree, index: Array, values: object) -> Tree:
    """Every leaf with new values at ``index``, which is not negative."""

    def one(x: Array, value: Array) -> Array:
        value = jnp.asarray(value, x.dtype)
        return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)

    return jax.tree.map(one, tree, values)


def cut(x: Array, corner: Sequence[Array | int], shape: Sequence[int]) -> Array:
    """The part of ``x`` from a corner on. Axes that ``corner`` and ``shape`` omit are whole."""
    whole = (*shape, *x.shape[len(shape) :])
    return lax.dynamic_slice(x, _corner(x, corner), whole, allow_negative_indices=False)


def pasted(x: Array, corner: Sequence[Array | int], part: Array) -> Array:
    """Undo `cut`."""
    return lax.dynamic_update_slice(x, part, _corner(x, corner), allow_negative_indices=False)


def _corner(x: Array, given: Sequence[Array | int]) -> list[Array]:
    return [jnp.asarray(k, jnp.int32) for k in (*given, *[0] * (x.ndim - len(given)))]


class Blocked(NamedTuple):
    """Tables of numbers ``[blocks, numbers, width, 1]``, with a vector of columns in a block.

    The last axis keeps LLVM from unrolling the short loop over a block, which it would then not
    vectorise. What goes in and comes out has a part ``[numbers, columns, 1]`` of each table.
    """

    tables: tuple[Array, ...]

    @classmethod
    def filled(cls, column: Sequence[Array], blocks: int, width: int) -> "Blocked":
        return cls(tuple(jnp.broadcast_to(x, (blocks, len(x), width, 1)) for x in column))

    @property
    def width(self) -> int:
        return self.tables[0].shape[2]

    def column(self, block: Array | int, offset: Array) -> tuple[Array, ...]:
        return tuple(cut(x, (block, 0, offset), (1, x.shape[1], 1))[0] for x in self.tables)

    def block(self, block: Array | int) -> tuple[Array, ...]:
        return tuple(cut(x, (block,), (1,))[0] for x in self.tables)

    def near(self, block: Array) -> tuple["Blocked", Array]:
        """The tables and the block to take `rows` from: these, or a copy of that block alone."""
        # XLA splits a linked routine in which several kernels read a large table side by side.
        if LINKS_ROUTINES and self.tables[0].shape[1] > 3 * _MOST_FUSED:
            copy = moved(Blocked.block)(self, block)
            return Blocked(tuple(x[None] for x in copy)), jnp.zeros((), block.dtype)
        return self, block

    def rows(self, block: Array, table: int, start: int, stop: int) -> Array:
        """Some of a block's numbers, in the form that arithmetic reads quickest."""

        def some(x: Array, block: Array, start: int = start, stop: int = stop) -> Array:
            return cut(x, (block, start), (1, stop - start))[0]

        # Only within a routine is arithmetic vectorised that reads straight from a traced place.
        x = self.tables[table]
        if not in_single_kernel() or stop - start > 3 * _MOST_FUSED:
            return moved(some)(x, block)
        if stop - start <= _MOST_FUSED:
            return some(x, block)
        return jnp.concatenate([some(x, block, k, k + 1) for k in range(start, stop)])

    def with_part(
        self, block: Array | int, offset: Array | int, parts: Sequence[Array]
    ) -> "Blocked":
        """With new columns, or a whole block, from ``offset`` on."""
        pairs = zip(self.tables, parts, strict=True)
        return Blocked(tuple(pasted(x, (block, 0, offset), part[None]) for x, part in pairs))
