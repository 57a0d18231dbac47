"""The measures that have a closed form between whole mixtures."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from ..divergences import ISE, Divergence
from ..divergences.circular import takes_angles
from ..divergences.likeness import Likeness
from ..divergences.overlap import log_likeness
from ..divergences.pairs import all_pairs
from ..engine.arguments import require_divergence, require_mixture
from ..engine.protocols import Weighted
from ..engine.running import apply
from ..engine.screening import Screened
from ..engine.units import Quantity
from ..families import Family
from ..mixture import Mixture
from ..numerics.elementary import log_weighted_sum
from ..numerics.types import Components


def log_mixture_likeness(a: Weighted, b: Weighted) -> Array:
    """The log of the integral of the product of two mixtures ``[..., n, lanes]``."""

    def against_all_of_a(p: Weighted, q: Components) -> Array:
        return log_weighted_sum(p.weight, log_likeness(p.item, q), -2)

    return log_weighted_sum(b.weight, all_pairs(against_all_of_a, a, b.item), 0)


def _mixture_divergence(a: Screened, b: Screened, divergence: Likeness) -> Quantity:
    first, second = Weighted(a.weights, a.floored), Weighted(b.weights, b.floored)
    return between_mixtures(first, second, log_mixture_likeness(first, first), divergence)


def between_mixtures(a: Weighted, b: Weighted, aa: Array, divergence: Likeness) -> Quantity:
    """`mixture_divergence` in lanes, given the log of the likeness of ``a`` with itself."""
    ab, bb = log_mixture_likeness(a, b), log_mixture_likeness(b, b)
    # An empty mixture stands in as one so light that it adds nothing to the other's likeness.
    empty_a, empty_b = aa == -jnp.inf, bb == -jnp.inf
    faint = jnp.where(empty_a & empty_b, 0, jnp.maximum(aa, bb)) - 800
    aa, bb = jnp.where(empty_a, faint, aa), jnp.where(empty_b, faint, bb)
    return divergence.of_likenesses(aa, jnp.where(empty_a & empty_b, faint, ab), bb)


def require_closed_form(divergence: Divergence, components: Family) -> None:
    require_divergence(divergence, components, merging=False)
    if not isinstance(divergence.in_lanes(), Likeness):
        raise ValueError(
            f"{type(divergence).__name__} has no closed form between mixtures; ISE, NISE, TSL, "
            "CauchySchwarz and JensenRenyi have. Use estimate_divergence for the KL and Chernoff "
            "families, or transport for an upper bound."
        )


@takes_angles
def mixture_divergence(a: Mixture, b: Mixture, divergence: Divergence = ISE()) -> Array:
    """`ISE`, `NISE`, `TSL`, `CauchySchwarz` or `JensenRenyi` between two mixtures' densities.

    The weights are used as they are. Time grows as the square of the number of components, and
    memory in proportion to it. An eager call warns of an ISE or a TSL outside the float range.

    Examples:
        >>> from mixred_jax import NISE, Gaussian
        >>> a = Mixture([0.5, 0.5], Gaussian([[0.0], [100.0]], [[1.0]]))
        >>> b = Mixture([0.5], Gaussian([[0.0]], [[1.0]]))
        >>> round(float(mixture_divergence(a, b, NISE())), 4)
        0.3333
    """
    require_mixture(a, "first argument")
    require_mixture(b, "second argument")
    require_closed_form(divergence, a.components)
    value = apply(
        _mixture_divergence,
        {"a": a, "b": b},
        divergence=divergence,
        slot_axes=(),
        passes=3,
        holds=lambda n, m: (n + m) ** 2 * a.components.numbers,
    )
    return cast(Array, value)  # the engine has multiplied out its unit
