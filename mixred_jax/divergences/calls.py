"""What calling a divergence, or its ``barycenter``, runs."""

from jax import Array

from ..engine.protocols import DivergenceLike, Row
from ..engine.results import Result
from ..engine.running import apply
from ..engine.screening import Screened
from ..engine.units import reported
from ..families import Family
from ..mixture import Mixture
from ..numerics.groups import Groups
from ..numerics.types import UserTree
from ..numerics.xla.lanes import pick
from .in_lanes import InLanes


class Barycenter(Result):
    """One component for each mixture, and what it costs.

    Attributes:
        component: A family with the mixtures' batch shape.
        cost: The objective at ``component``.
    """

    component: UserTree
    cost: Array


def require_family(components: object) -> None:
    if not isinstance(components, Family):
        given = type(components).__name__
        hint = " Between mixtures, use mixture_divergence or transport." * (given == "Mixture")
        raise TypeError(
            f"Expected components such as Gaussian(mean, covariance), not {given}.{hint}"
        )


def elementwise(divergence: DivergenceLike, p: Family, q: Family) -> Array:
    """``D(p || q)`` between components whose batch shapes broadcast."""
    for components in (p, q):
        require_family(components)
    rows = {name: Row.of(x[..., None]) for name, x in (("p", p), ("q", q))}
    return apply(_elementwise, rows, divergence=divergence, passes=0)


def _elementwise(p: Screened, q: Screened, divergence: InLanes) -> Array:
    return reported(pick(divergence.quantity(p.floored, q.floored), 0, -2))


def barycenter_of(mixture: Mixture, divergence: DivergenceLike) -> Barycenter:
    mixtures = {"mixture": mixture}
    return apply(_barycenter, mixtures, divergence=divergence, merges=True, passes=0, slot_axes=())


def _barycenter(mixture: Screened, divergence: InLanes) -> Barycenter:
    groups = Groups(mixture.weights)
    (center, converged), output = divergence.centers_and_outputs(mixture, groups)
    return Barycenter(
        pick(output, 0, -2),
        reported(divergence.least_cost(mixture.floored, center, groups)),
        ok=mixture.ok,
        converged=converged[0],
    )
