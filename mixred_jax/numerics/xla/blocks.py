"""Work through a long axis a block at a time, so that memory stays small in both passes."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..types import LaneTree
from .device import fenced, on_cpu

Tree = TypeVar("Tree")

_BLOCK_NUMBERS = 2**19  # that are in flight at once on a CPU
_ACCELERATOR_FACTOR = 256


def longest_block(numbers: int, shortest: int = 1) -> int:
    """The most entries for a block, if each brings so many ``numbers``."""
    budget = _BLOCK_NUMBERS * (1 if on_cpu() else _ACCELERATOR_FACTOR)
    return max(budget // max(numbers, 1), shortest)


def block_length(count: int, numbers: int, *, shortest: int = 1, multiple: int = 1) -> int:
    """The length of equal blocks of ``count`` entries, each of which brings so many ``numbers``."""
    blocks = -(-count // longest_block(numbers, shortest))
    return -(-count // (max(blocks, 1) * multiple)) * multiple


def in_blocks(tree: Tree, axis: int, length: int, filler: str = "edge") -> Tree:
    """Cut ``axis`` into blocks, along a new first axis. ``filler`` is a mode of ``jnp.pad``."""

    def split(x: jax.Array) -> jax.Array:
        at = axis % x.ndim
        x = jnp.pad(x, [(0, -x.shape[at] % length * (k == at)) for k in range(x.ndim)], filler)
        shape = (*x.shape[:at], x.shape[at] // length, length, *x.shape[at + 1 :])
        return jnp.moveaxis(x.reshape(shape), at, 0)

    return jax.tree.map(split, tree)


def map_in_blocks(
    function: Callable[[Tree], LaneTree],
    tree: Tree,
    *,
    axis: int,
    numbers: int,
    shortest: int = 1,
    out_axis: int = 0,
) -> LaneTree:
    """``function(tree)``, for a function that treats each entry along ``axis`` on its own.

    Args:
        function: Its results have that axis at ``out_axis``.
        tree: The operand.
        axis: The long axis of every leaf.
        numbers: How many numbers the function holds for each entry.
        shortest: The fewest entries for a block.
        out_axis: See ``function``.
    """
    count = jax.tree.leaves(tree)[0].shape[axis]
    length = block_length(count, numbers, shortest=shortest)
    if length >= count:
        return function(tree)

    def joined(x: jax.Array) -> jax.Array:
        at = out_axis % (x.ndim - 1)
        whole = lax.collapse(jnp.moveaxis(x, 0, at), at, at + 2)
        return lax.slice_in_dim(whole, 0, count, axis=at)

    # Fused with the write into the whole result, the arithmetic would not be vectorised.
    each = jax.checkpoint(fenced(function))
    return jax.tree.map(joined, lax.map(each, in_blocks(tree, axis, length)))


def sum_over_blocks(function: Callable[[Tree], LaneTree], blocks: Tree) -> LaneTree:
    """The sum of ``function`` over `in_blocks`. The backward pass redoes each, and keeps none."""
    one = jax.checkpoint(function, prevent_cse=False)
    example = jax.tree.map(lambda x: x[0], blocks)
    # Zeros that depend on the data lie on its mesh, as a carry must if it is to be mapped.
    nought = lax.stop_gradient(jax.tree.leaves(example)[-1]).ravel()[0] > jnp.inf
    shapes = jax.eval_shape(one, example)
    zero = jax.tree.map(lambda x: jnp.broadcast_to(nought.astype(x.dtype), x.shape), shapes)
    return lax.scan(lambda sums, x: (jax.tree.map(jnp.add, sums, one(x)), None), zero, blocks)[0]
