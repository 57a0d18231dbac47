"""The data: their shapes and faults, and the chunks in which EM goes through them."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import families
from ..engine.arguments import Batched
from ..engine.arrays import as_floats, filled, masked_entries
from ..engine.packing import Padding
from ..engine.rounding import can_be_packed, gets_own_code, is_light, rounded_length
from ..families.operations import factors
from ..numerics.types import ArrayInput, LaneTree, Shape, UserArray, UserTree
from ..numerics.xla.blocks import block_length, in_blocks, longest_block
from ..numerics.xla.compiled import bounded_jit
from ..numerics.xla.dispatch import Effort, is_eager
from ..numerics.xla.lanes import expand, flip, pick
from . import estimators, gaussians
from .estimators import Estimator

Model = tuple[Estimator, ...]
#: A class such as `Gaussian`, or for a product a tuple of classes.
FamilyChoice: TypeAlias = type[families.Family] | Sequence[type[families.Family]]

_ESTIMATORS: dict[type[families.Family], type[Estimator]] = {
    families.Gaussian: gaussians.GaussianEstimator,
    families.DiagonalGaussian: gaussians.DiagonalEstimator,
    families.Gamma: estimators.GammaEstimator,
    families.InverseWishart: estimators.InverseWishartEstimator,
    families.Poisson: estimators.PoissonEstimator,
    families.Bernoulli: estimators.BernoulliEstimator,
    families.ExponentialFamily: estimators.ExponentialEstimator,
}
_ARRAYS = 8  # over components and a chunk, that a step holds at once
_SHORTEST_CHUNK, _VECTOR = 128, 16
_STEP = 40  # operations of a step of EM, for each component and each number of a sample


def is_product(family: FamilyChoice | families.Family) -> bool:
    return isinstance(family, tuple | list | families.Product)


def model_of(family: FamilyChoice | families.Family) -> Model:
    """An estimator for each factor of a class, a tuple of classes or some components."""
    if isinstance(family, families.Family):
        family = [type(factor) for factor in factors(family)]
    classes = family if isinstance(family, tuple | list) and family else [family]
    return tuple(map(_estimator, classes))


def _estimator(family: object) -> Estimator:
    for base, estimator in _ESTIMATORS.items():
        if isinstance(family, type) and issubclass(family, base):
            return estimator(family)
    raise TypeError(
        "The family must be a class such as Gaussian, a subclass of ExponentialFamily, or for a "
        f"product a tuple of such classes, not {family!r}."
    )


class Samples(NamedTuple):
    """A batch of data sets whose shapes are checked: ``parts[f][..., n, *event]``, and weights.

    The first ``given`` samples are the caller's, and any others are padding.
    """

    parts: tuple[UserArray, ...]
    weights: UserArray
    model: Model
    is_product: bool
    given: int

    @property
    def length(self) -> int:
        return self.weights.shape[-1]

    @property
    def operands(self) -> list[Batched]:
        shapes = (x.shape[: -1 - e.family.sample_rank] for e, x in self.by_factor())
        return [Batched(self.weights, self.weights.shape[:-1]), *map(Batched, self.parts, shapes)]

    @property
    def batch_shape(self) -> Shape:
        shapes = [operand.batch_shape for operand in self.operands]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(
                f"The batch shapes of the weights and the data do not broadcast: {shapes}."
            ) from None

    def by_factor(self) -> Iterator[tuple[Estimator, UserArray]]:
        return zip(self.model, self.parts, strict=True)

    @property
    def width(self) -> int:
        """The numbers in one sample."""
        return sum(math.prod(x.shape[x.ndim - e.family.sample_rank :]) for e, x in self.by_factor())

    def effort(self, size: int) -> Effort:
        """So large that a CPU takes one data set at a time, and none waits for a slower one."""
        n, width = self.length, self.width
        return Effort(max(8 * n * (width + size), 2**18), 200 * n * width * size, iterates=True)

    def rounded(self, size: int) -> "Samples":
        """In an eager call, padded to a length whose compiled code serves other data too."""
        if not (is_eager() and can_be_packed([*self.parts, self.weights])):
            return self
        n, batch, each = self.length, math.prod(self.batch_shape), _STEP * self.width * size
        kind, shape = (self.model, self.width), (n, size, self.batch_shape)
        if not is_light(batch, n * each) and gets_own_code(kind, shape, batch, n * each):
            return self
        length = rounded_length(n, batch * each)

        def padded(x: UserArray, rank: int) -> np.ndarray:
            return Padding(n, length, x.ndim - 1 - rank).packed(x)

        parts = tuple(padded(x, e.family.sample_rank) for e, x in self.by_factor())
        return self._replace(parts=parts, weights=padded(self.weights, 0))


def checked_samples(
    data: ArrayInput, weights: ArrayInput, family: FamilyChoice | families.Family
) -> Samples:
    """The data as `Samples`. A sample with a masked entry or weight has a weight of zero."""
    model = model_of(family)
    if is_product(family) and not (isinstance(data, tuple | list) and len(data) == len(model)):
        raise ValueError(f"The data of this product must be a tuple of {len(model)} arrays.")
    parts = as_floats(*(data if is_product(family) else [data]), masks=True)
    for estimator, x in zip(model, parts, strict=True):
        rank = estimator.family.sample_rank
        square = not isinstance(estimator, estimators.InverseWishartEstimator)
        if (
            x.ndim <= rank
            or 0 in x.shape[-1 - rank :]
            or not (square or x.shape[-1] == x.shape[-2])
        ):
            raise ValueError(
                f"Data for {estimator.family.__name__} must have the shape "
                f"[..., samples{', d' * rank}], not {x.shape}."
            )
    counts = [x.shape[-1 - e.family.sample_rank] for e, x in zip(model, parts, strict=True)]
    (weights,) = as_floats(
        np.ones(counts[0], parts[0].dtype) if weights is None else weights, masks=True
    )
    if len(set(counts)) > 1 or weights.shape[-1:] != (counts[0],):
        raise ValueError(
            f"The numbers of samples differ: {counts} in the data, and weights {weights.shape}."
        )
    weights = filled(weights, 0)
    for estimator, x in zip(model, parts, strict=True):
        if np.ma.isMaskedArray(x):
            hidden = masked_entries(x, x.ndim - estimator.family.sample_rank)
            weights = (jnp if isinstance(weights, Array) else np).where(hidden, 0, weights)
    values = tuple(filled(x, np.nan) for x in parts)
    return Samples(values, weights, model, is_product(family), counts[0])


def first_fault(samples: Samples) -> str | None:
    """What is wrong with the first faulty sample, if there is one. For eager calls."""
    shape = (*samples.batch_shape, samples.length)
    for one in _listed_faults(samples.model, shape, samples.weights, samples.parts):
        ((cause, where),) = one.items()
        if np.asarray(where).any():
            *index, sample = map(int, np.argwhere(where)[0])
            place = f" {index}" if index else ""
            return f"Invalid data{place}, sample {sample}: {cause}."
    return None


@functools.partial(bounded_jit, static_argnums=(0, 1))
def _listed_faults(model: Model, shape: Shape, weights: Array, parts: tuple) -> list[dict]:
    def one(weights: Array, *parts: Array) -> list[dict]:
        faults = _examined(model, weights, [x.T for x in parts])[1]
        return [{cause: where} for cause, where in faults.items()]  # JAX would sort one dictionary

    for _ in shape[:-1]:
        one = jax.vmap(one)
    events = (x.shape[x.ndim - e.family.sample_rank :] for e, x in zip(model, parts, strict=True))
    wide = (jnp.broadcast_to(x, shape + event) for x, event in zip(parts, events, strict=True))
    return one(jnp.broadcast_to(weights, shape), *wide)


def _examined(model: Model, weights: Array, parts: list[Array]) -> tuple[tuple, dict[str, Array]]:
    """One data set in lanes, with a live sample in each absent one's place, and its faults."""
    live, heaviest = weights > 0, weights.argmax()
    usable = tuple(jnp.where(live, x, lax.stop_gradient(x[..., heaviest, None])) for x in parts)
    faults = {
        "its weight is negative or NaN": ~(weights >= 0),
        "its weight is infinite, or the total weight overflows": jnp.isinf(weights.sum())
        & (weights == weights[heaviest]),
        "no sample has any weight": jnp.broadcast_to(~live.any(), live.shape),
    }
    for k, (estimator, x) in enumerate(zip(model, usable, strict=True)):
        factor = f"in factor {k}, " if len(model) > 1 else ""
        broken = ~jnp.isfinite(x).reshape(-1, len(live)).all(0)
        for cause, where in ({"it holds NaN or infinity": broken} | estimator.faults(x)).items():
            faults[factor + cause] = live & where
    return usable, faults


