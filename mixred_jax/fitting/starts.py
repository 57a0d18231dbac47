"""Where EM starts: the cells of a k-means partition, seeded by greedy k-means++."""

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.elementary import ratio
from ..numerics.solvers.driver import repeat
from ..numerics.types import LaneTree, UserTree
from ..numerics.xla.blocks import sum_over_blocks
from ..numerics.xla.lanes import least_and_index, slots, total
from .em import State, means_of, statistics
from .estimators import FLOOR, summed, usual_spread
from .samples import Chunks, DataSet, Model, chunk_places, chunked, for_each_lane, screened

_LLOYD_STEPS = 30
_LLOYD_TOLERANCE = 1e-3  # the relative fall of the inertia below which EM does better

_Layout: TypeAlias = tuple[Array, Array, Array]  # of `chunk_places`


def _rescaled(features: Array, shares: Array, standardized: Array | bool) -> Array:
    """Each axis in its own standard deviations, which owe nothing to units, or all in one unit."""
    offsets = features - features[:, :1]
    reach = jnp.abs(offsets).max(1, keepdims=True)
    offsets = ratio(offsets, jnp.where(standardized, reach, reach.max()))
    offsets -= (shares * offsets).sum(1, keepdims=True)
    deviation = jnp.sqrt((shares * offsets**2).sum(1, keepdims=True))
    return ratio(offsets, jnp.where(standardized, deviation, 1))


def _distances(centers: Array, x: Array) -> Array:
    """Squared, ``[k, c]``, from differences: an expansion would lose tight, distant clusters."""
    return total((x[:, None] - centers.T[..., None]) ** 2)


def _categorical(key: Array, chances: Array, used: Array) -> Array:
    """For each row, what ``jax.random.categorical`` draws from its first ``used`` columns."""
    rows, columns = (jnp.arange(count, dtype=used.dtype) for count in chances.shape)
    noise = jax.random.gumbel(key, (chances.size,), chances.dtype)
    return (noise[rows[:, None] * used + columns] + jnp.log(chances)).argmax(1)


def _drawn(key: Array, chances: Array, layout: _Layout, count: int) -> Array:
    """``count`` samples, drawn in proportion to ``chances``: first the chunk, then the place.

    Padding changes no draw, so a key gives the same start eagerly as under a trace.
    """
    (first, second), (places, chunks, length) = jax.random.split(key), layout
    chances = jnp.where(places < 0, 0, chances.ravel()[places])
    chunk = _categorical(first, jnp.tile(chances.sum(1), (count, 1)), chunks)
    return places[chunk, _categorical(second, chances[chunk], length)]


def _seeds(key: Array, points: Chunks, layout: _Layout, size: int) -> Array:
    """Each seed is the best of a few draws in proportion to the squared distance from the rest."""
    trials = 2 + int(math.log(size))

    def add_seed(nearest: Array, key: Array) -> tuple[Array, Array]:
        chances = points.shares * jnp.where(nearest < jnp.inf, nearest, 1)
        chunk, place = jnp.divmod(_drawn(key, chances, layout, trials), chances.shape[1])
        candidates = points.values[chunk, :, place]
        options = lax.map(
            lambda x: jnp.minimum(_distances(candidates, x[0]), x[1]), (points.values, nearest)
        )
        best = (options * points.shares[:, None]).sum(2).sum(0).argmin()
        return options[:, best], candidates[best]

    return lax.scan(add_seed, points.shares + jnp.inf, jax.random.split(key, size))[1]


def _members(labels: Array, shares: Array, size: int) -> Array:
    return jnp.where(labels == jnp.arange(size, dtype=labels.dtype)[:, None], shares, 0)


class _Cells(NamedTuple):
    centers: Array
    inertia: Array
    improving: Array


def _lloyd(points: Chunks, centers: Array) -> Array:
    def step(old: _Cells, _: Array) -> _Cells:
        def cell_sums(chunk: Chunks) -> tuple[Array, Array, Array]:
            distance, labels = least_and_index(_distances(old.centers, chunk.values))
            members = _members(labels, chunk.shares, len(centers))
            return members.sum(1), summed(members, chunk.values), (chunk.shares * distance).sum()

        mass, sums, inertia = sum_over_blocks(cell_sums, points)
        moved = jnp.where(mass[:, None] > 0, sums / mass[:, None], old.centers)
        return _Cells(moved, inertia, inertia < old.inertia * (1 - _LLOYD_TOLERANCE))

    far = jnp.zeros_like(points.shares[0, 0]) + jnp.inf
    first = _Cells(centers, far, far > 0)
    return repeat(step, first, lambda cells: cells.improving, _LLOYD_STEPS).state.centers


def _partition(
    key: Array, model: Model, data: DataSet, given: Array, size: int, standardized: Array | bool
) -> Array:
    features = jnp.concatenate([e.features(x) for e, x in zip(model, data.parts, strict=True)])
    points = chunked(_rescaled(features, data.shares, standardized), data.shares, size)
    centers = _lloyd(points, _seeds(key, points, chunk_places(features, size, given), size))
    labels = lax.map(lambda x: least_and_index(_distances(centers, x))[1], points.values)
    return labels.ravel()[: len(data.shares)]


def k_means_start(
    key: Array,
    model: Model,
    data: DataSet,
    given: Array,
    size: int,
    standardized: Array | bool = True,
) -> State:
    """The weights of the cells, and their estimates. Past ``given`` samples all is padding."""
    labels = _partition(key, model, data, given, size, standardized)
    member = jnp.zeros_like(labels, shape=size).at[labels].max(slots(labels))
    anchors = [e.anchors(x[..., member].T) for e, x in zip(model, data.parts, strict=True)]

    def cell_sums(chunk: Chunks) -> UserTree:
        parts, labels = chunk.values
        return statistics(model, anchors, parts, _members(labels, chunk.shares, size))

    mass, sums = sum_over_blocks(cell_sums, chunked((data.parts, labels), data.shares, size))
    components = []
    for estimator, anchor, x, means in zip(
        model, anchors, data.parts, means_of(mass, sums), strict=True
    ):
        # A cell of one point starts as wide as the others, so that it can gather more.
        spread, extent = estimator.sample_spread(anchor, means), estimator.extent(x, data.shares)
        usual = usual_spread(spread, mass >= 0)
        usual = jnp.where(usual > 0, usual, FLOOR * jnp.where(extent > 0, extent, 1))
        floor = jnp.where(spread > 0, FLOOR * spread, usual)
        components.append(estimator.loosened(estimator.estimate(anchor, means, mass, floor)))
    return State(mass, tuple(components))


def starts(
    keys: Array,
    given: Array,
    weights: Array,
    *parts: Array,
    model: Model,
    size: int,
    kind: Hashable,
) -> LaneTree:
    """The kernel: `k_means_start` in each lane."""

    def one(key: Array, given: Array, weights: Array, parts: tuple[Array, ...]) -> State:
        data = screened(model, weights, parts, jnp.result_type(*parts))
        return k_means_start(jax.random.wrap_key_data(key, impl=kind), model, data, given, size)

    return for_each_lane(one, *lax.stop_gradient((keys, given, weights, parts)))
