"""Expectation-maximisation, a chunk of samples at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..engine.results import Result
from ..engine.screening import Screened
from ..families import Product
from ..families.operations import factors, rebuilt, scales
from ..mixture import Mixture
from ..numerics.elementary import epsilon, log, ratio
from ..numerics.solvers.driver import on_demand, repeat
from ..numerics.solvers.fixed_point import with_derivative
from ..numerics.types import UserTree
from ..numerics.xla.blocks import sum_over_blocks
from ..numerics.xla.broadcasting import times
from ..numerics.xla.chunks import found
from ..numerics.xla.device import fenced
from ..numerics.xla.lanes import flip, greatest, total
from .samples import Chunks, DataSet, Model, chunked, for_each_lane, screened


class State(NamedTuple):
    """One mixture in the users' layout, with its components factor by factor."""

    weights: Array
    parts: tuple[UserTree, ...]


class Fit(Result):
    """Mixtures fitted to data.

    Attributes:
        mixture: Live components by falling weight, then padding. Its mass is 1.
        log_likelihood: Of ``mixture``: the sum over the samples, each times its weight.
        aic: ``2 p - 2 log_likelihood``, for the ``p`` free parameters of the live components.
        bic: ``p log(n) - 2 log_likelihood``, where ``n`` is the samples' total weight.
        size: The number of live components.
        iterations: How many steps EM took.
    """

    mixture: Mixture
    log_likelihood: Array
    aic: Array
    bic: Array
    size: Array
    iterations: Array


class Attempt(Result):
    """A fit that may yet be discarded, and so must not warn if it has not converged."""

    fit: Fit


def statistics(model: Model, anchors: Sequence, parts: tuple, responsibilities: Array) -> UserTree:
    """Each component's mass in a chunk, and its weighted statistics."""
    triples = zip(model, anchors, parts, strict=True)
    return responsibilities.sum(1), [e.sums(own, x, responsibilities) for e, own, x in triples]


def means_of(mass: Array, sums: UserTree) -> UserTree:
    """The mean statistics. An empty component borrows the heaviest's, to stay in the domain."""
    source = jnp.where(mass > 0, jnp.arange(len(mass)), mass.argmax())
    return jax.tree.map(lambda x: ratio(x[source].T, mass[source]).T, sums)


def floors_of(model: Model, state: State, data: DataSet) -> list[Array]:
    """One floor for all components, or an axis without variance would favour some of them."""
    return [
        e.floor(jnp.where(state.weights > 0, e.spread(own).T, jnp.inf).min(-1), x, data.shares)
        for e, own, x in zip(model, state.parts, data.parts, strict=True)
    ]


def parameters_of(model: Model, state: State) -> int:
    """The free parameters that one more component brings, its weight included."""
    return 1 + sum(e.free_parameters(own) for e, own in zip(model, state.parts, strict=True))


def log_joint(model: Model, state: State) -> Callable[[tuple], Array]:
    """The function from a chunk's values to the logs ``[k, c]`` of weight times density."""
    densities = [e.densities(own) for e, own in zip(model, state.parts, strict=True)]
    live = state.weights[:, None] > 0
    prior = jnp.where(live, log(jnp.where(live, state.weights[:, None], 1)), -jnp.inf)
    lowest = -jnp.finfo(prior.dtype).max / 2  # a sample that none can explain is shared by all

    @fenced
    def joint(parts: tuple) -> Array:
        logs = sum(density(x) for density, x in zip(densities, parts, strict=True))
        return prior + jnp.maximum(logs, lowest)

    return joint


def posterior(logs: Array, shares: Array | float) -> tuple[Array, Array]:
    """From `log_joint`, each sample's log density, and its responsibilities times its share."""
    top = greatest(lax.stop_gradient(logs))
    chances = jnp.exp(logs - top)
    evidence = total(chances)
    return top + log(evidence), times(chances, shares / evidence)


def _likelihood(model: Model, state: State, chunks: Chunks) -> Array:
    joint = log_joint(model, state)
    return sum_over_blocks(lambda c: (c.shares * posterior(joint(c.values), 1)[0]).sum(), chunks)


def em_step(model: Model, state: State, chunks: Chunks, floors: list[Array]) -> tuple[Array, State]:
    """The mean log-likelihood of ``state``, and the next state."""
    # The estimate does not depend on the anchors, but for rounding.
    joint, anchors = log_joint(model, state), lax.stop_gradient(state.parts)

    def chunk_sums(chunk: Chunks) -> UserTree:
        logs, responsibilities = posterior(joint(chunk.values), chunk.shares)
        sums = statistics(model, anchors, chunk.values, responsibilities)
        return (chunk.shares * logs).sum(), sums

    likelihood, (mass, sums) = sum_over_blocks(chunk_sums, chunks)
    # The statistics of so light a component have underflowed.
    mass = jnp.where(mass > jnp.finfo(mass.dtype).tiny ** 0.5, mass, 0)
    weights = mass / mass.sum()
    factorwise = zip(model, anchors, means_of(mass, sums), floors, strict=True)
    new = tuple(e.estimate(old, means, weights, floor) for e, old, means, floor in factorwise)
    kept = jax.tree.map(lambda x, old: jnp.where(mass > 0, x.T, old.T).T, new, anchors)
    return likelihood, State(weights, kept)


