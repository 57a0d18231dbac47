"""Refinement: Lloyd's algorithm, or k-means, with components in the place of points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ...compare.transport import verbs as transport
from ...compare.transport.pricing import Pricing
from ...divergences import KL, Divergence, InLanes
from ...engine.arguments import require_mixture, static_size
from ...engine.results import Result
from ...engine.running import apply
from ...engine.screening import Screened
from ...mixture import Mixture
from ...numerics.elementary import weighted
from ...numerics.groups import Groups
from ...numerics.solvers.driver import repeat
from ...numerics.types import Components
from ...numerics.xla.chunks import choose
from ...numerics.xla.lanes import greatest, select, total
from ..results import REDUCTION_AXES, Reduction
from .clusters import from_partition, recentered, starting_mixture
from .soft import refine_softly

_USUAL_ITERATIONS, _USUAL_SOFT_ITERATIONS = 5, 40


def refine(
    mixture: Mixture,
    start: Mixture | Result,
    divergence: Divergence = KL(),
    *,
    temperature: ArrayLike = 0,
    keep_weights: bool = False,
    max_iterations: int = 10_000,
) -> Reduction:
    """Assign each component to its nearest in ``start``, move those to the barycenters, and repeat.

    By default the cost never exceeds ``relaxed_transport(mixture, start).cost``, and a component
    that is left with no members becomes padding.

    Args:
        mixture: The originals, of ``n`` components.
        start: Any mixtures of ``m`` components, or a `Reduction` to that many.
        divergence: Measures what is nearest, and supplies the barycenters.
        temperature: Above zero, in the units of the divergence, a component is shared out by
            ``softmax(-D / temperature)``, so the result is smooth in ``mixture``. It broadcasts
            over the batch.
        keep_weights: Assign by the plan of `transport`, with ``epsilon=temperature``. The result
            then has the weights of ``start``, whose mass must be that of ``mixture``.
        max_iterations: The most updates of the barycenters. Static.

    Returns:
        A `Reduction` with the slots of ``start``. Where a component is shared out, its label is
        the slot that gets the most of it.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([1.0, 1.0, 2.0], Gaussian([[0.0], [1.0], [9.0]], [[1.0]]))
        >>> result = refine(mixture, Mixture([2.0, 2.0], Gaussian([[-1.0], [2.0]], [[1.0]])))
        >>> result.labels.tolist(), result.mixture.weights.tolist()
        ([0, 0, 1], [2.0, 2.0])
    """
    require_mixture(mixture)
    start = starting_mixture(start)
    transport.require_plan_fits(mixture.slots, start.slots)
    if keep_weights:
        transport.require_solvable(mixture.slots, start.slots)
    smoothing = transport.smoothing(temperature, divergence)
    kernel: Callable[..., Reduction] = _refine
    settings: dict[str, Any] = {}
    if smoothing or keep_weights:
        kernel, settings = refine_softly, {"keep_weights": bool(keep_weights)}
    return apply(
        kernel,
        {"mixture": mixture, "start": start},
        smoothing,
        merges=True,
        slot_axes=REDUCTION_AXES,
        sized_by=1,
        passes=_USUAL_SOFT_ITERATIONS if settings else _USUAL_ITERATIONS,
        refusal=functools.partial(
            transport.explain_refusal,
            mixture,
            start,
            "the temperature",
            temperature,
            otherwise=None if keep_weights else "the start has no component of positive weight",
        ),
        divergence=divergence,
        max_iterations=static_size(max_iterations, "max_iterations"),
        **settings,
    )


class _Search(NamedTuple):
    labels: Array
    centers: Components
    live: Array  # which centers still have members
    cost: Array
    moving: Array


def _refine(
    mixture: Screened, start: Screened, divergence: InLanes, max_iterations: int
) -> Reduction:
    first, size = (start.weights, start.floored), len(start.weights)
    search = functools.partial(_lloyd, divergence, max_iterations)
    labels, centers, converged = choose(search, mixture.weights, mixture.floored, *first)
    result = from_partition(mixture, labels, size, divergence, centers)
    ok = result.ok & transport.can_receive(mixture, start)
    return dataclasses.replace(result, ok=ok, converged=result.converged & converged)


def _lloyd(
    divergence: InLanes,
    max_iterations: int,
    weights: Array,
    components: Components,
    start_weights: Array,
    centers: Components,
) -> tuple[Array, Components, Array]:
    """The labels at which the iteration ends, centers for them, and whether it had settled."""
    costs_to = Pricing.of(divergence, weights, components).ranking(components)

    def recenter(search: _Search) -> _Search:
        groups = Groups(weights, search.labels, len(start_weights))
        centers = recentered(divergence, components, groups, search.centers).components
        centers = select(search.moving, centers, search.centers)
        return search._replace(centers=centers, live=groups.mass > 0)

    def step(old: _Search, count: Array) -> _Search:
        least, labels = transport.nearest(costs_to(old.centers), old.live)
        cost = total(weighted(weights, least))
        changed = greatest(jnp.where(labels != old.labels, weights, 0)) > 0
        # Rounding can make ties change sides for ever, but it cannot lower the cost for ever.
        moving = old.moving & changed & ((cost < old.cost) | (count == 0))
        allowed = count < max_iterations  # the step after the last only sees whether it has settled
        labels = jnp.where(old.moving & allowed, labels, old.labels)
        new = _Search(labels, old.centers, old.live, cost, moving)
        return lax.cond(moving.any() & allowed, recenter, lambda search: search, new)

    none, live = jnp.full_like(weights, -1, jnp.int32), start_weights > 0
    start = _Search(none, centers, live, jnp.zeros_like(weights[0]), greatest(live))
    end = repeat(step, start, lambda s: s.moving, max_iterations + 1, masked=False)
    return end.state.labels, end.state.centers, end.converged
