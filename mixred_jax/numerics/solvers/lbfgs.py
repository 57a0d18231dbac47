"""Local minima of many small problems in step, with implicit derivatives.

This is L-BFGS in the lane layout. The libraries' versions take one problem, and under ``vmap`` they
transpose their whole memory at each step. A chart's coordinates are such that a step of 1 is large,
and an objective maps its points to ``[*lanes]``, with values of order 1.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..elementary import epsilon, ratio
from ..xla.lanes import greatest, select, total
from ..xla.routines import keep_out_of_routines
from . import linear
from .charts import Chart, Point
from .driver import CONVERGED, FAILED, RUNNING, implicit, repeat, with_slope_of
from .fixed_point import Limits

_MEMORY = 8
_LONGEST_STEP = 2.0
_SUFFICIENT_DECREASE = 1e-4


class Minimum(NamedTuple, Generic[Point]):
    point: Point
    value: Array
    converged: Array


class _Pair(NamedTuple):
    """A step, the change of the gradient along it, and one over their product."""

    move: Array
    turn: Array
    weight: Array


class _Search(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    step: Array  # the next one to try
    memory: _Pair  # the oldest first
    status: Array


def _value_and_gradient(
    objective: Callable[[Point], Array], chart: Chart[Point], x: Array
) -> tuple[Array, Array]:
    value, pull_back = jax.vjp(lambda x: objective(chart.at(x)), x)
    return value, pull_back(jnp.ones_like(value))[0]


def _newton_step(memory: _Pair, scale: Array, gradient: Array) -> Array:
    """The two-loop recursion: ``gradient`` over the curvature, which is ``1 / scale`` if unseen."""

    def back(x: Array, pair: _Pair) -> tuple[Array, Array]:
        share = pair.weight * total(pair.move * x)
        return x - share * pair.turn, share

    def forth(x: Array, given: tuple[_Pair, Array]) -> tuple[Array, None]:
        pair, share = given
        return x + (share - pair.weight * total(pair.turn * x)) * pair.move, None

    x, shares = lax.scan(back, gradient, memory, reverse=True)
    return lax.scan(forth, scale * x, (memory, shares))[0]


def minimize(
    objective: Callable[[Point], Array],
    chart: Chart[Point],
    limits: Limits,
    reach: Array | float = 1.0,
) -> Minimum[Point]:
    """Descend from the chart's origin, never to a worse point. This has no derivative.

    ``reach`` guesses, for each coordinate, one over the square root of the curvature.
    """
    keep_out_of_routines()  # in one, LLVM's loop passes can take minutes over this search
    origin, eps = chart.origin, epsilon(chart.origin)

    def advance(old: _Search, count: Array) -> _Search:
        x = old.x + old.step
        value, gradient = _value_and_gradient(objective, chart, x)
        slope, end_slope = total(old.gradient * old.step), total(gradient * old.step)
        # Near the minimum the values agree to rounding, and only the slopes show progress.
        level = (value <= old.value + 100 * eps * (1 + jnp.abs(value))) & (end_slope < -0.9 * slope)
        better = (value <= old.value + _SUFFICIENT_DECREASE * slope) | level
        better &= jnp.isfinite(value + total(gradient))

        # Curvature that is not positive would spoil the memory, so start afresh with a longer step.
        curved, steepest = end_slope > slope, gradient * reach
        move, turn = old.step / reach, (gradient - old.gradient) * reach
        curvature = total(move * turn)
        latest = _Pair(move, turn, ratio(1, curvature))
        memory = jax.tree.map(
            lambda new, kept: jnp.where(curved, jnp.concatenate([kept[1:], new[None]]), 0),
            latest,
            old.memory,
        )
        longer = ratio(2 * greatest(jnp.abs(old.step)), greatest(jnp.abs(steepest * reach)))
        afresh = jnp.where(count == 0, jnp.minimum(1, lax.rsqrt(total(steepest**2))), longer)
        scale = jnp.where(curved, ratio(curvature, total(turn**2)), afresh)
        step = -reach * _newton_step(memory, scale, steepest)
        step *= jnp.minimum(1, _LONGEST_STEP / greatest(jnp.abs(step)))

        moved = _Search(x, value, gradient, step, memory, old.status)
        new = select(better, moved, old._replace(step=old.step / 3))
        short = greatest(jnp.abs(new.step)) <= limits.tolerance
        allowed = 100 * jnp.maximum(limits.tolerance, eps**0.5) * jnp.maximum(1, jnp.abs(new.value))
        stationary = (greatest(jnp.abs(new.gradient)) <= allowed) & (new.value < jnp.inf)
        status = jnp.where(short, jnp.where(stationary, CONVERGED, FAILED), old.status)
        return new._replace(status=status)

    zero = jnp.zeros_like(origin)
    blank = _Pair(*(jnp.broadcast_to(x, (_MEMORY, *x.shape)) for x in (zero, zero, zero[0])))
    start = _Search(
        origin, zero[0] + jnp.inf, zero, zero, blank, zero[0].astype(jnp.int32) + RUNNING
    )
    end = repeat(advance, start, lambda s: s.status == RUNNING, limits.steps).state
    return Minimum(chart.at(end.x), end.value, end.status == CONVERGED)


def with_derivative(
    objective: Callable[[Point], Array],
    chart: Chart[Point],
    minimum: Point,
    reach: Array | float = 1.0,
) -> Point:
    """The ``minimum`` at the chart's origin, differentiable in what ``objective`` closes over."""

    def slope(x: Array) -> Array:
        return reach * _value_and_gradient(objective, chart, reach * x)[1]

    # The chart gives its center back only up to rounding, so only its change is used.
    moved = chart.at(reach * implicit(slope, chart.origin / reach, linear.solve))
    return with_slope_of(minimum, moved)
