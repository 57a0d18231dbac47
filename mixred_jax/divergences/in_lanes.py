"""A divergence as kernels use it: values and barycenters of many groups at once, in lanes."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..engine import units
from ..engine.protocols import Weighted
from ..engine.screening import Screened
from ..engine.units import Quantity
from ..families import Family
from ..families.operations import lowered, unit
from ..numerics.groups import Groups
from ..numerics.solvers.driver import at_minimum
from ..numerics.types import Components
from ..numerics.xla.lanes import expand, join, pick, select


class Centers(NamedTuple):
    """One barycenter for each group, ``[..., count, *lanes]``, and whether each converged."""

    components: Components
    converged: Array


class InLanes(eqx.Module):
    """What `Divergence.in_lanes` gives. Everything follows from `between` and `centers`."""

    associative: ClassVar[bool] = False
    floor: ClassVar[float] = 1.0
    separable: ClassVar[bool] = False
    #: Whether values can leave the floating-point range, so that `quantity` gives a `Scaled`.
    has_unit: ClassVar[bool] = False

    __getattribute__ = object.__getattribute__  # see `Family`

    @abc.abstractmethod
    def between(self, p: Components, q: Components) -> Array:
        """``D(p || q)``."""

    @abc.abstractmethod
    def centers(
        self,
        components: Components,
        groups: Groups,
        *,
        start: Components = None,
        for_cost: bool = False,
    ) -> Centers:
        """Each group's barycenter.

        An iteration begins at ``start`` alone, if that is given. ``for_cost`` asks only for the
        accuracy that the barycenter's cost needs.
        """

    def in_lanes(self) -> "InLanes":
        return self

    def require(self, components: Family, *, merging: bool) -> None:
        """See `Divergence.require`."""

    def adds_up(self, components: Family) -> bool:
        """Whether the step costs of a descent add up to the spread of the whole mixture."""
        return self.associative

    def operations(self, components: Family) -> int:
        """Roughly the arithmetic that one pair bound takes, which plans the work."""
        return 20 * int(components.numbers**1.5)

    def quantity(self, p: Components, q: Components) -> Quantity:
        """`between`, in a form that holds any size."""
        return self.between(p, q)

    def log_unit(self, components: Components, groups: Groups) -> Array | None:
        """The log of a typical value in each group, if the divergence `has_unit`."""
        return None

    def in_unit(self, p: Components, q: Components, log_unit: Array | None) -> Array:
        """`between` over ``exp(log_unit)``."""
        return units.in_unit(self.quantity(p, q), log_unit)

    def merged(self, p: Weighted, q: Weighted) -> Centers:
        """The barycenter of two components."""
        components, groups = as_group(p, q)
        return pick(self.centers(components, groups), 0, groups.axis)

    def pair_cost(self, p: Weighted, q: Weighted) -> Quantity:
        """The cost of replacing two components by their barycenter."""
        components, groups = as_group(p, q)
        center = self.centers(components, groups, for_cost=True).components
        return self.least_cost(components, center, groups)

    def pair_bound(self, p: Weighted, q: Weighted, log_unit: Array | None = None) -> Array:
        """`pair_cost` as an array by which pairs are ranked."""
        return units.comparable(self.pair_cost(p, q), log_unit)

    def cost(self, components: Components, centers: Components, groups: Groups) -> Quantity:
        """The sum over all members of ``weight * D(member || its group's center)``."""
        values = self.quantity(components, groups.spread(centers))
        return units.weighted_total(groups.weights, values)

    def least_cost(self, components: Components, centers: Components, groups: Groups) -> Quantity:
        """`cost` at the groups' own barycenters, where moving those changes nothing at first."""
        return at_minimum(lambda x, at: self.cost(x[0], at, x[1]), (components, groups), centers)

    def outputs(self, mixture: Screened, centers: Components, groups: Groups) -> Components:
        """What users get for the ``centers`` of the floored components: those without the floor."""
        centers = lowered(centers, mixture.components, mixture.floored, groups)
        return keeping_lone_members(mixture, centers, groups)

    def centers_and_outputs(self, mixture: Screened, groups: Groups) -> tuple[Centers, Components]:
        """`centers` of the floored components, and their `outputs`."""
        centers = self.centers(mixture.floored, groups)
        return centers, self.outputs(mixture, centers.components, groups)


def has_unit(divergence: object) -> bool:
    """Whether a verb's argument is a divergence whose values can leave the floating-point range."""
    return hasattr(divergence, "in_lanes") and divergence.in_lanes().has_unit


def keeping_lone_members(mixture: Screened, centers: Components, groups: Groups) -> Components:
    """``centers``, with the member itself for a group of one and padding for a group of none."""
    live = (groups.weights > 0).astype(groups.weights.dtype)
    lone = jax.tree.map(lambda x: groups.total(live * x), mixture.components)
    centers = select(groups.total(live) == 1, lone, centers)
    return select(groups.mass > 0, centers, unit(centers))


def closed_form(centers: Components, groups: Groups) -> Centers:
    """Barycenters that took no iteration."""
    return Centers(centers, jnp.ones_like(groups.mass, bool))


def as_group(p: Weighted, q: Weighted) -> tuple[Components, Groups]:
    """Two weighted components as the members of one group."""
    axis = -1 - p.weight.ndim
    weights, components = join(expand([p, q], axis), axis)
    return components, Groups(weights)
