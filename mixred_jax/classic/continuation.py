"""Progressive Gaussian mixture reduction: grow the approximation along a homotopy.

The target is ``(1 - gamma) g + gamma f``, where ``f`` is the original and ``g`` its moment match.
One Gaussian is exact at ``gamma = 0``. Each round makes one move and descends on the ISE from it:

- *advance* gamma, while the NISE is within its bound or no slot is free;
- *add* a component, when the bound cannot be held;
- at ``gamma = 1``, *drop* one while the bound allows, or *exchange* one while that helps.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..compare.closed_form import log_mixture_likeness
from ..divergences import ISE
from ..divergences.pairs import all_pairs
from ..engine.arguments import setting, static_size
from ..engine.protocols import Weighted
from ..engine.running import apply
from ..engine.screening import Screened
from ..families import DiagonalGaussian
from ..families.operations import match_moments, rebuilt
from ..mixture import Mixture
from ..numerics.elementary import epsilon, log_weighted_sum, ratio
from ..numerics.groups import Groups
from ..numerics.linalg import outer
from ..numerics.solvers.driver import repeat
from ..numerics.xla.chunks import choose
from ..numerics.xla.lanes import (
    first,
    greatest,
    join,
    least_and_index,
    select,
    slots,
    take,
    total,
)
from ..reduction.pruning import compacted
from ..reduction.refine.clusters import log_weights, unit_mass
from ..reduction.refine.density import (
    MOST_EVALUATIONS,
    USUAL_EVALUATIONS,
    Target,
    as_output,
    descend,
    with_derivative,
)
from ..reduction.removal import Measured, cosine, least_live, measured
from ..reduction.results import Reduction
from .common import from_components, mahalanobis, require_gaussians, whitener_of

#: The largest size that `progressive` takes. It makes a few descents for each component.
MAX_SIZE = 64

_SHORTEST_STEP, _LONGEST_STEP = 1 / 32, 1 / 4  # of gamma
_TIGHTEST_ON_THE_WAY = 0.01  # of the bounds before gamma is 1, lest the slots be spent on `g`
_EVALUATIONS_ON_THE_WAY = 30
_SPLIT_DISTANCE = 0.7  # in deviations
_LEAST_GAIN = 0.01  # the share of the NISE that an exchange must remove


def progressive(
    mixture: Mixture,
    size: int,
    *,
    max_error: ArrayLike = 0.0,
    max_iterations: int = MOST_EVALUATIONS,
) -> Reduction:
    """Progressive Gaussian mixture reduction (PGMR; Huber and Hanebeck, 2008), from its outline.

    It starts from one Gaussian, blends the original in step by step while it keeps the ISE at a
    minimum, and adds a component whenever the `NISE` cannot be held within its bound. The steps,
    where a component is added, and the final dropping and exchanging are this library's own.

    Args:
        mixture: Gaussian mixtures.
        size: The slots of the result, at most 64. Static.
        max_error: The bound on the `NISE`. By default every slot that lowers it is used.
        max_iterations: The most evaluations of the gradient in each descent. Static.

    Returns:
        A `Reduction`, whose labels name the nearest component by KL.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.25, 0.25, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> progressive(mixture, 3, max_error=0.01).mixture.weights.round(2).tolist()
        [0.5, 0.5, 0.0]
    """
    require_gaussians(mixture, "progressive")
    size = static_size(size, "The size of progressive", MAX_SIZE)
    return apply(
        _progressive,
        {"mixture": mixture},
        [setting(max_error, "max_error")],
        slot_axes=(("labels", (0,)),),
        passes=USUAL_EVALUATIONS * size,
        holds=lambda n: 4 * n * (n + size) * mixture.components.numbers,
        refusal=lambda _: "max_error is negative or NaN",
        size=size,
        steps=static_size(max_iterations, "max_iterations"),
    )


def _progressive(mixture: Screened, max_error: Array, size: int, steps: int) -> Reduction:
    target, count = Target.of(mixture.weights, mixture.floored), _count(mixture.weights)
    bound = max_error.astype(mixture.weights.dtype)
    # A mixture that fits in the slots is its own best, which a descent would only approach.
    is_needed = (count > size) | ((bound > 0) & (count > 1))
    end = choose(functools.partial(_follow, size, steps), target, bound, is_needed)
    found = as_output(mixture, with_derivative(target, end.fit, ISE()))
    is_fewer = is_needed & (end.error <= bound) & (_count(end.fit.weight) < count)
    as_given = (count <= size) & ~is_fewer
    weights, outputs = compacted(mixture.weights, mixture.components, size)
    floored = compacted(mixture.weights, mixture.floored, size)[1]
    found = select(as_given, Screened(weights, outputs, floored, mixture.ok), found)
    return from_components(mixture, found._replace(ok=bound >= 0), end.converged | as_given)


def _count(weights: Array) -> Array:
    return total((weights > 0).astype(jnp.int32))


class _Homotopy(NamedTuple):
    original: Target
    match: Weighted  # `g`
    log_likenesses: Array  # of `g` with itself, of `g` with `f`, and of `f` with itself
    members: Measured  # the original's components
    cover: Array  # the `_cover` of those by `g` and by `f`

    @classmethod
    def to(cls, original: Target) -> "_Homotopy":
        f = original.mixture
        g = Weighted(jnp.ones_like(f.weight[:1]), match_moments(f.item, Groups(f.weight)))
        logs = log_mixture_likeness(g, g), log_mixture_likeness(f, g), original.log_own
        members = measured(f.item)
        cover = [total(_cover(members, x, original.log_own)) for x in (g, f)]
        return cls(original, g, jnp.stack(logs), members, jnp.stack(cover))

    def at(self, gamma: Array) -> Target:
        ends = (self.match, 1 - gamma), (self.original.mixture, gamma)
        mixture = join([Weighted(share * x.weight, x.item) for x, share in ends], -2)
        shares = jnp.stack([(1 - gamma) ** 2, 2 * gamma * (1 - gamma), gamma**2])
        log_own = log_weighted_sum(shares, self.log_likenesses, 0)
        return Target(mixture, log_own, self.original.log_mass)


def _cover(members: Measured, b: Weighted, log_own: Array) -> Array:
    """The part of each of ``b`` along each member, ``[m, n, lanes]``, over the original's norm."""
    items = measured(b.item)
    lengths = jnp.exp(log_weights(b.weight) + items.log_norm - log_own / 2)
    return all_pairs(cosine, members, items) * lengths[:, None]


