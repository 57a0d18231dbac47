"""The greedy descent of one mixture by row minima, in time that follows its live components.

A pair belongs to the row of its lighter member, since a light component is the cheapest partner of
many. A row keeps its least key, that pair's partner, and a lower bound on its other keys. When the
partner goes the bound takes over, and the row is priced again only if the bound wins. So each turn
of the loop prices one component against all: an input, a merged pair, or one that was left alone.

The live components fill the first places of a table, the last one moving into the place that a
merge frees, and they are priced a block of places at a time. Memory is linear in the slots.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...engine.protocols import Weighted
from ...numerics.elementary import bits
from ...numerics.xla.device import fenced, in_single_kernel, moved
from ...numerics.xla.lanes import slots, window
from ...numerics.xla.places import Blocked, cut, pasted, read, write
from .merges import History, Until, cost_of, key_of, merged, no_pair, where_least
from .rules import MergeRule
from .tables import Layout, Tables

_UNKNOWN, _NOWHERE = -1, -2  # a partner that has gone, and a place that no partner is in
_RUN = 4  # vectors of keys that are shared out at once


class _Row(NamedTuple):
    """What is known of the pairs of the component in a place, as integers as wide as a key.

    In a place that takes no part, each is `no_pair`, which as a weight is NaN.
    """

    key: Array
    partner: Array  # a place
    bound: Array
    weight: Array


class _Counts(NamedTuple):
    live: Array
    entered: Array
    step: Array
    going: Array


class _Search(NamedTuple):
    table: Blocked
    rows: Array  # [4, places, 1], the fields of a `_Row`
    keys: Array  # [places, 1], of each place's pair with the last turn's component
    origins: Array  # the slot of each place
    best: Array  # the place whose key is least
    record: Array  # [steps + 1, 3]: kept, gone and key; the last takes the turns without a merge
    counts: _Counts


class _Turn(NamedTuple):
    """A component that is to be priced, and how the table changes first."""

    component: Tables
    place: Array
    is_new: Array
    merging: Array
    last: Array  # the place of the component that moves,
    freed: Array  # and where it goes. Without a merge both are ``place``.
    counts: _Counts


class _Least(NamedTuple):
    """For each lane of a vector, the least key of the runs so far, and that of the other runs."""

    key: Array
    start: Array  # of the run
    second: Array

    def lowered(self, keys: Array, start: Array) -> "_Least":
        low = functools.reduce(jnp.minimum, jnp.split(keys, len(keys) // len(self.key)))
        start = where_least(self.start, self.key, start, low)
        second = jnp.minimum(self.second, jnp.maximum(self.key, low))
        return _Least(jnp.minimum(self.key, low), start, second)

    def found(self, key_at: Callable[[Array], Array], run: int) -> tuple[Array, Array, Array]:
        """The least key, its place, and the next to least."""
        key, starts = self.key.min(), self.start + slots(self.key)
        start = _only(self.key == key, starts).min()
        rest = jnp.where(starts == start, self.second, self.key).min()
        keys = jnp.stack([key_at(start + k) for k in range(0, run, len(self.key))])
        index = _only(keys == key, slots(keys).astype(key.dtype)).min()
        return key, start + index * len(self.key), jnp.where(slots(keys) == index, rest, keys).min()


def _only(mask: Array, keys: Array) -> Array:
    """The keys, which are not negative, and outside ``mask`` the key of no pair."""
    return keys | jnp.where(mask, 0, no_pair(keys))


def _block_and_offset(table: Blocked, place: Array) -> tuple[Array, Array]:
    width = jnp.asarray(table.width, place.dtype)
    return lax.div(place, width), lax.rem(place, width)


@moved
def _column(table: Blocked, place: Array) -> Tables:
    return table.column(*_block_and_offset(table, place))


def _rows_at(rows: Array, start: Array, count: int) -> _Row:
    return _Row(*(cut(rows, (k, start), (1, count))[0] for k in range(len(rows))))


def _live_slots(weights: Array) -> tuple[Array, Array]:
    """How many slots are live, and a list that starts with them."""

    def step(carry: tuple[Array, Array, Array], weight: Array) -> tuple[tuple, None]:
        slot, count, found = carry
        return (slot + 1, count + (weight > 0), write(found, count, slot)), None

    # Not a constant, which could become an unused argument of a routine, on which XLA aborts.
    zero = (weights[0] < 0).astype(no_pair(weights).dtype)
    return lax.scan(step, (zero, zero, jnp.broadcast_to(zero, weights.shape)), weights)[0][1:]


def _plan(
    rule: MergeRule, layout: Layout, search: _Search, inputs: Tables, count: Array, until: Until
) -> tuple[_Turn, tuple, Array]:
    """The next turn, what is in its last place, and its line of the record."""
    table, rows, _, origins, best, _, (live, entered, step, _) = search
    entering = entered < count
    i = jnp.where(entering, live, best)
    key, j, *_ = (x[0, 0] for x in _rows_at(rows, i, 1))
    ends = ~entering & until.ends(step, cost_of(key))  # a bound that is too dear ends it too
    merging = ~entering & ~ends & (j != _UNKNOWN)
    j = jnp.where(merging, j, i)
    one, other = read(origins, i), read(origins, j)

    def pair() -> Tables:
        return layout.tables(merged(rule, *(layout.state(_column(table, k)) for k in (i, j))))

    sources = lambda: window(inputs, one, 1), lambda: _column(table, i), pair
    component = lax.switch(jnp.where(entering, 0, 1 + merging.astype(jnp.int32)), sources)
    live, step, freed = live + entering - merging, step + merging, jnp.maximum(i, j)
    counts = _Counts(live, entered + entering, step, ~ends & (step < until.steps))
    last = jnp.where(merging, live, freed)
    turn = _Turn(component, jnp.minimum(i, j), entering | merging, merging, last, freed, counts)
    line = jnp.stack([jnp.minimum(one, other), jnp.maximum(one, other), key])
    return turn, (_column(table, last), cut(rows, (0, last), (4, 1)), read(origins, last)), line


def _priced(rule: MergeRule, layout: Layout, turn: _Turn, table: Blocked, keys: Array) -> Array:
    """The keys of the turn's component with those in all live places."""

    @moved
    def widened(component: Tables) -> Weighted:
        return layout.state(tuple(jnp.repeat(x, table.width, 1) for x in component))

    @fenced
    def keys_of(one: Weighted, table: Blocked, block: Array) -> Array:
        return key_of(rule.cost(one, layout.state_at(table, block)))

    def price(block: Array, keys: Array) -> Array:
        return pasted(keys, (block * table.width,), keys_of(one, table, block))

    one, blocks = (
        widened(turn.component),
        _block_and_offset(table, turn.counts.live + table.width - 1)[0],
    )
    return lax.fori_loop(0 * blocks, blocks, price, keys)


