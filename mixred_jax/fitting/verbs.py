"""Fitting a given number of components, and choosing that number."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.arguments import (
    Batched,
    require_key,
    require_mixture,
    setting,
    size_range,
    static_size,
)
from ..engine.errors import warn_unless_converged
from ..engine.precision import is_traced
from ..engine.running import apply
from ..families import Gaussian, Product
from ..families.operations import factors
from ..mixture import Mixture
from ..numerics.types import ArrayInput, LaneTree
from ..numerics.xla.dispatch import Job, dispatch, is_eager
from ..numerics.xla.settings import own_settings
from ..reduction import reduce
from ..reduction.greedy.halting import Stop, as_criteria
from .digits import with_enough_digits_for
from .em import Fit, maximize
from .order import best_orders
from .samples import FamilyChoice, Samples, checked_samples
from .starts import starts

_TOLERANCE, _MAX_ITERATIONS = 1e-5, 500
_OVERFIT_TOLERANCE = 1e-3  # surplus components drift for long, and are merged in any case


def _start(
    kernel: Callable[..., LaneTree], key: Array, samples: Samples, size: int, **settings: int
) -> Mixture:
    """The mixtures that a kernel finds in the data, with a key for each data set."""
    if size > samples.given:
        raise ValueError(f"{size} components need as many samples, and there are {samples.given}.")
    batch = samples.batch_shape
    keys = Batched(jax.random.key_data(jax.random.split(key, batch)), batch)
    operands = keys, Batched(np.int32(samples.given), ()), *samples.operands
    trees, shapes = zip(*((x.tree, x.batch_shape) for x in operands), strict=True)
    static = {"model": samples.model, "size": size, "kind": jax.random.key_impl(key), **settings}
    job = Job(kernel, tuple(static.items()), shapes, samples.effort(size))
    weights, parts = dispatch(job, lax.stop_gradient(trees) if is_traced(trees) else trees)
    return Mixture.unchecked(weights, Product.unchecked(parts) if samples.is_product else parts[0])


def _limits(tolerance: ArrayInput, max_iterations: ArrayInput) -> tuple[Batched, Batched]:
    if not isinstance(max_iterations, jax.core.Tracer):
        max_iterations = static_size(max_iterations, "max_iterations")
    limit = setting(tolerance, "The tolerance")
    most = jnp.asarray(max_iterations, jnp.int32)
    return limit._replace(tree=limit.tree.astype(np.float32)), Batched(most, most.shape)


def _maximized(samples: Samples, start: Mixture, limits: tuple[Batched, Batched]) -> Fit:
    attempt = apply(
        maximize,
        {"start": start},
        [*limits, *samples.operands],
        effort=samples.effort(start.slots),
        refusal=lambda _: "the start is empty, or the likelihood is not finite",
        model=samples.model,
    )
    return dataclasses.replace(attempt.fit, ok=attempt.ok)


def _fitted(compute: Callable[[], Fit], samples: Samples) -> Fit:
    """``compute()`` on sound data, with enough digits. Only the fit that is returned may warn."""
    result = with_enough_digits_for(samples, compute)
    if is_eager():
        warn_unless_converged(result.converged)
    return result


@jax.jit(static_argnums=2)
def _better(one: Fit, other: Fit, by_bic: bool = False) -> Fit:
    wins = other.bic < one.bic if by_bic else other.log_likelihood > one.log_likelihood
    return jax.tree.map(lambda x, y: jnp.where(wins.T, y.T, x.T).T, one, other)


@own_settings()
def fit(
    key: Array,
    data: ArrayInput,
    size: int,
    family: FamilyChoice = Gaussian,
    *,
    weights: ArrayInput = None,
    restarts: int = 1,
    tolerance: ArrayInput = _TOLERANCE,
    max_iterations: ArrayInput = _MAX_ITERATIONS,
) -> Fit:
    """Fit ``size`` components to data by EM, from a k-means++ start.

    Args:
        key: Seeds the starts. Each data set of a batch gets its own from it.
        data: ``[..., samples, *event]``, or for a product a tuple of such arrays. A sample with
            a masked entry is absent.
        size: The slots of the result. Static. Those that no sample needs are left as padding.
        family: A class such as `Gaussian`, or for a product a tuple of classes. Static.
        weights: ``[..., samples]``, how often each counts. Zero hides a sample, whatever it holds.
        restarts: How many starts to try. The highest likelihood wins. Static.
        tolerance: EM ends when the mean log-likelihood changes by no more than this.
        max_iterations: After these, EM ends with ``converged`` false.

    Returns:
        A `Fit`, differentiable in the data and the weights as a fixed point of EM.

    Examples:
        >>> result = fit(jax.random.key(0), [[0.0], [1.0], [2.0], [50.0], [54.0]], 2)
        >>> result.mixture.components.mean.round(3).tolist()
        [[1.0], [52.0]]
    """
    require_key(key)
    size, restarts = static_size(size), static_size(restarts, "restarts")
    samples = checked_samples(data, weights, family).rounded(size)
    limits = _limits(tolerance, max_iterations)

    def attempt(k: int) -> Fit:
        start = _start(starts, jax.random.fold_in(key, k), samples, size)
        return _maximized(samples, start, limits)

    return _fitted(lambda: functools.reduce(_better, map(attempt, range(restarts))), samples)


@own_settings()
def refit(
    data: ArrayInput,
    start: Mixture,
    *,
    weights: ArrayInput = None,
    tolerance: ArrayInput = _TOLERANCE,
    max_iterations: ArrayInput = _MAX_ITERATIONS,
) -> Fit:
    """`fit`, from the mixture ``start``, whose family and slots it keeps. Padding stays absent.

    Examples:
        >>> start = Mixture([1.0, 1.0], Gaussian([[5.0], [40.0]], [[9.0]]))
        >>> result = refit([[0.0], [1.0], [2.0], [50.0], [54.0]], start)
        >>> result.mixture.components.mean.round(3).tolist()
        [[1.0], [52.0]]
    """
    require_mixture(start, "start")
    samples = checked_samples(data, weights, start.components).rounded(start.slots)
    for factor, x in zip(factors(start.components), samples.parts, strict=True):
        factor.as_sample(x)  # raises if the dimensions differ
    limits = _limits(tolerance, max_iterations)
    return _fitted(lambda: _maximized(samples, start, limits), samples)


@own_settings()
def select_order(
    key: Array,
    data: ArrayInput,
    max_size: int,
    family: FamilyChoice = Gaussian,
    *,
    weights: ArrayInput = None,
    stop: Stop = None,
    min_size: int = 1,
    tolerance: ArrayInput = _TOLERANCE,
    max_iterations: ArrayInput = _MAX_ITERATIONS,
) -> Fit:
    """Find the number of clusters: fit too many, merge and refit, and keep the order of least BIC.

    The other arguments are those of `fit`.

    Args:
        key: Seeds the starts.
        data: ``[..., samples, *event]``, or for a product a tuple of such arrays.
        max_size: The components of the first fit, and the slots of the result. Two or three times
            as many as are expected is best, and more do no harm. Static.
        stop: A criterion of `reduce`, such as ``MaxSlope(0.15)``, chooses the order instead, as in
            section 5.3 of the thesis. One component is still returned where its BIC is lower.
        min_size: The fewest components to merge down to. Static.

    Returns:
        A `Fit` whose ``size`` is the order. If that is ``max_size``, try a larger one.

    Examples:
        >>> import numpy as np
        >>> data = np.random.default_rng(0).normal(size=(3, 100, 1)) + [[[0]], [[20]], [[40]]]
        >>> int(select_order(jax.random.key(0), data.reshape(300, 1), 8).size)
        3
    """
    require_key(key)
    max_size, min_size = size_range(max_size, min_size, "max_size")
    samples = checked_samples(data, weights, family).rounded(max_size)
    limits, criteria = _limits(tolerance, max_iterations), as_criteria(stop)

    def by_bic() -> Fit:
        best = _start(best_orders, key, samples, max_size, min_size=min_size)
        return _maximized(samples, best, limits)

    def by_criteria() -> Fit:
        start = _start(starts, key, samples, max_size)
        overfit = _maximized(samples, start, _limits(_OVERFIT_TOLERANCE, max_iterations)).mixture
        reduced = reduce(overfit, max_size, stop=criteria, min_size=min_size).mixture
        result = _maximized(samples, reduced, limits)
        if min_size > 1:
            return result
        # A relative criterion never merges the last two.
        single = Mixture.unchecked(reduced.weights * (np.arange(max_size) == 0), reduced.components)
        return _better(result, _maximized(samples, single, limits), True)

    return _fitted(by_criteria if criteria else by_bic, samples)
