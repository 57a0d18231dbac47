"""Runs a kernel in the lane layout over a batch, a chunk of mixtures at a time."""

import contextvars
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap

from ..types import LaneTree, Shape, UserTree
from .device import on_cpu
from .lanes import flip, transposed
from .meshes import batch_sharding, on_each_device
from .settings import custom_jvp, own_settings

_CACHE_BYTES = 2**20
ACCELERATOR_BYTES = 2**30
_VECTOR = 16
_MOST_CPU_LANES = 128
#: Numbers for each mixture up to which a CPU takes a batch in lanes, and not one at a time.
FULL_LANES = _CACHE_BYTES // (_VECTOR // 4) // 8

_FOUND = "mixred_found"
_KEEP_FOUND = jax.checkpoint_policies.save_only_these_names(_FOUND)

# The bytes for each mixture of the kernel that is being traced, which its searches inherit.
_footprint = contextvars.ContextVar("footprint", default=0)


def lane_count(batch: int, footprint: int) -> int:
    """How many mixtures to work on at once, when each needs ``footprint`` bytes."""
    most = max((_CACHE_BYTES if on_cpu() else ACCELERATOR_BYTES) // max(footprint, 1), 1)
    if not on_cpu():
        return _even_share(batch, most, 1)
    if most < _VECTOR // 4 or batch < (_VECTOR // 4 if most > _MOST_CPU_LANES else _VECTOR // 2):
        return 1  # a few lanes would leave the vector unit idle, while one lets it run along n
    most = min(_round_up(most, _VECTOR), _MOST_CPU_LANES)
    return _even_share(batch, most, _VECTOR if batch >= 4 * _VECTOR else _VECTOR // 2)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _even_share(batch: int, most: int, multiple: int) -> int:
    return _round_up(math.ceil(batch / math.ceil(batch / most)), multiple)


@custom_jvp
def flipped(tree: UserTree) -> UserTree:
    """`flip` that really moves the data, in the backward pass too."""
    return jax.tree.map(transposed, tree)


@flipped.defjvp
def _flipped_jvp(primals: tuple, tangents: tuple) -> tuple[UserTree, UserTree]:
    """Transposing a fenced call loses the fence. Posed as solving with a permutation, it stays."""

    def flip_tangent(x: Array) -> Array:
        if x.ndim < 2 or x.dtype == jax.dtypes.float0:
            return x.T

        def permutation(shape: tuple[int, ...]) -> Callable[..., Array]:
            return lambda *args: transposed(args[-1].reshape(shape)).ravel()

        there, back = permutation(x.shape), permutation(x.shape[::-1])
        return lax.custom_linear_solve(back, x.ravel(), there, back).reshape(x.shape[::-1])

    return flipped(*primals), jax.tree.map(flip_tangent, *tangents)


def _batch_size(tree: UserTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def in_lanes(kernel: Callable[..., LaneTree], *chunk: UserTree) -> UserTree:
    """A kernel in the lane layout, on a chunk in the users' layout."""
    return flipped(kernel(*flipped(chunk)))


@own_settings()
def _in_chunks(kernel: Callable[..., UserTree], footprint: int, *operands: UserTree) -> UserTree:
    batch = _batch_size(operands)
    lanes = lane_count(max(batch, 1), footprint)
    padded = _round_up(batch, lanes)

    def split(x: Array) -> Array:
        if padded > batch:  # copies of the last mixture, which are as valid and as quick as it is
            filler = jnp.broadcast_to(lax.stop_gradient(x[-1]), (padded - batch, *x.shape[1:]))
            x = jnp.concatenate([x, filler])
        return x.reshape(padded // lanes, lanes, *x.shape[1:])

    # The backward pass redoes a chunk in cache, all but its searches, rather than keep its arrays.
    @functools.partial(jax.checkpoint, prevent_cse=False, policy=_KEEP_FOUND)
    def one_chunk(chunk: tuple) -> UserTree:
        context = contextvars.copy_context()
        context.run(_footprint.set, footprint)
        with jax.default_matmul_precision("highest"):  # also for optax, and users' own formulas
            return context.run(kernel, *chunk)

    results = lax.map(one_chunk, jax.tree.map(split, operands))
    return jax.tree.map(lambda x: x.reshape(padded, *x.shape[2:])[:batch], results)


def folding_vmap(batched: Callable[..., UserTree]) -> Callable[..., UserTree]:
    """Make ``vmap`` of a function of one leading batch axis lengthen that axis."""
    folding = custom_vmap(batched)

    def fold(operands: tuple, shapes: tuple[Shape, ...]) -> UserTree:
        flat = jax.tree.map(lambda x: x.reshape(math.prod(shapes[0]), *x.shape[2:]), operands)
        return jax.tree.map(lambda x: x.reshape(shapes[0] + x.shape[1:]), folding(*flat))

    @folding.def_vmap
    @own_settings()
    def rule(size: int, is_mapped: UserTree, *operands: UserTree) -> tuple[UserTree, UserTree]:
        def widen(x: Array, mapped: bool) -> Array:
            return x if mapped else jnp.broadcast_to(x, (size, *x.shape))

        wide = tuple(jax.tree.map(widen, list(operands), is_mapped))
        shapes = (jax.tree.leaves(wide)[0].shape[:2],) * len(wide)
        sharding = batch_sharding(wide, shapes)
        results = on_each_device(fold, wide, shapes, sharding) if sharding else fold(wide, shapes)
        return results, jax.tree.map(lambda _: True, results)

    return folding


def over_batch(kernel: Callable[..., UserTree], footprint: int, *operands: UserTree) -> UserTree:
    """``kernel`` on chunks of operands, and with results, whose leaves lead with one batch axis."""
    plain = jax.jit(functools.partial(_in_chunks, kernel, footprint))
    # `custom_vmap` has no reverse mode, so derivatives go round it.
    batched = custom_jvp(lambda *args: folding_vmap(plain)(*args))
    # Differentiating a scan strips the derivative rules from the code that computes its values.
    # So the values get this rule back, for the case that they are differentiated in turn.
    with_rule = custom_jvp(lambda values, args: values)

    def rule(primals: tuple, tangents: tuple) -> tuple[UserTree, UserTree]:
        values, changes = jax.jvp(plain, primals, tangents)
        return with_rule(lax.stop_gradient(values), primals), changes

    batched.defjvp(rule)
    with_rule.defjvp(lambda primals, tangents: rule(primals[1], tangents[1]))
    return batched(*operands)


def choose(kernel: Callable[..., LaneTree], *operands: LaneTree) -> LaneTree:
    """Call, from within a kernel, a part that makes choices and so has no derivative.

    When the caller is differentiated and mapped at once, this part still gets full lanes.
    """
    operands, footprint = lax.stop_gradient(operands), _footprint.get()
    direct = custom_vmap(kernel)

    @direct.def_vmap
    @own_settings()
    def rule(size: int, is_mapped: UserTree, *operands: UserTree) -> tuple[UserTree, UserTree]:
        batched = folding_vmap(
            functools.partial(_in_chunks, functools.partial(in_lanes, kernel), footprint)
        )
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
        results = jax.vmap(lambda *x: flip(batched(*flip(x))), axes, axis_size=size)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    return found(direct(*operands))


def found(tree: LaneTree) -> LaneTree:
    """Mark the outcome of a search or an iteration, which the backward pass must not redo."""
    return jax.tree.map(lambda x: checkpoint_name(x, _FOUND), tree)
