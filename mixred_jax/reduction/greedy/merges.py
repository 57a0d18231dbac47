"""What the greedy loops share: their state, their order on pairs, and their record of merges.

Costs are compared as integers, whose minimum is quicker than that of floats, and the largest
integer marks a pair that does not exist.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...engine.protocols import Weighted
from ...numerics.elementary import bits, power_of_two_below
from ...numerics.types import Components
from ...numerics.xla.device import fenced
from ...numerics.xla.lanes import first, greatest, total
from .rules import MergeRule


class History(NamedTuple):
    """Step ``t`` goes from ``n - t`` components to ``n - t - 1``. Leaves are ``[t, lanes]``.

    The merged component takes the lower slot, ``kept``. A mixture with ``k`` slots of padding idles
    through its first ``k`` steps, with ``kept == gone`` and no cost.
    """

    kept: Array
    gone: Array
    cost: Array


class Until(NamedTuple):
    """Where each lane's descent ends early. Each field is traced, and a scalar or ``[lanes]``.

    Steps count as in `History`, idle ones included, so ``steps = n - size`` leaves ``size``.

    Attributes:
        steps: No step from this one on is made.
        cost: The descent ends before the first merge that would cost more,
        required: unless that is one of the first ``required`` steps.
    """

    steps: Array | int = 2**31 - 1
    cost: Array | float = math.inf
    required: Array | int = 0

    def ends(self, step: Array, cost: Array) -> Array:
        """Whether the descent ends before this step."""
        return (step >= self.steps) | ((cost > self.cost) & (step >= self.required))


def packed(rule: MergeRule, weights: Array, components: Components) -> tuple[Weighted, Array]:
    """The loop's state, with weights near 1 so that no cost underflows, and their unit."""
    heaviest = greatest(lax.stop_gradient(weights))
    unit = power_of_two_below(jnp.where(heaviest > 0, heaviest, 1))
    # A live weight stays live, however far it lies below the heaviest.
    weights = jnp.where(weights > 0, jnp.maximum(weights / unit, jnp.finfo(unit.dtype).tiny), 0)
    items = rule.pack(weights, components)
    return Weighted(weights, items), unit * jnp.exp(rule.log_unit(items)).astype(unit.dtype)


def padded(state: Weighted, multiple: int, axis: int) -> Weighted:
    """The state with empty slots added along ``axis``, up to a multiple."""

    def pad(x: Array, mode: str) -> Array:
        widths = [(0, 0)] * x.ndim
        widths[axis] = 0, -x.shape[axis] % multiple
        return jnp.pad(x, widths, mode)

    items = jax.tree.map(lambda x: pad(x, "edge"), state.item)
    return Weighted(pad(state.weight, "constant"), items)


def no_pair(like: Array) -> Array:
    """The key of a pair that does not exist, for costs or keys of ``like``'s type."""
    dtype = jnp.dtype(f"int{8 * like.dtype.itemsize}")
    return jnp.asarray(jnp.iinfo(dtype).max, dtype)


def key_of(cost: Array) -> Array:
    """Costs as ordered integers. What rounds below zero is zero, and NaN is infinite."""
    return bits(jnp.where(cost > 0, cost, jnp.where(cost <= 0, 0, jnp.inf)))


def cost_of(key: Array) -> Array:
    """Undo `key_of`."""
    return lax.bitcast_convert_type(key, f"float{8 * key.dtype.itemsize}")


def where_least(so_far: Array, key: Array, place: Array, new_key: Array) -> Array:
    """Where the least key lies, once a search in rising places has met ``new_key`` at ``place``."""
    # A plain choice between old and new would become a masked store, which can be slow.
    return jnp.maximum(so_far, jnp.where(new_key < key, place.astype(so_far.dtype), 0))


def pair_keys(rule: MergeRule, p: Weighted, q: Weighted) -> Array:
    """The keys of pairs, among which those with an empty slot do not exist."""

    def keys(p: Weighted, q: Weighted) -> Array:
        cost = rule.cost(p, q)
        return jnp.where((p.weight > 0) & (q.weight > 0), key_of(cost), no_pair(cost))

    return fenced(keys)(p, q)


def merged(rule: MergeRule, p: Weighted, q: Weighted) -> Weighted:
    return Weighted(p.weight + q.weight, fenced(lambda p, q: rule.merge(p, q))(p, q))


def idle_steps(weights: Array) -> Array:
    """How many steps each lane waits before its first merge."""
    return total((weights == 0).astype(jnp.int32))


def spare_slot(weights: Array) -> Array:
    """An empty slot, which a lane that idles may overwrite."""
    return jnp.minimum(first(weights == 0), len(weights) - 1)
