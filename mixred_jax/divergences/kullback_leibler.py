"""The Kullback-Leibler divergence in each direction, whose barycenters have closed forms."""

from typing import ClassVar

from jax import Array, lax

from ..engine.screening import Screened
from ..engine.units import Quantity
from ..families import DiagonalGaussian, Family, Gaussian
from ..families.gaussian_operations import variances
from ..families.operations import lifted, match_moments, match_naturals, unit
from ..numerics.groups import Groups
from ..numerics.solvers.driver import with_slope_of
from ..numerics.types import Components
from ..numerics.xla.device import on_cpu
from ..numerics.xla.lanes import select
from .base import LaneDivergence
from .in_lanes import Centers, closed_form, keeping_lone_members
from .kl_forms import cost_of_matches, gains_by_entropy, kl


class KL(LaneDivergence):
    """``KL(p || q)``. Its barycenter matches moments, so a reduction keeps them.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> float(KL()(Gaussian([0.0], [[1.0]]), Gaussian([2.0], [[1.0]])))
        2.0
    """

    associative: ClassVar = True
    separable: ClassVar = True

    def operations(self, components: Family) -> int:
        return 400 + 20 * components.numbers

    def between(self, p: Components, q: Components) -> Array:
        return kl(p, q)

    def centers(
        self,
        components: Components,
        groups: Groups,
        *,
        start: Components = None,
        for_cost: bool = False,
    ) -> Centers:
        return closed_form(match_moments(components, groups), groups)

    def outputs(self, mixture: Screened, centers: Components, groups: Groups) -> Components:
        # Moments need no floor, so the match of the untouched input keeps them exactly.
        centers = match_moments(mixture.components, groups)
        if not isinstance(centers, Gaussian | DiagonalGaussian):  # whose match of one is exact
            return keeping_lone_members(mixture, centers, groups)
        return select(groups.mass > 0, centers, unit(centers))

    def centers_and_outputs(self, mixture: Screened, groups: Groups) -> tuple[Centers, Components]:
        if not isinstance(mixture.components, Gaussian | DiagonalGaussian):
            return super().centers_and_outputs(mixture, groups)
        # The match of the floored components is that of the others, with their mean floor.
        matched = match_moments(mixture.components, groups)
        lift = lax.stop_gradient(variances(mixture.floored) - variances(mixture.components))
        centers = closed_form(lifted(matched, groups.mean(lift)), groups)
        return centers, select(groups.mass > 0, matched, unit(matched))

    def least_cost(self, components: Components, centers: Components, groups: Groups) -> Quantity:
        cost = super().least_cost(components, centers, groups)
        if not isinstance(components, Gaussian) or len(groups.weights) <= 2:
            return cost
        if not on_cpu() or not gains_by_entropy(components):
            return cost
        return with_slope_of(
            cost_of_matches(*lax.stop_gradient((components, centers, groups))), cost
        )


class ReverseKL(LaneDivergence):
    """``KL(q || p)``. Its barycenter averages natural parameters, and favours sharp members."""

    associative: ClassVar = True
    separable: ClassVar = True

    def operations(self, components: Family) -> int:
        return 400 + 20 * components.numbers

    def between(self, p: Components, q: Components) -> Array:
        return kl(q, p)

    def centers(
        self,
        components: Components,
        groups: Groups,
        *,
        start: Components = None,
        for_cost: bool = False,
    ) -> Centers:
        return closed_form(match_naturals(components, groups), groups)
