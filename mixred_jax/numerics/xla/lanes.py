"""The lane layout, in which every kernel works.

Users hold ``[batch, n, d, d]``. Kernels see the same axes reversed, ``[d, d, n, batch]``, so that
each vector lane works on its own mixture. A formula written for one component (``mean[i]``,
``total(gap**2)``) then broadcasts over whatever trails it. A *slot* is a place along ``n``.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .device import fenced, in_single_kernel, moved, on_cpu, single_kernel
from .settings import custom_jvp

Tree = TypeVar("Tree")

_FAN_IN = 8
_TILE, _LEAST_TILED = 8, 2**13  # entries of the first axis that move together, and of the array
_NOT_NEGATIVE: dict[str, Any] = {"allow_negative_indices": False}
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def flip(tree: Tree) -> Tree:
    """Go from the users' layout to lanes, or back."""
    return jax.tree.map(jnp.transpose, tree)


_at_once = moved(jnp.transpose)
_last_two_swapped = moved(jnp.matrix_transpose)
_all_but_last_reversed = moved(lambda x: jnp.moveaxis(x.T, 0, -1))


@moved
def _in_tiles(x: Array) -> Array:
    # At once, a long stride of a power of two would put all that is read in one set of the cache.
    first, *rest = core = x.squeeze().shape
    if not first % _TILE:
        tiles = _last_two_swapped(x.reshape(first // _TILE, _TILE, -1)).reshape(-1, *rest, _TILE)
        return _all_but_last_reversed(tiles).reshape(x.shape[::-1])
    tiles = _all_but_last_reversed(x.reshape(*core[:-1], -1, _TILE))
    return _last_two_swapped(tiles.reshape(len(tiles), -1, _TILE)).reshape(x.shape[::-1])


def transposed(x: Array) -> Array:
    """``x.T``, with the data really moved."""
    core = tuple(length for length in x.shape if length != 1)
    if len(core) < 2:
        return x.reshape(x.shape[::-1])
    has_tiles = not (core[0] % _TILE and core[-1] % _TILE)
    return _in_tiles(x) if on_cpu() and has_tiles and x.size >= _LEAST_TILED else _at_once(x)


def select(condition: Array | bool, if_true: Tree, if_false: Tree) -> Tree:
    """``jnp.where`` over every leaf."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def expand(tree: Tree, axis: int) -> Tree:
    """Insert an axis of length one in every leaf; a negative ``axis`` suits all ranks."""
    return jax.tree.map(lambda x: jnp.expand_dims(x, axis), tree)


def slots(like: Array) -> Array:
    """The index along the first axis, shaped to broadcast against ``like``."""
    return jnp.arange(len(like), dtype=jnp.int32).reshape(-1, *[1] * (like.ndim - 1))


def fold(combine: Callable[[Array, Array], Array], x: Array, axis: int = 0) -> Array:
    """Reduce a non-empty axis as a tree of slices, which XLA vectorises and ``reduce`` is not."""
    # A long fold is fenced, or XLA would redo it in every kernel that uses its result.
    return _fenced_fold(combine, axis)(x) if x.shape[axis] > _FAN_IN else _fold(combine, axis, x)


@functools.cache
def _fenced_fold(combine: Callable[[Array, Array], Array], axis: int) -> Callable[[Array], Array]:
    return fenced(functools.partial(_fold, combine, axis))


def _fold(combine: Callable[[Array, Array], Array], axis: int, x: Array) -> Array:
    rest: list[Array] = []
    while (length := x.shape[axis]) > 2 * _FAN_IN:
        step = length // _FAN_IN
        rest += [lax.index_in_dim(x, k, axis, False) for k in range(step * _FAN_IN, length)]
        parts = [lax.slice_in_dim(x, k * step, (k + 1) * step, axis=axis) for k in range(_FAN_IN)]
        x = functools.reduce(combine, parts)
    rest += [lax.index_in_dim(x, k, axis, False) for k in range(x.shape[axis])]
    return functools.reduce(combine, rest)


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def total(x: Array, axis: int = 0) -> Array:
    """The sum over one axis."""
    return fold(operator.add, x, axis) if on_cpu() and x.shape[axis] else x.sum(axis, x.dtype)


@total.defjvp
def _total_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # A plain sum transposes to one broadcast, where the slices would give a pad each.
    return total(primals[0], axis), tangents[0].sum(axis)


def least(x: Array, axis: int = 0) -> Array:
    """The minimum over one axis; on booleans, ``all``."""
    return fold(jnp.minimum, x, axis) if on_cpu() else x.min(axis)


def greatest(x: Array, axis: int = 0) -> Array:
    """The maximum over one axis; on booleans, ``any``."""
    return fold(jnp.maximum, x, axis) if on_cpu() else x.max(axis)


def first(mask: Array) -> Array:
    """The first index along the first axis at which ``mask`` holds, else that axis's length."""
    return least(jnp.where(mask, slots(mask), len(mask)))


def least_and_index(x: Array) -> tuple[Array, Array]:
    """The minimum over the first axis and its first index. ``x`` must hold no NaN."""
    # Fused into two kernels, floats may round differently, and then no entry equals the least.
    return (_least_and_index if x.dtype.kind == "i" else _fenced_least_and_index)(x)


def _least_and_index(x: Array) -> tuple[Array, Array]:
    value = least(x)
    return value, first(x == value)


_fenced_least_and_index = fenced(_least_and_index)


def running_total(x: Array) -> Array:
    """The cumulative sum along the first axis."""

    def step(so_far: Array, row: Array) -> tuple[Array, Array]:
        return so_far + row, so_far + row

    if not (on_cpu() and len(x)):
        return x.cumsum(0, x.dtype)
    # A constant start can become an unused argument of the routine, on which XLA aborts.
    return single_kernel(lambda x: lax.scan(step, ((x[0] > 0) & False).astype(x.dtype), x)[1])(x)


@fenced
def flat_places(index: Array) -> Array:
    """Where the slots ``index[k, lanes]`` lie once the slots and the lanes are one axis."""
    return index * index.shape[-1] + jnp.arange(index.shape[-1], dtype=index.dtype)


def ranks(mask: Array) -> Array:
    """Along the first axis, how many marked entries come before each marked one; else -1."""
    return jnp.where(mask, running_total(mask.astype(jnp.int32)) - 1, -1)


def at_slots(x: Array, index: Array) -> Any:
    """``x.at[...]`` for one slot, or several, in each lane of ``x[..., n, lanes]``."""
    return x.at[..., index, jnp.arange(x.shape[-1], dtype=index.dtype)]


@moved
def take(tree: Tree, index: Array) -> Tree:
    """From leaves ``[..., n, lanes]``, the slots ``index[lanes]`` or ``index[k, lanes]``."""
    return jax.tree.map(lambda x: at_slots(x, index).get(**IN_BOUNDS), tree)


def put(tree: Tree, index: Array, values: Tree) -> Tree:
    """Undo `take`: write ``values`` to the slots ``index``."""
    if not in_single_kernel():
        # Where indices may repeat, the derivative keeps a mask of all slots for each write.
        options = IN_BOUNDS | {"unique_indices": index.ndim == 1}
        tree = jax.tree.map(lambda x, new: at_slots(x, index).set(new, **options), tree, values)
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return tree
        # The backward pass gathers from the cotangent. Under `vmap` over a sharded axis JAX can do
        # that only if the cotangent is mapped as the index is, which this factor of 1 sees to.
        one = index.reshape(-1)[0] >= 0
        return jax.tree.map(lambda x: x * one.astype(x.dtype), tree)

    def write(lane: Array, x: Array, new: Array) -> Array:
        column = lax.dynamic_index_in_dim(new, lane, new.ndim - 1, **_NOT_NEGATIVE)[..., None]
        slot = lax.dynamic_index_in_dim(index, lane, keepdims=False, **_NOT_NEGATIVE)
        corner = (*[jnp.int32(0)] * (x.ndim - 2), slot, lane)
        return lax.dynamic_update_slice(x, column, corner, **_NOT_NEGATIVE)

    def step(lane: Array, tree: Tree) -> Tree:
        return jax.tree.map(functools.partial(write, lane), tree, values)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(index)), step, tree)


