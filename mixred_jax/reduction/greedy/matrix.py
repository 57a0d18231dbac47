"""The greedy descent of short mixtures in step, one in each lane of a vector.

The components fill the first places of a table, and the last one moves into the place that a step
frees. So a step prices only what is left, and passes over a triangle of keys that shrinks.

An empty place has the least of all keys with itself, so each lane first drops its padding.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ...engine.protocols import Weighted
from ...numerics.xla.device import fenced, moved
from ...numerics.xla.lanes import greatest, least, slots
from ...numerics.xla.places import Blocked, cut, pasted, read
from .merges import History, Until, cost_of, key_of, merged, no_pair
from .rules import MergeRule
from .tables import Layout, Tables

State = TypeVar("State")

_TILE = 4  # places on a side of the square of keys that a pass takes at once
_ROW = 1 << 10  # two places go in one integer, as ``row * _ROW + column``
_EMPTY = 0  # the key of an empty place with itself; those of pairs are raised by one


class _Search(NamedTuple):
    """The last place is spare. It holds the newest component, and its row of keys."""

    table: Blocked  # a block for each place. Its last part says which slot is there.
    keys: Array  # [places, places, lanes, 1], of which the tiles up to the diagonal count
    kept: Array  # the places of the last merge, whose keys are out of date
    gone: Array
    count: Array  # of the places in use
    record: Array  # [steps, 3, lanes, 1]: kept, gone and key
    going: Array


def _each_lane(lanes: int, step: Callable[[Array, State], State], state: State) -> State:
    return lax.fori_loop(jnp.int32(0), jnp.int32(lanes), step, state)


def _pair_at(table: Blocked, kept: Array, gone: Array) -> tuple[Tables, Tables]:
    def copy(lane: Array, pair: Blocked) -> Blocked:
        for k, places in enumerate((kept, gone)):
            pair = pair.with_part(k, lane, table.column(read(places[:, 0], lane), lane))
        return pair

    pair = _each_lane(table.width, copy, Blocked(tuple(x[:2] for x in table.tables)))
    return pair.block(0), pair.block(1)


def _placed(table: Blocked, sources: list[Tables], places: list[Array]) -> Blocked:
    def copy(lane: Array, table: Blocked) -> Blocked:
        for source, at in zip(sources, places, strict=True):
            column = Blocked(tuple(x[None] for x in source)).column(0, lane)
            table = table.with_part(read(at[:, 0], lane), lane, column)
        return table

    return _each_lane(table.width, copy, table)


def _priced(rule: MergeRule, layout: Layout, search: _Search, first: Array, stop: Array) -> Array:
    """The keys with new rows from ``first`` to ``stop``."""

    @fenced
    def keys_of(one: Weighted, table: Blocked, place: Array) -> Array:
        return key_of(rule.cost(one, layout.state_at(table, place)))[None, None] + 1

    def price(row: Array, keys: Array) -> Array:
        one = moved(layout.state_at)(search.table, row)

        def pair(place: Array, keys: Array) -> Array:
            return pasted(keys, (row, place), keys_of(one, search.table, place))

        own = jnp.where(one.weight > 0, no_pair(keys), _EMPTY)
        keys = pasted(keys, (row, row), own[None, None])
        return lax.fori_loop(0 * row, jnp.minimum(row, search.count), pair, keys)

    return lax.fori_loop(first, stop, price, search.keys)


@fenced
def _changed_rows(keys: Array, kept: Array, gone: Array, count: Array) -> tuple[list[Array], Array]:
    """The rows of the component that moved and of the new one, each negative in its own place."""
    last, new = (cut(keys, (row,), (1,)) for row in (count, len(keys) - 1))
    place, never = slots(last[0]), no_pair(keys)
    last = jnp.where(place == gone, cut(keys, (count, count), (1, 1)) | ~never, last)
    new = jnp.where(place == kept, jnp.where(kept == gone, never, -1), new)
    # Whoever waits for the count writes after these reads, so that XLA need not copy the keys.
    return [jnp.where(place < count, row, never) for row in (last, new)], count


@fenced
def _updated_tile(keys: Array, rows: list[Array], i: Array, j: Array) -> Array:
    tile = cut(keys, (i, j), (_TILE, _TILE))
    for row in rows:
        across, down = cut(row, (0, j), (1, _TILE)), cut(row.swapaxes(0, 1), (i,), (_TILE,))
        tile = jnp.where(across < 0, down, jnp.where(down < 0, across, tile))
    return tile & no_pair(tile)


def _passed_over(search: _Search) -> tuple[Array, Array, Array]:
    """The keys brought up to date, each lane's least, and the corner of its tile."""
    rows, count = _changed_rows(search.keys, search.kept, search.gone, search.count)
    never, lanes = no_pair(search.keys), search.table.width
    keys = pasted(search.keys, (count,), jnp.broadcast_to(never, rows[0].shape))
    keys = pasted(keys, (count & -_TILE, count), jnp.broadcast_to(never, (_TILE, 1, lanes, 1)))

    def update(carry: tuple) -> tuple:
        i, j, keys, key, corner = carry
        tile = _updated_tile(keys, rows, i, j)
        keys, low = pasted(keys, (i, j), tile), least(least(tile))
        # A plain choice between old and new would become a masked store, which can be slow.
        corner = jnp.maximum(corner, jnp.where(low < key, (i * _ROW + j).astype(key.dtype), 0))
        following = i + _TILE * (j == i), jnp.where(j == i, 0, j + _TILE)
        return *following, keys, jnp.minimum(key, low), corner

    start = 0 * count, 0 * count, keys, 0 * search.kept + never, 0 * search.kept
    return lax.while_loop(lambda carry: carry[0] < count, update, start)[2:]


