"""West's reducers, which merge the least important component into its nearest neighbour."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..divergences import ISE, Divergence, InLanes
from ..divergences.likeness import Likeness
from ..divergences.overlap import log_likeness
from ..engine.arguments import Batched, require_divergence, setting, size_range
from ..engine.protocols import Weighted
from ..engine.running import apply
from ..engine.screening import Screened
from ..engine.units import Quantity, Scaled, as_scaled, comparable, in_unit
from ..mixture import Mixture
from ..numerics.elementary import log
from ..numerics.groups import Groups
from ..numerics.types import Components
from ..numerics.xla.chunks import choose
from ..numerics.xla.device import fenced, on_cpu, single_kernel
from ..numerics.xla.lanes import expand, least_and_index, put, slots, take, total
from ..reduction.removal import Measured, least_live, measured, shares_of
from ..reduction.results import REDUCTION_AXES, Reduction
from .common import (
    from_owners,
    is_elementary,
    matched,
    own_slots,
    require_gaussians,
)


class _Method(NamedTuple):
    enhanced: bool
    divergence: InLanes
    min_size: int | None  # where merging may go on below the size
    elementary: bool


def west(
    mixture: Mixture,
    size: int,
    divergence: Divergence = ISE(),
    *,
    max_distance: ArrayLike | None = None,
    min_size: int = 1,
) -> Reduction:
    """Merge the lightest component with its nearest neighbour (West, 1993).

    Args:
        mixture: Gaussian mixtures.
        size: The slots of the result. Static.
        divergence: The unweighted distance from the lightest component to another.
        max_distance: With it ``size`` is a cap, and merging goes on below it until the neighbour is
            at least this far away.
        min_size: Where merging ends if ``max_distance`` has not stopped it. Static.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.4, 0.5, 0.1], Gaussian([[0.0], [0.5], [3.0]], [[1.0]]))
        >>> west(mixture, 2).labels.tolist()
        [0, 1, 1]
    """
    return _run("west", mixture, size, divergence, max_distance, min_size)


def enhanced_west(
    mixture: Mixture,
    size: int,
    divergence: Divergence = ISE(),
    *,
    max_distance: ArrayLike | None = None,
    min_size: int = 1,
) -> Reduction:
    """`west`, with the least ``weight / det(covariance)`` as the lightest.

    It is the first stage of COWA (Chen, Chang and Smith, 2010).

    Examples:
        >>> from mixred_jax import Gaussian
        >>> components = Gaussian([[0.0], [0.5], [3.0]], [[[1.0]], [[1.0]], [[0.1]]])
        >>> enhanced_west(Mixture([0.4, 0.5, 0.1], components), 2).labels.tolist()
        [0, 0, 1]
    """
    return _run("enhanced_west", mixture, size, divergence, max_distance, min_size)


def _run(
    name: str,
    mixture: Mixture,
    size: int,
    divergence: Divergence,
    limit: ArrayLike | None,
    min_size: int,
) -> Reduction:
    require_gaussians(mixture, name)
    require_divergence(divergence, mixture.components, merging=False)
    size, min_size = size_range(size, min_size)
    in_lanes, operand = (
        divergence.in_lanes(),
        setting(0 if limit is None else limit, "max_distance"),
    )
    elementary = is_elementary(mixture.components) and isinstance(in_lanes, Likeness)
    lowest = None if limit is None else min_size
    return apply(
        _west,
        {"mixture": mixture},
        [Batched(as_scaled(operand.tree), operand.batch_shape)],
        slot_axes=REDUCTION_AXES,
        size=size,
        method=_Method(name == "enhanced_west", in_lanes, lowest, elementary),
    )


def _west(
    mixture: Screened, limit: Scaled, size: int, wanted: Array | int, method: _Method
) -> Reduction:
    search = functools.partial(_owners, method)
    room = wanted + jnp.zeros_like(mixture.ok, jnp.int32)
    owners = choose(search, mixture.weights, mixture.floored, limit, room)
    result = from_owners(mixture, owners, size)
    return dataclasses.replace(result, ok=result.ok & (limit.value >= 0))


def _distances(divergence: InLanes, p: Measured, q: Measured) -> Quantity:
    if not isinstance(divergence, Likeness):
        return divergence.quantity(p.component, q.component)
    cross = log_likeness(p.component, q.component)
    return divergence.of_likenesses(2 * p.log_norm, cross, 2 * q.log_norm)


def _owners(
    method: _Method, weights: Array, components: Components, limit: Scaled, wanted: Array
) -> Array:
    n, slot = len(weights), slots(weights)
    log_unit = method.divergence.log_unit(components, Groups(weights))
    bar = in_unit(limit) if log_unit is None else comparable(limit, log_unit[0])
    padding = total((weights == 0).astype(jnp.int32))

    @fenced
    def importance(shares: Array, log_norms: Array) -> Array:
        # A Gaussian's length is its determinant to the power -1/4, up to a constant.
        return least_live(log(shares) + 4 * log_norms if method.enhanced else shares, shares > 0)

    @fenced
    def distances(lightest: Measured, items: Measured, shares: Array, i: Array) -> Array:
        values = comparable(_distances(method.divergence, expand(lightest, -2), items), log_unit)
        return least_live(values, (shares > 0) & (slot != i))

    @fenced
    def merged(p: Weighted, q: Weighted) -> Measured:
        return measured(matched(*(Weighted(x.weight, x.item.component) for x in (p, q))))

    def step(t: Array, carry: tuple) -> tuple:
        state, owners = carry
        i = least_and_index(importance(state.weight, state.item.log_norm))[1]
        p = take(state, i)
        distance, j = least_and_index(distances(p.item, state.item, state.weight, i))
        # A lane that has stopped meets the same pair again, and so stays stopped.
        active = (t >= padding) & ((t < n - wanted) | (distance < bar))
        q = take(state, j)
        kept, gone = (jnp.where(active, x, n) for x in (jnp.minimum(i, j), jnp.maximum(i, j)))
        shares = jnp.where(slot == gone, 0, state.weight)
        shares = jnp.where(slot == kept, p.weight + q.weight, shares)
        # An idle lane merges with a weight of zero, which writes back what was there.
        new = merged(p, q._replace(weight=jnp.where(active, q.weight, 0)))
        items = put(state.item, jnp.where(active, kept, i), new)
        return Weighted(shares, items), jnp.where(owners == gone, kept, owners)

    def loop(carry: tuple) -> Array:
        start = padding.min() if on_cpu() else jnp.int32(0)
        end = n - wanted.min() if method.min_size is None else jnp.int32(n - method.min_size)
        return lax.fori_loop(start, end, step, carry)[1]

    start = Weighted(shares_of(weights), measured(components)), own_slots(weights)
    return (single_kernel(loop) if method.elementary else loop)(start)