def _grown(path: _Homotopy, gamma: Array, fit: Weighted, by_splitting: Array) -> Weighted:
    """``fit`` with one more component, near the original that it falls furthest short of.

    Either that original is inserted, or the component that covers it most is split towards it.
    """
    f, log_own = path.original.mixture, path.original.log_own
    cover = _cover(path.members, fit, log_own)
    shortfall = (1 - gamma) * path.cover[0] + gamma * path.cover[1] - total(cover)
    surplus, worst = least_and_index(least_live(-shortfall, f.weight > 0))
    member = take(path.members, worst[None])
    is_new = slots(fit.weight) == first(fit.weight == 0)

    share = jnp.clip(jnp.exp(log_weights(-surplus) + log_own / 2 - member.log_norm), 1e-6, 0.5)
    rest = fit._replace(weight=(1 - share) * fit.weight)
    inserted = select(is_new, Weighted(share, member.component), rest)

    parent = least_and_index(least_live(-take(cover, worst), fit.weight > 0))[1]
    near, far = _halves(take(fit, parent[None]), member.component.mean)
    split = select(is_new, near, select(slots(fit.weight) == parent, far, fit))
    return select(by_splitting, split, inserted)


def _halves(whole: Weighted, aim: Array) -> tuple[Weighted, ...]:
    """Two components with the moments of one, which lie towards ``aim`` and away from it."""
    p = whole.item
    gap = aim - p.mean
    step = gap * ratio(_SPLIT_DISTANCE, jnp.sqrt(mahalanobis(whitener_of(p), gap)))
    is_diagonal = isinstance(p, DiagonalGaussian)
    spread = p.variance - step**2 if is_diagonal else p.covariance - outer(step, step)
    return tuple(Weighted(whole.weight / 2, rebuilt(p, p.mean + x, spread)) for x in (step, -step))