def _places_of(keys: Array, key: Array, corner: Array) -> tuple[Array, Array]:
    """Where in its tile each lane has its least key, the lower place first."""

    def copy(lane: Array, tiles: Array) -> Array:
        at = (*_two_places(read(corner[:, 0], lane)), lane)
        return pasted(tiles, (0, 0, lane), cut(keys, at, (_TILE, _TILE, 1)))

    @fenced
    def find(tiles: Array, key: Array, corner: Array) -> tuple[Array, Array]:
        within = (slots(tiles) * _ROW + slots(tiles[0])).astype(key.dtype)
        i, j = _two_places(corner + greatest(greatest(jnp.where(tiles == key, within, 0))))
        return jnp.minimum(i, j), jnp.maximum(i, j)

    return find(_each_lane(len(key), copy, keys[:_TILE, :_TILE]), key, corner)


def _two_places(both: Array) -> tuple[Array, Array]:
    return both >> (_ROW.bit_length() - 1), both & (_ROW - 1)


def matrix_descent(
    rule: MergeRule, layout: Layout, steps: int, inputs: Tables, until: Until
) -> History:
    """The descent from tables ``[numbers, n, lanes]``, which goes on until all lanes have ended."""
    live = layout.state(inputs).weight[..., None] > 0
    (n, lanes, _), never = live.shape, no_pair(layout.state(inputs).weight)
    spare, extent = n + -n % _TILE, greatest(jnp.where(live, slots(live) + 1, 1)).max()
    until = Until(*(x[:, None] for x in until))

    def take_step(search: _Search) -> _Search:
        table, count = search.table, search.count
        rows = jnp.where(count == extent, 0, spare), jnp.where(count == extent, count, spare + 1)
        keys, key, corner = _passed_over(search._replace(keys=_priced(rule, layout, search, *rows)))
        kept, gone = _places_of(keys, key, corner)
        p, q = _pair_at(table, kept, gone)
        lower, upper = jnp.minimum(p[-1], q[-1]), jnp.maximum(p[-1], q[-1])
        new = *layout.tables(merged(rule, layout.state(p), layout.state(q))), lower
        table = _placed(table, [new, moved(Blocked.block)(table, count - 1)], [kept, gone])
        step, key = n - count, jnp.maximum(key - 1, 0)
        record = pasted(search.record, (step,), jnp.concatenate([lower, upper, key[None]])[None])
        going = ~(until.ends(step, cost_of(key)) | (step + 1 >= until.steps)).all()
        return _Search(table.with_part(spare, 0, new), keys, kept, gone, count - 1, record, going)

    def with_spare(x: Array) -> Array:
        return jnp.pad(x, [(0, spare + 1 - n), *[(0, 0)] * (x.ndim - 1)])

    zero = jnp.broadcast_to(0 * extent.astype(never.dtype), (lanes, 1))
    tables = *(x.swapaxes(0, 1)[..., None] for x in inputs), (slots(live) + zero)[:, None]
    start = _Search(
        Blocked(tuple(map(with_spare, tables))),
        jnp.broadcast_to(zero + never, (spare + 1, spare + 1, lanes, 1)),
        zero - 1,
        zero - 1,
        extent,
        jnp.broadcast_to(zero, (steps, 3, lanes, 1)),
        n - extent < until.steps.max(),
    )
    record = lax.while_loop(lambda search: search.going, take_step, start).record
    kept, gone, key = (record[:, k, :, 0] for k in range(3))
    return History(kept.astype(jnp.int32), gone.astype(jnp.int32), cost_of(key))