def _own(weight: Array, rows: _Row, keys: Array) -> Array:
    """Those ``keys`` that belong to the row of the turn's component."""
    return _only(cost_of(rows.weight) >= weight, keys)


def _theirs(turn: _Turn, weight: Array, rows: _Row, keys: Array) -> list[Array]:
    """The others' key, partner and bound, once they know of the turn and of its ``keys``."""
    i, j = (jnp.where(turn.merging, place, _NOWHERE) for place in (turn.place, turn.freed))
    lost = (rows.partner == i) | (rows.partner == j)
    key = jnp.where(lost, rows.bound, rows.key)
    partner = jnp.where(rows.partner == turn.last, turn.freed, rows.partner)
    new = _only(cost_of(rows.weight) < jnp.where(turn.is_new, weight, 0), keys)
    partner = jnp.where(new <= key, turn.place, jnp.where(lost, _UNKNOWN, partner))
    return [jnp.minimum(key, new), partner, jnp.minimum(rows.bound, jnp.maximum(key, new))]


def _shared_out(
    turn: _Turn, weight: Array, rows: Array, keys: Array, width: int, run: int
) -> tuple[Array, Array]:
    """The rows with the pairs of the turn's component, and the place whose key is least."""

    @fenced
    def note(turn: _Turn, weight: Array, keys: Array, rows: Array, start: Array) -> tuple:
        old, keys = _rows_at(rows, start, run), cut(keys, (start,), (run,))
        return _theirs(turn, weight, old, keys), _own(weight, old, keys), start

    def share(carry: tuple) -> tuple:
        start, rows, ours, overall = carry
        new, own, start = note(turn, weight, keys, rows, start)
        for k, x in enumerate(new):
            rows = pasted(rows, (k, start), x[None])
        return start + run, rows, ours.lowered(own, start), overall.lowered(new[0], start)

    @fenced
    def results(turn: _Turn, weight: Array, rows: Array, keys: Array, minima: list) -> tuple:
        own = minima[0].found(lambda k: _own(weight, _rows_at(rows, k, 1), read(keys, k)), run)
        key, place, _ = minima[1].found(lambda at: _rows_at(rows, at, 1).key, run)
        row = jnp.stack([*own, bits(weight)]).reshape(4, 1, 1)
        return row, jnp.where(own[0] <= key, turn.place, place)

    zero = turn.counts.live * 0
    never, first = (jnp.broadcast_to(zero + x, (width, 1)) for x in (no_pair(zero), 0))
    start: tuple = zero, rows, *[_Least(never, first, never)] * 2
    _, rows, *minima = lax.while_loop(lambda carry: carry[0] < turn.counts.live, share, start)
    row, best = results(turn, weight, rows, keys, minima)
    return pasted(rows, (0, turn.place), row), best


