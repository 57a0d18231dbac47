"""What the classical methods share: their checks, the moment match, and their results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..compare.transport.verbs import can_receive, nearest, require_plan_fits
from ..divergences import KL, InLanes
from ..divergences.kl_forms import kl
from ..divergences.pairs import all_pairs
from ..engine.arguments import Batched, require_at_most, require_divergence, require_mixture
from ..engine.protocols import MixtureLike, Weighted
from ..engine.results import Result
from ..engine.running import apply
from ..engine.screening import Screened
from ..families import DiagonalGaussian, Gaussian
from ..families.operations import rebuilt
from ..mixture import Mixture
from ..numerics.cholesky import factorize, squared_distance
from ..numerics.elementary import weighted
from ..numerics.linalg import outer
from ..numerics.types import Components
from ..numerics.xla.lanes import running_total, slots, take, total
from ..reduction.greedy.verbs import MAX_COMPONENTS
from ..reduction.pruning import after_pruning, compacted
from ..reduction.refine.clusters import live_first, starting_mixture
from ..reduction.results import REDUCTION_AXES, Reduction, from_labels, reduction_of

_ELEMENTARY_DIMENSION = 16  # beyond it, products of matrices are library calls


def require_gaussians(mixture: Mixture, method: str, limit: int = MAX_COMPONENTS) -> None:
    require_mixture(mixture)
    if not isinstance(mixture.components, Gaussian | DiagonalGaussian):
        raise ValueError(
            f"{method} is defined for Gaussian and DiagonalGaussian components, not for "
            f"{mixture.components.describe()}. reduce and refine take every family."
        )
    require_at_most(mixture, limit, method)


def is_elementary(components: Gaussian | DiagonalGaussian) -> bool:
    """Whether a loop over components, in the users' layout, can be one CPU routine."""
    diagonal = isinstance(components, DiagonalGaussian)
    return diagonal or components.mean.shape[-1] <= _ELEMENTARY_DIMENSION


def matched(p: Weighted, q: Weighted) -> Components:
    """The moment match of two weighted Gaussians."""
    a, b, mass = p.item, q.item, p.weight + q.weight
    s, t, gap = p.weight / mass, q.weight / mass, b.mean - a.mean
    mean = jnp.where(s > t, a.mean + t * gap, b.mean - s * gap)
    if isinstance(a, DiagonalGaussian):
        return rebuilt(a, mean, s * a.variance + t * b.variance + s * gap * (t * gap))
    return rebuilt(a, mean, s * a.covariance + t * b.covariance + outer(s * gap, t * gap))


def whitener_of(p: Gaussian | DiagonalGaussian) -> Array:
    return factorize(p.covariance).whitener if isinstance(p, Gaussian) else lax.rsqrt(p.variance)


def mahalanobis(whitener: Array, gap: Array) -> Array:
    """The squared length of ``gap`` under a `whitener_of`."""
    is_diagonal = whitener.ndim == gap.ndim
    return total((whitener * gap) ** 2) if is_diagonal else squared_distance(whitener, gap)


def own_slots(weights: Array) -> Array:
    """The owners before any merge: each live slot itself, and -1 for padding."""
    return jnp.where(weights > 0, slots(weights), -1)


def from_owners(
    mixture: Screened, owners: Array, size: int, keep_mass: bool = True, divergence: InLanes = KL()
) -> Reduction:
    """The reduction that merges each slot into the slot that owns it, and prunes those with -1."""
    place = running_total((owners == slots(owners)).astype(jnp.int32)) - 1
    labels = jnp.where(owners < 0, -1, take(place, jnp.maximum(owners, 0)))
    kept = mixture._replace(weights=jnp.where(owners < 0, 0, mixture.weights))
    return after_pruning(from_labels(kept, labels, size, divergence), mixture.weights, keep_mass)


def from_components(
    mixture: Screened, found: Screened, converged: Array, labels: Array | None = None
) -> Reduction:
    """The reduction to components that no partition made. By default labels name the nearest."""
    live = found.weights > 0
    if labels is None:
        costs = all_pairs(kl, *lax.stop_gradient((mixture.floored, found.floored)))
        labels = nearest(costs, live)[1]
    return reduction_of(
        mixture,
        *compacted(found.weights, found.components, len(live)),
        jnp.where(mixture.weights > 0, take(live_first(live)[0], labels), -1),
        cost=total(weighted(mixture.weights, kl(mixture.floored, take(found.floored, labels)))),
        ok=found.ok & can_receive(mixture, found),
        converged=converged,
    )


def run_refiner(
    kernel: Callable[..., Reduction],
    mixture: Mixture,
    start: Mixture | Result,
    extras: Sequence[Batched] = (),
    *,
    iterations: int,
    others: dict[str, MixtureLike] | None = None,
    **settings: Any,
) -> Reduction:
    """Run a kernel that makes about so many ``iterations`` over all pairs of two mixtures."""
    start = starting_mixture(start)
    require_divergence(KL(), mixture.components, merging=True)
    require_plan_fits(mixture.slots, start.slots)
    return apply(
        kernel,
        {"mixture": mixture, "start": start, **(others or {})},
        extras,
        slot_axes=REDUCTION_AXES,
        sized_by=1,
        passes=iterations,
        refusal=lambda _: "the start has no component of positive weight",
        **settings,
    )
