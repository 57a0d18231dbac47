"""Greedy reduction in which each merge is judged by its transport cost from the original.

Taken literally, that is a linear programme for every pair at every step. The relaxed cost is a
lower bound that is cheap and usually tight, so only the pairs whose bound can still win are solved.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...compare.transport import verbs as transport
from ...compare.transport.pricing import Pricing
from ...divergences import KL, Divergence, InLanes
from ...engine.arguments import require_at_most, static_size
from ...engine.protocols import Weighted
from ...engine.running import apply
from ...engine.screening import Screened
from ...mixture import Mixture
from ...numerics.elementary import epsilon, weighted
from ...numerics.solvers.driver import repeat
from ...numerics.types import Components
from ...numerics.xla.chunks import choose
from ...numerics.xla.lanes import first, least_and_index, select, slots, take, total, window
from ..results import REDUCTION_AXES, Reduction, from_history, replay_step
from .merges import History

#: The most components that `reduce_global` takes.
MAX_COMPONENTS = 128
_MOST_PADDED = 32  # beyond it, padding would cost more than compiling does


def reduce_global(mixture: Mixture, size: int, divergence: Divergence = KL()) -> Reduction:
    """At each step, make the merge that leaves the least `transport` cost from ``mixture``.

    It is still greedy, so it can end worse than `reduce`, and under `KL` the two nearly always
    agree. For a better reduction try `polish` first.

    Args:
        mixture: Any batch of mixtures of up to 128 components. Time grows at least as their fourth
            power.
        size: The slots of the result. Static under ``jax.jit``.
        divergence: The cost of transport, which also supplies the merged component.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> reduce_global(mixture, 2).labels.tolist()
        [0, 0, 1]
    """
    size = static_size(size)
    require_at_most(mixture, MAX_COMPONENTS, "reduce_global", "Use reduce.")
    return apply(
        _reduce_global,
        {"mixture": mixture},
        divergence=divergence,
        merges=True,
        slot_axes=REDUCTION_AXES if mixture.slots <= _MOST_PADDED else None,
        passes=lambda n: n + n * n // 8,
        holds=lambda n: n * n * (2 * n + 4 * mixture.components.numbers),
        size=size,
    )


def _reduce_global(
    mixture: Screened, size: int, wanted: Array | int, divergence: InLanes
) -> Reduction:
    n = len(mixture.weights)
    search = functools.partial(
        _best_merges, divergence, max(n - wanted, 0) if isinstance(wanted, int) else n - 1
    )
    ends = n - wanted + jnp.zeros_like(mixture.ok, jnp.int32)
    history, converged = choose(search, mixture.weights, mixture.floored, ends)
    result = from_history(mixture, history, size, divergence)
    return dataclasses.replace(result, converged=result.converged & converged)


def _best_merges(
    divergence: InLanes, steps: int, weights: Array, components: Components, ends: Array
) -> tuple[History, Array]:
    """The merges, each with the transport cost that it leaves, and whether every solve ended."""
    n, lanes = weights.shape
    if not steps:
        none = jnp.zeros_like(weights, jnp.int32, shape=(0, lanes))
        return History(none, none, none.astype(weights.dtype)), jnp.ones_like(weights[0], bool)
    low, high = (index.astype(np.int32) for index in np.triu_indices(n, 1))
    pricing = Pricing.of(divergence, weights, components)
    padding = total((weights == 0).astype(jnp.int32))
    spare = jnp.minimum(first(weights == 0), n - 1)

    def after_merging(one: Weighted, state: Weighted) -> Array:
        """``D(original i || the merge of one with slot k)`` as ``[k, i, lanes]``."""
        merged = divergence.merged(one, state).components
        return pricing.matrix(components, merged)

    def step(carry: tuple, t: Array) -> tuple[tuple, tuple[History, Array]]:
        state, costs, pair_costs = carry
        active = (t >= padding) & (t < ends)
        pair, cost, converged = _best_pair(weights, state.weight, costs, pair_costs, active)
        kept, gone = (jnp.where(active, jnp.asarray(x)[pair], spare) for x in (low, high))
        state = replay_step(divergence, state, kept, gone)[0]
        # An idle lane writes to a slot of padding, or has ended: such costs are never read.
        costs = jnp.where(slots(costs) == kept, _column(pair_costs, pair), costs)
        row = after_merging(take(state, kept[None]), state)
        pair_costs = jnp.where(
            low[:, None, None] == kept,
            row[high],
            jnp.where(high[:, None, None] == kept, row[low], pair_costs),
        )
        return (state, costs, pair_costs), (History(kept, gone, cost), converged)

    state = Weighted(weights, components)
    rows = lax.map(
        lambda j: after_merging(window(state, j, 1), state), jnp.arange(n, dtype="int32")
    )
    start = state, pricing.matrix(components, components), rows[low, high]
    history, converged = lax.scan(step, start, jnp.arange(steps, dtype=jnp.int32))[1]
    return history, converged.all(0)


def _column(pair_costs: Array, pair: Array) -> Array:
    return jnp.take_along_axis(pair_costs, pair[None, None], 0)[0]


class _Search(NamedTuple):
    bounds: Array  # of the pairs that have not been solved
    pair: Array
    cost: Array
    converged: Array


def _best_pair(
    source: Array, target: Array, costs: Array, pair_costs: Array, active: Array
) -> tuple[Array, Array, Array]:
    """The pair whose merge leaves the least transport cost, that cost, and whether solves ended.

    ``costs[k, i]`` leads from original ``i`` to slot ``k``, and ``pair_costs[p, i]`` to the merge
    of pair ``p``, in row order.
    """
    low, high = (jnp.asarray(index, jnp.int32) for index in np.triu_indices(len(target), 1))
    largest, slot = jnp.finfo(costs.dtype).max, slots(target)

    reach = _nearest_outside(costs, target > 0, low[:, None, None], high[:, None, None])
    bounds = total(weighted(source, jnp.minimum(reach, pair_costs)), 1)
    exists = active & (target[low] > 0) & (target[high] > 0)
    bounds = jnp.where(exists, jnp.where(bounds < largest, bounds, largest), jnp.inf)

    def can_win(search: _Search) -> Array:
        # A tie within rounding is no win, or equal components would have every pair solved.
        best = search.cost
        bar = jnp.where(best < jnp.inf, best - 8 * epsilon(best) * abs(best), best)
        return search.bounds.min(0) < bar

    def try_next(old: _Search, _: Array) -> _Search:
        pair, is_open = least_and_index(old.bounds)[1], can_win(old)
        kept, gone = low[pair], high[pair]
        merged = jnp.where(slot == kept, target + take(target, gone), target) * (slot != gone)
        candidate = jnp.where(slot[:, None] == kept, _column(pair_costs, pair), costs)
        cost, _, ended = transport.solve(candidate, source * is_open, merged * is_open)
        cost = jnp.where(cost < largest, cost, largest)
        bounds = jnp.where(slots(old.bounds) == pair, jnp.inf, old.bounds)
        pair, cost = select(cost < old.cost, (pair, cost), (old.pair, old.cost))
        return _Search(bounds, pair, cost, old.converged & ended)

    none, worst = jnp.zeros_like(active, jnp.int32), jnp.full_like(source[0], jnp.inf)
    best = repeat(try_next, _Search(bounds, none, worst, active), can_win).state
    return best.pair, jnp.where(active, best.cost, 0), best.converged | ~active


def _nearest_outside(costs: Array, live: Array, one: Array, other: Array) -> Array:
    """For each pair of slots, each original's least cost to a live slot that is neither."""
    remaining, ranked = jnp.where(live[:, None] & (costs < jnp.inf), costs, jnp.inf), []
    for _ in range(3):
        ranked.append(least_and_index(remaining))
        remaining = jnp.where(slots(costs) == ranked[-1][1], jnp.inf, remaining)
    reach = ranked[2][0]
    for cost, slot in ranked[1::-1]:
        reach = jnp.where((slot == one) | (slot == other), reach, cost)
    return reach
