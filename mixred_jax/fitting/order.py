"""The order of least BIC, along a merge tree that is refitted as it grows.

Merges are priced by the likelihood that they lose on the data. `reduce`'s pair bound would join
two small clusters before the two halves of a large one.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..families.operations import match_moments, resolved
from ..numerics.elementary import epsilon, log
from ..numerics.groups import Groups
from ..numerics.solvers.driver import repeat
from ..numerics.types import LaneTree, UserTree
from ..numerics.xla.blocks import sum_over_blocks
from ..numerics.xla.lanes import flip, pick, select
from .em import State, climb, em_step, floors_of, log_joint, parameters_of, posterior
from .samples import Chunks, DataSet, Model, chunked, for_each_lane, screened
from .starts import k_means_start

# EM's steps after a round of merges, while there are components to spare and from then on.
_HASTY_STEPS, _CAREFUL_STEPS = 4, 50
_SETTLED = 0.02  # of one component's penalty: EM has settled when a step gains less
_LEAST_TOLERANCE = 1e-4
_MERGED_SHARE = 3  # one round merges at most one in so many components


class _Merges(NamedTuple):
    """For each component, the one to merge it with, the result, and the likelihood that is lost."""

    partner: Array
    merged: State
    loss: Array


def _partners(model: Model, state: State, chunks: Chunks) -> tuple[Array, Array]:
    """The mean log-likelihood, and for each component the other that best explains its samples."""
    joint, live = log_joint(model, state), state.weights > 0

    def scores(chunk: Chunks) -> tuple[Array, Array]:
        logs = joint(chunk.values)
        evidence, responsibilities = posterior(logs, chunk.shares)
        explained = responsibilities @ jnp.where(live[:, None], logs - evidence, 0).T
        return (chunk.shares * evidence).sum(), explained

    likelihood, explained = sum_over_blocks(scores, chunks)
    allowed = live & ~jnp.eye(len(live), dtype=bool)
    return likelihood, jnp.where(allowed, explained, -jnp.inf).argmax(1)


def _priced(model: Model, state: State, partner: Array, chunks: Chunks) -> _Merges:
    live = state.weights > 0
    weights, parts = flip(jax.tree.map(lambda x: jnp.stack([x, x[partner]], 1), state))
    pairs = Groups(weights)
    centers = tuple(flip(pick(resolved(match_moments(part, pairs)), 0, -2)) for part in parts)
    merged = State(pairs.mass[0], centers)
    joint = log_joint(model, jax.tree.map(lambda *x: jnp.concatenate(x), state, merged))

    def losses(chunk: Chunks) -> Array:
        before, after = jnp.split(joint(chunk.values), 2)
        evidence, chances = posterior(before, 1)
        rest = 1 - chances - chances[partner]
        rest = jnp.where(rest > 8 * epsilon(rest), rest, 0)
        kept = rest + jnp.exp(jnp.minimum(after - evidence, 80))
        return -log(jnp.maximum(kept, jnp.finfo(kept.dtype).tiny)) @ chunk.shares

    loss = jnp.fmin(sum_over_blocks(losses, chunks), jnp.finfo(weights.dtype).max)
    return _Merges(partner, merged, jnp.where(live, loss, jnp.inf))


def _chosen(merges: _Merges, penalty: Array, most: Array) -> Array:
    """The cheapest merge, and those that lower the BIC and are cheaper than any that they touch."""
    own, partner, loss = jnp.arange(len(merges.loss)), merges.partner, merges.loss
    precedes = (loss < loss[:, None]) | ((loss == loss[:, None]) & (own < own[:, None]))
    touches = (own == partner[:, None]) | (partner == own[:, None]) | (partner == partner[:, None])
    free = ~(precedes & touches).any(1) & ((loss < penalty) | ~precedes.any(1))
    return free & ((precedes & free).sum(1) < most)


def _made(state: State, merges: _Merges, chosen: Array) -> State:
    weights, parts = flip(select(chosen, flip(merges.merged), flip(state)))
    gone = (chosen & (merges.partner == jnp.arange(len(chosen))[:, None])).any(1)
    return State(jnp.where(gone, 0, weights), parts)


class _Descent(NamedTuple):
    state: State
    best: State
    score: Array  # of `best`: its mean log-likelihood less the penalty, which is -BIC / 2n
    careful: Array
    running: Array


def _descended(
    model: Model, start: State, data: DataSet, given: Array, min_size: int
) -> tuple[Array, State]:
    """The best score on the way down from ``start``, and the mixture that has it."""
    chunks = chunked(data.parts, data.shares, len(start.weights))
    # Weights count as repeats, but scaling them down does not make the samples fewer.
    count = jnp.maximum(data.mass, 1 / (data.shares**2).sum())
    penalty = parameters_of(model, start) * jnp.log(count) / (2 * count)
    tolerance = jnp.maximum(_SETTLED * penalty, _LEAST_TOLERANCE)

    # A component on a few samples, or on one rounded value, would gain more than any penalty.
    factorwise = list(zip(model, start.parts, data.parts, strict=True))
    floors = [
        f + e.grain(x, given)
        for f, (e, _, x) in zip(floors_of(model, start, data), factorwise, strict=True)
    ]
    cushions = [e.cushion(own, start.weights > 0) for e, own, _ in factorwise]
    fewest = max(e.fewest_samples(x) for e, _, x in factorwise)

    def step(state: State) -> tuple[Array, State]:
        lack = jnp.maximum(1 - state.weights * count / fewest, 0)
        raised = [f + jnp.tensordot(lack, c, 0) for f, c in zip(floors, cushions, strict=True)]
        return em_step(model, state, chunks, raised)

    def advance(old: _Descent, _: Array) -> _Descent:
        most = jnp.where(old.careful, _CAREFUL_STEPS, _HASTY_STEPS)
        state = climb(step, old.state, tolerance, most)[0]
        likelihood, partner = _partners(model, state, chunks)
        merges, size = _priced(model, state, partner, chunks), (state.weights > 0).sum()
        score = likelihood - size * penalty
        score, best = select(score > old.score, (score, state), (old.score, old.best))

        # When no merge pays at once, the best order may be near. Settle before going on.
        careful = old.careful | (size <= min_size) | (merges.loss.min() >= penalty)
        most = jnp.minimum(size - min_size, jnp.maximum(size // _MERGED_SHARE, 1))
        chosen = _chosen(merges, penalty, most) & (careful == old.careful)
        hopeless = likelihood - min_size * penalty < score
        done = (old.careful & ((size <= min_size) | hopeless)) | jnp.isnan(likelihood)
        return _Descent(_made(state, merges, chosen), best, score, careful, ~done)

    no = jnp.zeros_like(data.ok)
    first = _Descent(start, start, jnp.zeros_like(penalty) - jnp.inf, no, ~no)
    end = repeat(advance, first, lambda x: x.running, len(start.weights) + 1).state
    return end.score, end.best


def best_orders(
    keys: Array,
    given: Array,
    weights: Array,
    *parts: Array,
    model: Model,
    size: int,
    min_size: int,
    kind: Hashable,
) -> LaneTree:
    """The kernel: in each lane, the `State` of least BIC from two descents.

    One starts from standardised axes, which suits any units. The other starts from the data's own,
    since standardising hides clusters that lie along a few axes among the noise of the others.
    """

    def one(key: Array, given: Array, weights: Array, parts: tuple[Array, ...]) -> UserTree:
        data = screened(model, weights, parts, jnp.result_type(*parts))

        def descent(choice: tuple[Array, Array]) -> tuple[Array, State]:
            start = k_means_start(choice[0], model, data, given, size, standardized=choice[1])
            return _descended(model, start, data, given, min_size)

        both = jax.random.split(jax.random.wrap_key_data(key, impl=kind))
        scores, states = lax.map(descent, (both, jnp.array([True, False])))
        return jax.tree.map(lambda x: x[scores.argmax()], states)

    return for_each_lane(one, *lax.stop_gradient((keys, given, weights, parts)))