def _shrunk(fit: Weighted) -> Weighted:
    """``fit`` without the component that the most similar other one can best stand in for."""
    items, live = measured(fit.item), fit.weight > 0
    others = live[:, None] & (slots(live)[:, None] != slots(live))
    similarity = greatest(jnp.where(others, all_pairs(cosine, items, items), 0))
    missed = log_weights(fit.weight) + items.log_norm + log_weights(1 - similarity**2) / 2
    is_dropped = slots(live) == least_and_index(least_live(missed, live))[1]
    return fit._replace(weight=unit_mass(jnp.where(is_dropped, 0, fit.weight)))


class _Stage(NamedTuple):
    fit: Weighted
    error: Array  # the NISE from the target
    converged: Array


class _Progress(NamedTuple):
    stage: _Stage
    gamma: Array
    step: Array
    running: Array


def _follow(size: int, steps: int, original: Target, bound: Array, is_needed: Array) -> _Stage:
    path = _Homotopy.to(original)
    most = jnp.minimum(_count(original.mixture.weight), size)
    on_the_way = jnp.maximum(bound, _TIGHTEST_ON_THE_WAY)

    def next_round(old: _Progress, _: Array) -> _Progress:
        (fit, error, _), count = old.stage, _count(old.stage.fit.weight)
        arrived, has_room = old.gamma == 1, count < most
        is_held = error <= jnp.where(arrived, bound, on_the_way)
        adds = old.running & ~is_held & (has_room | arrived)
        drops = arrived & (is_held | ~has_room)
        gamma = jnp.where(adds, old.gamma, jnp.minimum(old.gamma + old.step, 1))
        base = select(drops & (count > 1), _shrunk(fit), fit)
        allowed = jnp.where((old.running & (gamma == 1)).any(), steps, _EVALUATIONS_ON_THE_WAY)
        new = _adapted(path, gamma, base, adds, jnp.minimum(allowed, steps), old.running)

        # A step that overshoots the bound by far is taken again at half its length.
        overshoots = ~adds & has_room & (new.error > 4 * on_the_way) & (old.step > _SHORTEST_STEP)
        least_gain = jnp.where(drops, _LEAST_GAIN * error, 0) + 16 * epsilon(error)
        helps = jnp.where(is_held, new.error <= bound, new.error < error - least_gain)
        stands = jnp.where(arrived, helps, ~overshoots)
        step = jnp.where(stands, jnp.where(adds, old.step, 2 * old.step), old.step / 2)
        stage, gamma = select(stands, (new, gamma), (old.stage, old.gamma))
        is_last = (gamma == 1) & (_count(stage.fit.weight) == 1) & (stage.error <= bound)
        running = (stands | ~arrived) & ~is_last & ~((gamma == 1) & (most == 1))
        return _Progress(stage, gamma, jnp.minimum(step, _LONGEST_STEP), running)

    zero = jnp.zeros_like(bound)
    one = jax.tree.map(lambda x: jnp.repeat(x, size, -2), path.match)
    one = one._replace(weight=jnp.where(slots(one.weight) == 0, one.weight, 0))
    start = _Progress(_Stage(one, zero, is_needed), zero, zero + _SHORTEST_STEP, is_needed)
    rounds = round(3 / _SHORTEST_STEP) + 6 * size  # more than enough to arrive
    return repeat(next_round, start, lambda x: x.running, rounds).state.stage


def _adapted(
    path: _Homotopy, gamma: Array, fit: Weighted, adds: Array, steps: Array, running: Array
) -> _Stage:
    """The minimum at ``gamma``. Where it ``adds`` a component, the better of the two ways."""
    target, eps = path.at(gamma), epsilon(gamma)
    # On the way the fit has only to stay near the minimum, and a lane that has ended needs nothing.
    tolerance = jnp.where(running, jnp.where(gamma == 1, eps**0.6, 1e-2), jnp.inf)

    def attempt(best: _Stage, count: Array) -> _Stage:
        start = select(adds, _grown(path, gamma, fit, count == 0), fit)
        is_new = adds | (count == 0)
        end, converged = descend(ISE(), steps, target, start, jnp.where(is_new, tolerance, jnp.inf))
        cross, own = target.likenesses(end)
        new = _Stage(end, jnp.maximum(1 - 2 * cross / (1 + own), 0), converged)
        return select(is_new & (new.error < best.error), new, best)

    none = _Stage(fit, jnp.full_like(gamma, jnp.inf), jnp.zeros_like(adds))
    return repeat(attempt, none, lambda _: running, 1 + adds.any(), masked=False).state