def row_descent(
    rule: MergeRule, layout: Layout, width: int, steps: int, inputs: Tables, until: Until
) -> History:
    """One mixture's descent, from tables ``[numbers, n, 1]``, with ``width`` places in a block."""
    weights = layout.state(inputs).weight[:, 0]
    n, (count, origins) = len(weights), _live_slots(weights)
    run = width * _RUN if in_single_kernel() else width

    def take_turn(search: _Search) -> _Search:
        # Behind one fence, all that is read comes before any write, so XLA copies no table.
        plan = fenced(functools.partial(_plan, rule, layout))
        turn, (last, its_row, origin), line = plan(search, inputs, count, until)
        table, rows = search.table, pasted(search.rows, (0, turn.freed), its_row)
        for place, column in (turn.freed, last), (turn.place, turn.component):
            table = table.with_part(*_block_and_offset(table, place), column)
        for place in turn.last, turn.place:
            rows = pasted(rows, (0, place), jnp.broadcast_to(no_pair(rows), (4, 1, 1)))
        origins = write(write(search.origins, turn.freed, origin), turn.place, line[0])
        record = write(search.record, jnp.where(turn.merging, search.counts.step, steps), line)
        keys = _priced(rule, layout, turn, table, search.keys)
        weight = layout.state(turn.component).weight[0, 0]
        rows, best = _shared_out(turn, weight, rows, keys, width, run)
        return _Search(table, rows, keys, origins, best, record, turn.counts)

    zero, idle, places = jnp.zeros_like(count), n - count, n + -n % run
    start = _Search(
        Blocked.filled(window(inputs, origins[0], 1), -(-n // width), width),  # valid everywhere
        jnp.broadcast_to(zero + no_pair(zero), (4, places, 1)),
        jnp.broadcast_to(zero, (places, 1)),
        origins,
        zero,
        jnp.broadcast_to(zero, (steps + 1, 3)),
        _Counts(zero, zero, idle, idle < until.steps),
    )
    end = lax.while_loop(lambda search: search.counts.going, take_turn, start)
    kept, gone, key = end.record[:steps].T
    return History(kept.astype(jnp.int32), gone.astype(jnp.int32), cost_of(key))
