"""The greedy descent: merge the cheapest pair, again and again. It returns only its choices.

Every loop is exact, and this module picks the one that suits the job:

- `matrix.py` takes many short mixtures in step, one in each vector lane of a CPU;
- `rows.py` takes one mixture at a time, in memory that is linear in its slots;
- `lazy.py` does the same for components so large that a library prices each pair;
- `tiles.py` suits an accelerator.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...engine.protocols import Weighted
from ...numerics.cholesky import LANES_LIMIT
from ...numerics.types import Components
from ...numerics.xla.chunks import FULL_LANES, choose
from ...numerics.xla.device import in_single_kernel, moved, on_cpu
from ...numerics.xla.dispatch import Effort
from ...numerics.xla.lanes import first, flip, pick, slots
from ...numerics.xla.routines import as_routine, with_loops_rolled
from .lazy import lazy_descent
from .matrix import matrix_descent
from .merges import History, Until, packed
from .rows import row_descent
from .rules import MergeRule
from .tables import Layout
from .tiles import Tiling, tiled_descent

_MATRIX_LIMIT = 256  # slots up to which a pass over all pairs can be quicker than row minima
_MATRIX_NUMBERS = 2**20  # that one mixture may hold, where a vector of them is held at once
_MATRIX_BYTES = 2**17  # of the mixtures in step, up to which several vectors of them are quicker
_TILES_LIMIT = 20_480  # slots, whose tiles take 1.7 GB in float64
_LAZY_LIMIT = 2048  # slots; each merge passes over the keys of all pairs
_VECTOR_BYTES = 32  # with just one vector of pairs, a row's multipliers stay in registers
_WIDEST = 256  # pairs that are priced at once
_LAUNCHES = 100_000  # operations that are worth launching a rule's kernels one by one


def _suits_the_matrix(rule: MergeRule, n: int) -> bool:
    """Row minima price two fifths more pairs, and the passes grow as ``n`` for each pair."""
    is_short = n <= min(108 + rule.operations // 3, _MATRIX_LIMIT)
    return is_short and n * rule.numbers <= _MATRIX_NUMBERS


def descent_effort(rule: MergeRule, n: int) -> Effort:
    """What the descent of one mixture of ``n`` slots takes."""
    tiles = Tiling.of(n).keys if n <= _TILES_LIMIT else 0
    held, operations = n * rule.numbers, n * n * (rule.operations + 20)
    # Full lanes are worth more to the matrix loop than staying in the cache.
    counted = min(held, FULL_LANES) if _suits_the_matrix(rule, n) else held
    return Effort(counted, operations, tiles + held - counted, iterates=True)


def descend(
    rule: MergeRule, weights: Array, components: Components, steps: int, until: Until = Until()
) -> History:
    """The first ``steps`` steps of the descent of each mixture ``weights[n, lanes]``.

    A lane idles from where ``until`` ends it.
    """
    count = jnp.zeros_like(weights[0], jnp.int32)
    limits = Until(
        count + jnp.minimum(until.steps, steps).astype(jnp.int32),
        jnp.zeros_like(weights[0]) + jnp.asarray(until.cost, weights.dtype),
        count + jnp.asarray(until.required, jnp.int32),
    )
    return choose(functools.partial(_descend, rule, steps), weights, components, limits)


def _descend(
    rule: MergeRule, steps: int, weights: Array, components: Components, until: Until
) -> History:
    n, lanes = weights.shape
    if not steps:
        idle = jnp.zeros_like(weights, jnp.int32, shape=(0, lanes))
        return History(idle, idle, idle.astype(weights.dtype))
    state, unit = packed(rule, weights, components)
    if not on_cpu() and n <= _TILES_LIMIT:
        kept, gone, cost = tiled_descent(rule, state, steps)
    else:
        is_full = lanes % _vector(state) == 0
        in_step = on_cpu() and is_full and _suits_the_matrix(rule, n) and not _is_large(state)
        loop = functools.partial(_in_step if in_step else _one_by_one, rule, steps)
        kept, gone, cost = as_routine(loop, state, until._replace(cost=until.cost / unit))
    cost = jnp.where(cost > 0, cost * unit, 0)
    made = slots(cost) < first(until.ends(slots(cost), cost))
    return History(jnp.where(made, kept, gone), gone, jnp.where(made, cost, 0))


def _vector(state: Weighted) -> int:
    return _VECTOR_BYTES // state.weight.dtype.itemsize


def _is_large(state: Weighted) -> bool:
    """Whether a library prices the pairs."""
    return Layout(state).numbers > LANES_LIMIT**2


def _width(rule: MergeRule, state: Weighted) -> int:
    """How many pairs of one mixture to price at once."""
    n, vector = len(state.weight), _vector(state)
    if not on_cpu():
        return n
    if in_single_kernel():
        return vector
    worthwhile = max(_LAUNCHES // max(rule.operations, 1), 2 * vector)
    return math.ceil(min(worthwhile, _WIDEST, n) / vector) * vector


def _one_by_one(rule: MergeRule, steps: int, state: Weighted, until: Until) -> History:
    layout, (n, lanes) = Layout(state), state.weight.shape
    tables = layout.tables(state)
    one: Callable[..., History]
    if on_cpu() and not in_single_kernel() and _is_large(state) and n <= _LAZY_LIMIT:
        one = functools.partial(lazy_descent, rule, layout, steps)
    else:
        one = functools.partial(row_descent, rule, layout, _width(rule, state), steps)
    one = with_loops_rolled(one)
    if lanes == 1:
        return History(*(x[:, None] for x in one(tables, pick(until, 0, -1))))
    apart = moved(lambda tables: tuple(jnp.moveaxis(x, -1, 0)[..., None] for x in tables))(tables)
    if on_cpu():
        return flip(lax.map(lambda given: one(*given), (apart, until)))
    return flip(jax.vmap(one)(apart, until))


def _in_step(rule: MergeRule, steps: int, state: Weighted, until: Until) -> History:
    layout, (n, lanes) = Layout(state), state.weight.shape
    room = _MATRIX_BYTES // (_VECTOR_BYTES * n * (layout.numbers + n // 2))
    vectors = 4 if room >= 4 else 2 if room >= 2 else 1
    width = math.gcd(lanes, vectors * _vector(state)) if in_single_kernel() else lanes

    def split(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, width), -2, 0)

    parts = moved(lambda tree: jax.tree.map(split, tree))((layout.tables(state), until))
    one = with_loops_rolled(functools.partial(matrix_descent, rule, layout, steps))
    found = lax.map(lambda part: one(*part), parts)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(steps, lanes), found)
