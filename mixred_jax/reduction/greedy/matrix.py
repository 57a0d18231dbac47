"""The greedy descent of short mixtures in step, one in each lane of a vector.

The live components fill the first places of a table, and the last one moves into the place that a
merge frees. So a step prices only what is left, and passes over a triangle of keys that shrinks.
A lane with fewer components than the others idles until they have caught up.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...engine.protocols import Weighted
from ...numerics.xla.device import fenced, moved
from ...numerics.xla.lanes import first, greatest, least, slots
from ...numerics.xla.places import Blocked, cut, pasted, read
from ...numerics.xla.routines import with_loops_rolled
from .merges import History, Until, cost_of, key_of, merged, no_pair, where_least
from .rules import MergeRule
from .tables import Layout, Tables

State = TypeVar("State")

_TILE = 4  # places on a side of the square of keys that a pass takes at once
_ROW = 1 << 10  # two places go in one integer, as ``row * _ROW + column``


class _Search(NamedTuple):
    """The last place is spare. It holds the newest component, and its row of keys."""

    table: Blocked  # a block for each place. Its last part says which slot is there.
    keys: Array  # [places, places, lanes, 1], of which the tiles up to the diagonal count
    kept: Array  # the places of the last merge, whose keys are out of date
    gone: Array
    in_use: Array  # how many places
    record: Array  # [steps, 3, lanes, 1]: kept, gone and key
    going: Array


_block = moved(Blocked.block)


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


def _priced(rule: MergeRule, layout: Layout, search: _Search, start: Array, stop: Array) -> Array:
    """The keys with new rows from ``start`` to ``stop``."""

    @fenced
    def keys_of(one: Weighted, table: Blocked, place: Array) -> Array:
        return key_of(rule.cost(one, layout.state_at(table, place)))[None, None]

    @with_loops_rolled  # since large components can make XLA split the routine round it
    def against(one: Weighted, table: Blocked, row: Array, count: Array, keys: Array) -> Array:
        def pair(place: Array, keys: Array) -> Array:
            return pasted(keys, (row, place), keys_of(one, table, place))

        return lax.fori_loop(0 * row, count, pair, keys)

    def price(row: Array, keys: Array) -> Array:
        one = moved(layout.state_at)(search.table, row)
        return against(one, search.table, row, jnp.minimum(row, search.in_use), keys)

    return lax.fori_loop(start, stop, price, search.keys)


@fenced
def _changed_rows(keys: Array, kept: Array, gone: Array, count: Array) -> tuple[list[Array], Array]:
    """The rows of the component that moved and of the new one, each negative in its own place."""
    place, rows = slots(keys[0]), []
    for row, own in (count, gone), (len(keys) - 1, kept):
        marked = jnp.where(place == own, -1, cut(keys, (row,), (1,)))
        rows.append(jnp.where(place < count, marked, no_pair(keys)))
    # Whoever waits for the count writes after these reads, so that XLA need not copy the keys.
    return rows, count


@fenced
def _updated_tile(keys: Array, rows: list[Array], i: Array, j: Array) -> Array:
    tile = cut(keys, (i, j), (_TILE, _TILE))
    for row in rows:
        across, down = cut(row, (0, j), (1, _TILE)), cut(row.swapaxes(0, 1), (i,), (_TILE,))
        tile = jnp.where(across < 0, down, jnp.where(down < 0, across, tile))
    return tile & no_pair(tile)  # which is what the mark, on the diagonal, becomes


def _passed_over(search: _Search) -> tuple[Array, Array, Array]:
    """The keys brought up to date, each lane's least, and the corner of its tile."""
    rows, count = _changed_rows(search.keys, search.kept, search.gone, search.in_use)
    never, lanes = no_pair(search.keys), search.table.width
    keys = pasted(search.keys, (count,), jnp.broadcast_to(never, rows[0].shape))
    keys = pasted(keys, (count & -_TILE, count), jnp.broadcast_to(never, (_TILE, 1, lanes, 1)))

    def update(carry: tuple) -> tuple:
        i, j, keys, key, corner = carry
        tile = _updated_tile(keys, rows, i, j)
        keys, low = pasted(keys, (i, j), tile), least(least(tile))
        corner = where_least(corner, key, i * _ROW + j, low)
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


def _live_first(inputs: Tables, live: Array, places: int) -> tuple[Blocked, Array]:
    """The table, and how many of its places are live in each lane."""
    origins = slots(live) + jnp.zeros_like(live, no_pair(inputs[0]).dtype)
    parts = *(x.swapaxes(0, 1)[..., None] for x in inputs), origins[:, None]
    table = Blocked(tuple(jnp.pad(x, [(0, places - len(x))] + [(0, 0)] * 3) for x in parts))

    def close_up(slot: Array, carry: tuple[Blocked, Array]) -> tuple[Blocked, Array]:
        table, counts = carry
        return _placed(table, [_block(table, slot)], [counts]), counts + read(live, slot)

    start, stop = first(~live).min(), greatest(jnp.where(live, slots(live) + 1, 0)).max()
    return lax.fori_loop(start, stop, close_up, (table, start + 0 * origins[0]))


def matrix_descent(
    rule: MergeRule, layout: Layout, steps: int, inputs: Tables, until: Until
) -> History:
    """The descent from tables ``[numbers, n, lanes]``, which goes on until all lanes have ended."""
    live = layout.state(inputs).weight[..., None] > 0
    (n, lanes, _), until = live.shape, jax.tree.map(lambda x: x[:, None], until)
    spare = n + -n % _TILE
    table, counts = _live_first(inputs, live, spare + 1)
    most, zero = counts.max().astype(jnp.int32), 0 * counts

    def take_step(search: _Search) -> _Search:
        table, count = search.table, search.in_use
        # The first step prices every row, and a later one only the newest component's.
        is_first = count == most
        start, stop = jnp.where(is_first, 1, spare), jnp.where(is_first, count, spare + 1)
        keys = _priced(rule, layout, search, start, stop)
        keys, key, corner = _passed_over(search._replace(keys=keys))
        step, idle = n - count, count > counts
        kept, gone = (jnp.where(idle, count - 1, x) for x in _places_of(keys, key, corner))
        (*p, one_slot), (*q, other_slot) = _pair_at(table, kept, gone)
        lower, upper = jnp.minimum(one_slot, other_slot), jnp.maximum(one_slot, other_slot)
        new = *layout.tables(merged(rule, layout.state(p), layout.state(q))), lower
        table = _placed(table, [new, _block(table, count - 1)], [kept, gone])
        key = jnp.where(idle, 0, key)
        record = pasted(search.record, (step,), jnp.concatenate([lower, upper, key[None]])[None])
        going = ~(until.ends(step, cost_of(key)) | (step + 1 >= until.steps)).all()
        return _Search(table.with_part(spare, 0, new), keys, kept, gone, count - 1, record, going)

    keys = jnp.broadcast_to(zero + no_pair(zero), (spare + 1, spare + 1, lanes, 1))
    record = jnp.broadcast_to(zero, (steps, 3, lanes, 1))
    start = _Search(table, keys, zero - 1, zero - 1, most, record, n - most < jnp.max(until.steps))
    record = lax.while_loop(lambda search: search.going, take_step, start).record
    kept, gone, key = (record[:, k, :, 0] for k in range(3))
    return History(kept.astype(jnp.int32), gone.astype(jnp.int32), cost_of(key))