class DataSet(NamedTuple):
    """One screened data set in lanes: ``parts[f][*event, n]``, with ``shares`` that sum to 1."""

    parts: tuple[Array, ...]
    shares: Array
    mass: Array
    ok: Array


def screened(model: Model, weights: Array, parts: tuple[Array, ...], dtype: np.dtype) -> DataSet:
    """From one data set in the users' layout."""
    usable, faults = _examined(model, weights, [x.T.astype(dtype) for x in parts])
    ok = ~functools.reduce(operator.or_, faults.values()).any()
    weights = jnp.where(weights > 0, weights, 0) * jnp.where(ok, 1, jnp.nan)
    mass = weights.sum()
    return DataSet(usable, (weights / mass).astype(dtype), mass.astype(dtype), ok)


def for_each_lane(function: Callable[..., UserTree], *operands: LaneTree) -> LaneTree:
    """A function of one data set in the users' layout, in lanes."""
    if jax.tree.leaves(operands)[0].shape[-1] > 1:
        return flip(jax.vmap(function)(*flip(operands)))
    # Mapped loops take longer to trace, and need masks.
    return expand(flip(function(*flip(pick(operands, 0, -1)))), -1)


class Chunks(NamedTuple):
    """Values ``[chunks, *event, c]``, and shares ``[chunks, c]`` that are zero past the end."""

    values: UserTree
    shares: Array


def chunked(values: UserTree, shares: Array, size: int) -> Chunks:
    """Chunks short enough that their arrays over ``size`` components stay in cache."""
    n = len(shares)
    numbers = size * sum(x.size // n for x in jax.tree.leaves(values))
    length = block_length(n, _ARRAYS * numbers, shortest=_SHORTEST_CHUNK, multiple=_VECTOR)
    return Chunks(in_blocks(values, -1, length), in_blocks(shares, -1, length, "constant"))


def chunk_places(values: Array, size: int, given: Array) -> tuple[Array, Array, Array]:
    """How `chunked` would cut the first ``given`` samples, had they no padding.

    Returns:
        Each one's place by chunk, with -1 for none; and the chunks' number and length. The places
        have room for any ``given``.
    """
    width, n = values.shape
    longest = longest_block(_ARRAYS * size * width, _SHORTEST_CHUNK)
    length = _VECTOR * -(-given // (_VECTOR * -(-given // longest)))
    chunk = jnp.arange(-(-n // longest), dtype=given.dtype)[:, None]
    within = jnp.arange(_VECTOR * -(-min(n, longest) // _VECTOR), dtype=given.dtype)
    places = chunk * length + within
    return jnp.where((within < length) & (places < given), places, -1), -(-given // length), length