def take_pair(tree: Tree, one: Array, other: Array) -> tuple[Tree, Tree]:
    """Two slots from each lane, by one gather."""
    both = take(tree, jnp.stack([one, other]))
    return pick(both, 0, -2), pick(both, 1, -2)


def pick(tree: Tree, index: int | slice, axis: int) -> Tree:
    """Index every leaf along a negative ``axis``."""
    return jax.tree.map(lambda x: x[(..., index) + (slice(None),) * (-1 - axis)], tree)


def join(trees: Sequence[Tree], axis: int) -> Tree:
    """Concatenate leaf by leaf along a negative ``axis``, broadcasting the other axes."""

    def concatenate(*leaves: Array) -> Array:
        shape = jnp.broadcast_shapes(*(x.shape[:axis] + x.shape[axis:][1:] for x in leaves))
        at = len(shape) + 1 + axis
        wide = [jnp.broadcast_to(x, (*shape[:at], x.shape[axis], *shape[at:])) for x in leaves]
        return jnp.concatenate(wide, axis)

    return jax.tree.map(concatenate, *trees)


def window(tree: Tree, start: Array, count: int, axis: int = -2) -> Tree:
    """``count`` slots from ``start`` on, the same in every lane."""

    def cut(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(
            x, start, count, x.ndim + axis, allow_negative_indices=False
        )

    return fenced(lambda tree, start: jax.tree.map(lambda x: cut(x, start), tree))(tree, start)


def over_events(combine: Callable[[Array], Array], tree: Any, rank: int) -> Array:
    """Reduce every leaf's leading axes, and the leaves, to one array with ``rank`` axes."""
    parts = []
    for x in jax.tree.leaves(tree):
        while x.ndim > rank:
            x = combine(x)
        parts.append(x)
    return combine(jnp.stack(jnp.broadcast_arrays(*parts))) if len(parts) > 1 else parts[0]


def any_nan(tree: Any) -> Array:
    """Which lanes hold a NaN."""
    # A sum of magnitudes keeps a NaN, and one pass over floats is quicker than writing booleans.
    sums: dict[tuple[int, ...], Array] = {}  # leaves over the same slots share their last pass
    for leaf in jax.tree.leaves(lax.stop_gradient(tree)):
        x = over_events(total, jnp.abs(jnp.atleast_2d(leaf)), 2)
        sums[x.shape] = sums[x.shape] + x if x.shape in sums else x
    return jnp.isnan(functools.reduce(operator.add, map(total, sums.values())))


def per_component(function: Callable[..., Any], *trees: Any, lanes: tuple[int, ...]) -> Any:
    """Apply in lanes a function that was written for one component in the users' layout."""

    def flat(x: Array) -> Array:
        event = x.shape[: x.ndim - len(lanes)]
        return jnp.broadcast_to(x, event + lanes).reshape(*event, -1).T

    results = jax.vmap(function)(*jax.tree.map(flat, trees))
    return jax.tree.map(lambda x: x.T.reshape(x.shape[:0:-1] + lanes), results)
