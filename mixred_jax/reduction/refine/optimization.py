"""Direct minimisation of any loss between two mixtures."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from ...compare.closed_form import require_closed_form
from ...compare.transport.verbs import can_receive, rescaled
from ...divergences import Divergence
from ...divergences.circular import takes_angles
from ...engine.arguments import Batched, require_divergence, require_mixture, setting, static_size
from ...engine.errors import Status, everywhere, report
from ...engine.packing import SIZE
from ...engine.precision import (
    in_float64,
    joint_loss,
    out_of_float32,
    with_enough_digits,
)
from ...engine.protocols import Weighted
from ...engine.results import Result, poison, without_nan
from ...engine.running import apply
from ...engine.screening import Screened
from ...families.operations import constrained, unconstrained
from ...mixture import Mixture
from ...numerics.elementary import ratio
from ...numerics.solvers.driver import with_slope_of
from ...numerics.solvers.optax_driver import minimize
from ...numerics.types import UserArray, UserTree
from ...numerics.xla.lanes import expand, flip, pick, select, take
from ...numerics.xla.meshes import batch_sharding, on_each_device
from ...numerics.xla.settings import own_settings
from ...numerics.xla.unstable import is_eager
from .clusters import live_first, starting_mixture
from .density import MOST_EVALUATIONS, USUAL_EVALUATIONS
from .least_measure import Method, least_measure
from .least_measure import Optimized as Optimized

if TYPE_CHECKING:
    import optax

Loss = Callable[[Mixture, Mixture], Array | Result]

_MOST_STEPS, _MOST_STEPS_OF_LBFGS = 500, 2000
_NO_START = "the start has no component of positive weight"


@takes_angles
def optimize(
    mixture: Mixture,
    start: Mixture | Result,
    loss: Loss | Divergence,
    optimizer: "optax.GradientTransformation | None" = None,
    *,
    max_iterations: int | None = None,
    tolerance: ArrayLike | None = None,
) -> Optimized:
    """Minimise ``loss(mixture, candidate)`` over all the weights and parameters of ``start``.

    The search runs in unconstrained coordinates, in units of the start's own deviations, on the
    loss divided by its first size. So a learning rate such as 0.05 suits data in any units. Each
    mixture of the batch has its own optimiser, and gets the best point that was visited.

    Args:
        mixture: The originals.
        start: Where to begin: mixtures, or a `Reduction`. It is rescaled to the mass of
            ``mixture``, which the result keeps.
        loss: A differentiable function of two single mixtures. It returns a scalar, a `Transport`
            or an `Estimate`. A divergence stands for its `mixture_divergence`, and is far quicker
            than a function that calls that.
        optimizer: Components optax optimiser; by default L-BFGS.
        max_iterations: The most steps: by default 500 of a given optimiser, and 2,000 of L-BFGS.
            For a divergence with no optimiser they are evaluations, by default 10,000. Static.
        tolerance: The largest entry of the scaled gradient at which to stop; by default 1e-7 in
            float64 and 1e-4 in float32. A line search also stops when it can gain nothing more.
            For a divergence with no optimiser it bounds the next step, by default near rounding.

    Returns:
        An `Optimized`. Where it has converged, it is differentiable in ``mixture`` and in what
        ``loss`` closes over.

    Examples:
        >>> from mixred_jax import Gaussian, transport
        >>> mixture = Mixture([0.5, 0.5], Gaussian([[1.0], [3.0]], [[1.0]]))
        >>> best = optimize(mixture, Mixture([1.0], Gaussian([[0.0]], [[1.0]])), transport)
        >>> best.mixture.components.mean.round(3).tolist(), round(float(best.loss), 3)
        ([[2.0]], 0.347)
    """
    require_mixture(mixture)
    mixtures = {"mixture": mixture, "start": starting_mixture(start)}
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            f"The loss must be a function of two mixtures or a divergence, not {loss!r}."
        )
    if optimizer is not None and not all(hasattr(optimizer, x) for x in ("init", "update")):
        raise TypeError(f"The optimizer must be such as optax.adam(0.05), not {optimizer!r}.")
    of_lbfgs = MOST_EVALUATIONS if isinstance(loss, Divergence) else _MOST_STEPS_OF_LBFGS
    usual = of_lbfgs if optimizer is None else _MOST_STEPS
    steps = usual if max_iterations is None else static_size(max_iterations, "max_iterations")
    limit = [] if tolerance is None else [setting(tolerance, "tolerance")]
    if not isinstance(loss, Divergence):
        solve = functools.partial(_by_function, mixtures, loss, Method(optimizer, steps), limit)
        return with_enough_digits(solve, joint_loss(mixtures.values()))
    require_closed_form(loss, mixture.components)
    require_divergence(loss, mixture.components, merging=True)  # or it may have no minimum
    return apply(
        least_measure,
        mixtures,
        limit,
        divergence=loss,
        slot_axes=(("mixture", (SIZE,)),),
        sized_by=1,
        passes=USUAL_EVALUATIONS,
        holds=lambda n, m: n * (n + 4 * m) * mixture.components.numbers,
        refusal=lambda _: _NO_START,
        method=Method(optimizer, steps),
    )


class _Problem(Result):
    mixture: Mixture
    start: Mixture
    origin: UserTree  # the start's components with their floor, where the coordinates are zero
    tolerance: Array | None


def _prepare(mixture: Screened, start: Screened, tolerance: Array | None = None) -> _Problem:
    parts = rescaled(start.weights, mixture.weights), start.components, start.floored
    weights, components, floored = take(parts, live_first(start.weights > 0)[1])
    ok = mixture.ok & can_receive(mixture, start)
    given = Mixture.unchecked(mixture.weights, mixture.components)
    start_mixture = Mixture.unchecked(weights, components)
    return _Problem(given, start_mixture, floored, tolerance, ok=ok, converged=ok)


@own_settings()
def _by_function(
    mixtures: dict[str, Mixture], loss: Loss, method: Method, tolerance: list[Batched]
) -> Optimized:
    """A user's loss may close over tracers, so it runs outside the engine's kernels."""
    problem = apply(_prepare, mixtures, tolerance, passes=0, refusal=lambda _: _NO_START)
    sharding = batch_sharding([problem], [problem.ok.shape])
    result, is_blind = _solve_all(problem, loss, method, sharding)
    if not is_eager():
        return result
    in_range: UserArray = np.True_
    if result.loss.dtype == np.float32 and not everywhere(~is_blind):
        wide = _with_dtype(problem, np.float64)
        exact = in_float64(lambda: _solve_all(wide, loss, method, None)[0])
        with np.errstate(over="ignore"):
            result = jax.tree.map(jnp.asarray, _with_dtype(exact, np.float32))
        in_range = ~out_of_float32(np.asarray(exact.loss))
    report(Status.of(problem.ok, result.ok, result.converged, in_range), {}, None, False)
    return result


def _with_dtype(tree: UserTree, dtype: type) -> UserTree:
    return jax.tree.map(lambda x: np.asarray(x, dtype) if x.dtype.kind == "f" else x, tree)


@eqx.filter_jit
def _solve_all(
    problem: _Problem, loss: Loss, method: Method, sharding: NamedSharding | None
) -> tuple[Optimized, Array]:
    solve: Callable[..., tuple[Optimized, Array]] = functools.partial(_solve_one, loss, method)
    for _ in problem.ok.shape:
        solve = jax.vmap(solve)
    if sharding is None:
        return solve(problem)
    return on_each_device(lambda own, _: solve(*own), (problem,), [problem.ok.shape], sharding)


def _solve_one(loss: Loss, method: Method, problem: _Problem) -> tuple[Optimized, Array]:
    """The optimum, and whether the loss was out of range, so that the search could not see it."""
    mixture, start = problem.mixture, problem.start
    shares, origin = lax.stop_gradient((ratio(start.weights, start.mass), flip(problem.origin)))

    def candidate(x: Weighted) -> Mixture:
        weights = shares * jnp.exp(x.weight - lax.stop_gradient(x.weight.max()))
        weights = rescaled(weights, mixture.weights)
        return Mixture.unchecked(weights, flip(constrained(origin, x.item)))

    def objective(x: Weighted) -> Array:
        return _evaluate(loss, mixture, candidate(x))

    zero = Weighted(jnp.zeros_like(shares), unconstrained(origin))
    # A transport cost has a kink in the weights wherever they balance, as those of a reduction do.
    kinked = Weighted(shares > 0, jax.tree.map(lambda x: jnp.zeros_like(x, bool), zero.item))
    best = minimize(objective, zero, kinked, *method, problem.tolerance)
    found = candidate(best.point), best.value

    # The coordinates' origin is the start only up to rounding, and with a floor if it is singular.
    first = _evaluate(loss, *lax.stop_gradient((mixture, start)))
    better = (best.value < first) | (jnp.isnan(first) & ~jnp.isnan(best.value))
    # An optimal start moves as the optimum does.
    chosen = with_slope_of(select(better, found, (start, first)), found)
    in_one_lane = expand(Optimized(*chosen, ok=problem.ok, converged=best.converged), -1)
    result = cast(Optimized, pick(without_nan(in_one_lane), 0, -1))
    return poison(result, result.ok), best.is_blind & (start.mass > 0)


def _evaluate(loss: Loss, mixture: Mixture, candidate: Mixture) -> Array:
    result = loss(mixture, candidate)
    value = jnp.asarray(getattr(result, "cost", getattr(result, "value", result)))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(
            "The loss gets one pair of mixtures at a time and must return one real number, "
            f"not {value.dtype} of shape {value.shape}."
        )
    return value.astype(candidate.weights.dtype)
