"""The variational Gaussian mixture, fitted to components in place of samples."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma
from jax.typing import ArrayLike

from ..divergences.calls import require_family
from ..engine.arguments import require_mixture, static_size
from ..engine.protocols import Row
from ..engine.results import Result
from ..engine.screening import Screened
from ..families import Gaussian
from ..families.operations import rebuilt
from ..mixture import Mixture
from ..numerics.elementary import log
from ..numerics.groups import Groups, centered
from ..numerics.linalg import square
from ..numerics.types import LaneTree
from ..numerics.xla.lanes import greatest, pick, total
from ..reduction.refine.clusters import starting_mixture, widened_alike
from ..reduction.results import Reduction
from .common import run_refiner
from .virtual_samples import (
    MOST_ITERATIONS,
    SAMPLES_EACH,
    USUAL_ITERATIONS,
    Fit,
    Model,
    basics,
    finish,
    is_positive,
    positive,
)


class _Variational(Model):
    """A center is the posterior's mean, with the inverse of its expected precision."""

    concentration: Array
    mean_precision: Array
    degrees: Array
    prior: Gaussian

    def logits(self, fit: Fit, divergences: Array) -> Array:
        counts, d = self.samples * jnp.exp(fit.log_shares), len(self.prior.mean)
        degrees, axes = self.degrees + counts, jnp.arange(d, dtype=counts.dtype)[:, None, None]
        volume = total(digamma((degrees - axes) / 2)) - d * log(degrees)
        doubt = d / (self.mean_precision + counts)
        bias = digamma(self.concentration + counts) + (volume - doubt) / 2
        return self.samples * self.shares * (bias[:, None] - divergences)

    def posterior(self, matched: Fit) -> Gaussian:
        counts, (mean, scatter) = self.samples * jnp.exp(matched[0]), jax.tree.leaves(matched[1])
        gap, pull = mean - self.prior.mean, self.mean_precision / (self.mean_precision + counts)
        spread = self.degrees * self.prior.covariance + counts * (scatter + pull * square(gap))
        return rebuilt(self.prior, mean - pull * gap, spread / (self.degrees + counts))

    def survivors(self, shares: Array) -> Array:
        return jnp.where((self.samples * shares >= 1) | (shares == greatest(shares)), shares, 0)


def variational(
    mixture: Mixture,
    start: Mixture | Result,
    *,
    samples: ArrayLike | None = None,
    concentration: ArrayLike = 1e-3,
    mean_precision: ArrayLike = 1e-3,
    degrees: ArrayLike | None = None,
    prior: Gaussian | None = None,
    max_iterations: int = MOST_ITERATIONS,
) -> Reduction:
    """Variational Bayes (Bruneau, Gelgon and Picarougne, 2010), which can lower the order.

    The updates follow pypmc's ``VBMerge`` and not the paper, with each original's covariance added
    to the expectation. A component that ends with less than one virtual sample is dropped.

    Args:
        mixture: Mixtures of `Gaussian` components.
        start: Where to begin, such as a `Reduction`.
        samples: The virtual samples, which are shared out by weight; by default 100 for each live
            component. Fewer of them leave fewer components.
        concentration: Of the Dirichlet prior on the weights.
        mean_precision: How many samples the prior's mean is worth.
        degrees: Of the Wishart prior, above ``d - 1``; by default ``d``.
        prior: The prior's mean, and the inverse of its expected precision. By default the weighted
            averages of the components' means and covariances, so that units do not matter.
        max_iterations: The most updates. Static.

    Returns:
        A `Reduction` with the slots of ``start``. A label names the slot that gets the most of a
        component.

    Examples:
        >>> mixture = Mixture([0.1, 0.1, 0.8], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> start = Mixture([0.5, 0.5], Gaussian([[0.0], [8.0]], [[1.0]]))
        >>> variational(mixture, start).mixture.weights.round(3).tolist()
        [0.2, 0.8]
    """
    require_mixture(mixture)
    mixture, start = widened_alike(mixture, starting_mixture(start))
    if not isinstance(mixture.components, Gaussian):
        raise ValueError(
            "variational is defined for Gaussian components, not for "
            f"{mixture.components.describe()}. dphem takes every family."
        )
    if prior is not None:
        require_family(prior)
    d = mixture.components.mean.shape[-1]
    extras = [
        positive(samples, "samples"),
        positive(concentration, "concentration"),
        positive(mean_precision, "mean_precision"),
        positive(d if degrees is None else degrees, "degrees", above=d - 1),
    ]
    return run_refiner(
        _variational,
        mixture,
        start,
        extras,
        iterations=USUAL_ITERATIONS,
        others=None if prior is None else {"prior": Row.of(prior[..., None])},
        steps=static_size(max_iterations, "max_iterations"),
    )


def _variational(mixture: Screened, start: Screened, *operands: LaneTree, steps: int) -> Reduction:
    *given, samples, concentration, mean_precision, degrees = operands
    fields = basics(mixture, samples, SAMPLES_EACH)
    strengths = (x.astype(mixture.weights.dtype) for x in (concentration, mean_precision, degrees))

    def averaged(p: Gaussian) -> Gaussian:
        whole = Groups(mixture.weights)
        return rebuilt(p, centered(p.mean, whole)[0], whole.mean(p.covariance))

    if given:  # the engine may have padded it
        floored, prior = pick((given[0].floored, given[0].components), slice(1), -2)
    else:
        floored, prior = averaged(mixture.floored), averaged(mixture.components)
    fields += (*strengths, floored)
    model = _Variational(*fields)
    ok = is_positive(model.samples) & is_positive(concentration) & is_positive(mean_precision)
    ok &= is_positive(degrees - len(prior.mean) + 1)
    return finish(mixture, start, model, dataclasses.replace(model, prior=prior), steps, ok)