class _Climb(NamedTuple):
    state: State
    likelihood: Array
    milestone: Array  # the likelihood after the last power of 2 of steps
    settled: Array


def climb(
    step: Callable[[State], tuple[Array, State]], start: State, tolerance: Array, most: Array
) -> tuple[State, Array, Array]:
    """EM until the likelihood is where it was a step ago, or after the last power of 2 of steps.

    The latter never ends a steady climb sooner. It ends the cycles into which rounding leads a
    component that is only some roundings wide.

    Returns:
        The last state, whether it has settled, and the number of steps.
    """

    def advance(old: _Climb, count: Array) -> _Climb:
        likelihood, state = step(old.state)
        milestone = jnp.where(count & (count - 1) == 0, old.likelihood, old.milestone)
        change = jnp.abs(likelihood - jnp.stack([old.likelihood, milestone]))
        settled = (change <= tolerance + 2 * epsilon(change) * jnp.abs(likelihood)).any()
        return _Climb(state, likelihood, milestone, settled)

    far = jnp.zeros_like(start.weights[0]) + jnp.inf
    first = _Climb(start, far, far, far < 0)
    end, _, steps = repeat(advance, first, lambda x: ~(x.settled | jnp.isnan(x.likelihood)), most)
    return end.state, end.settled, steps


class _Round(NamedTuple):
    state: State
    floors: list[Array]
    converged: Array
    lowered: Array
    steps: Array


def _converge(
    model: Model, start: State, data: DataSet, chunks: Chunks, tolerance: Array, most: Array
) -> _Round:
    """EM, which goes on over a lower floor for as long as the floor holds a real spike open."""

    def advance(old: _Round, _: Array) -> _Round:
        state, settled, steps = climb(
            lambda x: em_step(model, x, chunks, old.floors), old.state, tolerance, most - old.steps
        )
        floors = []
        for e, own, x, floor in zip(model, state.parts, data.parts, old.floors, strict=True):
            spike = e.narrowest_spike(own, state.weights > 0, x, data.shares, floor)
            floors.append(jnp.minimum(floor, e.floor(spike, x, data.shares)))
        lowered = jnp.stack([(a < b).any() for a, b in zip(floors, old.floors, strict=True)]).any()
        return _Round(state, floors, settled & ~lowered, lowered, old.steps + steps)

    no, zero = jnp.zeros_like(data.ok), jnp.zeros_like(data.ok, jnp.int32)
    first = _Round(start, floors_of(model, start, data), no, ~no, zero)
    return repeat(advance, first, lambda x: x.lowered & (x.steps < most)).state


def _as_fixed_point(model: Model, given: tuple[Chunks, list[Array]], state: State) -> State:
    weights, parts = state
    units = State(jnp.where(weights > 0, weights, 1), tuple(flip(scales(flip(x))) for x in parts))
    return with_derivative(lambda x: em_step(model, x, *given)[1], state, 0, units)


def _fit_one(model: Model, start: Mixture, data: DataSet, tolerance: Array, most: Array) -> Fit:
    first = State(ratio(start.weights, start.mass), factors(start.components))
    chunks = chunked(data.parts, data.shares, start.slots)
    state, floors, converged, _, count = found(
        _converge(model, *lax.stop_gradient((first, data, chunks, tolerance)), most)
    )
    state = on_demand(functools.partial(_as_fixed_point, model), (chunks, floors), state)
    likelihood = data.mass * _likelihood(model, state, chunks)
    order = jnp.argsort(-lax.stop_gradient(state.weights))
    weights, parts = jax.tree.map(lambda x: x[order], state)
    product = isinstance(start.components, Product)
    size = (weights > 0).sum(dtype=jnp.int32)
    parameters = size.astype(weights.dtype) * parameters_of(model, state) - 1
    return Fit(
        Mixture.unchecked(weights, rebuilt(start.components, parts) if product else parts[0]),
        log_likelihood=likelihood,
        aic=2 * parameters - 2 * likelihood,
        bic=parameters * jnp.log(data.mass) - 2 * likelihood,
        size=size,
        iterations=count,
        ok=data.ok & (start.mass > 0) & (tolerance >= 0) & jnp.isfinite(likelihood),
        converged=converged,
    )


def maximize(
    start: Screened, tolerance: Array, most: Array, weights: Array, *parts: Array, model: Model
) -> Attempt:
    """The kernel: EM in each lane, from the mixture ``start``."""
    dtype = jnp.result_type(start.weights, *parts)

    def one(start: Mixture, tolerance: Array, most: Array, weights: Array, parts: tuple) -> Fit:
        start = jax.tree.map(lambda x: x.astype(dtype), start)
        return _fit_one(model, start, screened(model, weights, parts, dtype), tolerance, most)

    # An invalid start has become an empty one, which `_fit_one` refuses.
    mixture = Mixture.unchecked(start.weights, start.floored)
    fit = for_each_lane(one, mixture, tolerance, most, weights, parts)
    return Attempt(fit, ok=fit.ok, converged=jnp.ones_like(fit.ok))
