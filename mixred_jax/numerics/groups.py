"""Weighted averages over groups of slots, of which every barycenter is built."""

import functools
import math
import operator
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .elementary import epsilon, log, ratio
from .xla.device import fenced, on_cpu
from .xla.lanes import (
    IN_BOUNDS,
    at_slots,
    expand,
    flat_places,
    greatest,
    pick,
    slots,
    take,
    total,
    transposed,
)
from .xla.settings import custom_jvp

Tree = TypeVar("Tree")

_LONGEST_SUM = 4096
_MASKING_LIMIT = 12  # up to this many groups, a vector pass for each beats a scalar scatter
_CHOOSING_LIMIT = 16  # and up to this many, it beats a gather
_FEW_LANES = 8  # up to which LLVM unrolls the loop over them, and then does not vectorise it
_WIDE = 32  # numbers in one slot of all lanes, from which vectors of them pay
_ACCELERATOR_MASKING_LIMIT = 256  # where a scatter adds in no fixed order


class Groups(eqx.Module):
    """A partition of weighted slots ``[n, *lanes]`` into ``count`` groups.

    Arrays over members are ``[..., n, *lanes]`` and arrays over groups ``[..., count, *lanes]``.
    Without labels there is one group in each lane, and lanes may have any number of axes.
    """

    weights: Array
    labels: Array | None
    count: int = eqx.field(static=True)
    mass: Array
    shares: Array

    def __init__(self, weights: Array, labels: Array | None = None, count: int = 1) -> None:
        self.weights, self.count = weights, count
        self.labels = None if labels is None else jnp.maximum(labels, 0)
        self.mass = _total(weights, self.labels, count, self.axis)
        self.shares = ratio(weights, _spread(self.mass, self.labels))

    @property
    def axis(self) -> int:
        return -self.weights.ndim

    def total(self, values: Array) -> Array:
        """Each group's plain sum."""
        return _total(values, self.labels, self.count, self.axis)

    def mean(self, values: Array) -> Array:
        """Each group's weighted mean.

        An empty group gets the first slot's value, which keeps whatever follows in its domain.
        """
        summed = self.total(self.shares * values)
        return jnp.where(self.mass > 0, summed, pick(values, slice(1), self.axis))

    def greatest(self, values: Array) -> Array:
        """Each group's largest live value, or ``-inf`` if it has none. It has no derivative."""
        values = jnp.where(self.weights > 0, lax.stop_gradient(values), -jnp.inf)
        if self.labels is None:
            return expand(greatest(values, self.axis), self.axis)
        start = jnp.full((*values.shape[:-2], self.count, values.shape[-1]), -jnp.inf, values.dtype)
        return at_slots(start, self.labels).max(values)

    def spread(self, tree: Tree) -> Tree:
        """Hand each member its group's value."""
        return jax.tree.map(lambda x: _spread(x, self.labels), tree)

    def reweighted(self, weights: Array) -> "Groups":
        return Groups(weights, self.labels, self.count)

    def tilted(self, logs: Array) -> tuple["Groups", Array]:
        """The groups with the weights ``shares * exp(logs)``, and the log of each one's total."""
        top = self.greatest(logs)
        own_top = self.spread(top)
        excess = jnp.where((self.weights > 0) & jnp.isfinite(own_top), logs - own_top, 0)
        tilted = self.reweighted(self.shares * jnp.exp(excess))
        return tilted, jnp.where(
            self.mass > 0, top + log(jnp.where(self.mass > 0, tilted.mass, 1)), 0
        )


def centered(means: Array, groups: Groups) -> tuple[Array, Array]:
    """Each group's mean, and its members' offsets from it, which owe nothing to the origin."""
    anchor = lax.stop_gradient(groups.mean(means))
    offsets = means - groups.spread(anchor)
    shift = groups.mean(offsets)
    # The second average finds the rounding of the first. Its own goes too, where that is all that
    # keeps the mean from being a float, so equal means come back exactly and with no offsets.
    slip = lax.stop_gradient((anchor + shift) - anchor - shift)
    shift += jnp.where(abs(slip) < epsilon(slip) ** 0.5 * abs(shift), slip, 0)
    return anchor + shift, offsets - groups.spread(shift)


def _total(values: Array, labels: Array | None, count: int, axis: int) -> Array:
    if labels is None:
        return expand(total(values, axis), axis)
    return _segment_sum(values, labels, jnp.arange(count, dtype=labels.dtype)[:, None])


def _is_masked(count: int, values: Array) -> bool:
    if not on_cpu():
        return count <= _ACCELERATOR_MASKING_LIMIT
    return count <= _MASKING_LIMIT and values.shape[-1] > _FEW_LANES


def _scattered_sum(values: Array, labels: Array, names: Array) -> Array:
    start = jnp.zeros((*values.shape[:-2], len(names), values.shape[-1]), values.dtype)
    return at_slots(start, labels).add(values, mode="promise_in_bounds")


def _sum_by_rows(values: Array, labels: Array, names: Array) -> Array:
    """`_scattered_sum` with each member's numbers side by side, where a CPU adds them at once."""
    *event, n, lanes = values.shape
    if not on_cpu() or not event or math.prod(event) * lanes < _WIDE:
        return _scattered_sum(values, labels, names)
    rows = transposed(values.reshape(-1, n * lanes))
    places = flat_places(labels).ravel()
    sums = jnp.zeros((len(names) * lanes, math.prod(event)), values.dtype)
    return transposed(sums.at[places].add(rows, **IN_BOUNDS)).reshape(*event, -1, lanes)


@custom_jvp
@fenced
def _segment_sum(values: Array, labels: Array, names: Array) -> Array:
    if not _is_masked(len(names), values):
        # A long running sum drifts by 0.1% in float32, so each group gets several short ones.
        parts = max(len(labels) // (4 * len(names)), 1) if len(labels) > _LONGEST_SUM else 1
        sums = _sum_by_rows(
            values, slots(labels) % parts * len(names) + labels, names.repeat(parts)
        )
        return total(sums.reshape(*sums.shape[:-2], parts, len(names), -1), -3)

    # Masked a slice at a time, so that only an eighth of members by groups is ever written.
    n, step = len(labels), -(-len(labels) // 8)

    def masked(start: int) -> Array:
        some = slice(start, start + step)
        return jnp.where(labels[some, None] == names, values[..., some, None, :], 0)

    whole = n // step * step
    summed = total(functools.reduce(operator.add, map(masked, range(0, whole, step))), -3)
    return summed + total(masked(whole), -3) if whole < n else summed


@_segment_sum.defjvp
def _segment_sum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The scatter transposes to a gather, which needs no array of members by groups.
    return _segment_sum(*primals), _scattered_sum(tangents[0], *primals[1:])


def _spread(values: Array, labels: Array | None) -> Array:
    if labels is None:
        return values
    *event, count, lanes = values.shape
    is_few = on_cpu() and count <= _CHOOSING_LIMIT and math.prod(event) * lanes >= _WIDE
    return _chosen(values, labels) if is_few else take(values, labels)


@custom_jvp
@fenced
def _chosen(values: Array, labels: Array) -> Array:
    """`take`, by a choice among all the groups' values."""
    shape = (*values.shape[:-2], *labels.shape)
    options = [
        jnp.broadcast_to(x, shape)
        for x in lax.split(values, [1] * values.shape[-2], values.ndim - 2)
    ]
    return lax.select_n(jnp.broadcast_to(labels, shape), *options)


@_chosen.defjvp
def _chosen_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _chosen(*primals), take(tangents[0], primals[1])
