"""Runs a verb's kernel under the contracts that all verbs share."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.types import LaneTree, Shape, UserArray, UserTree
from ..numerics.xla.device import on_cpu
from ..numerics.xla.dispatch import Effort, Job, dispatch
from ..numerics.xla.settings import own_settings
from ..numerics.xla.unstable import is_eager
from .arguments import Batched, require_divergence, require_mixture
from .errors import Status, report
from .log_weights import far_logs_of
from .packing import SIZE, PerSlot, SlotAxes, SparseShortcut
from .precision import joint_loss, with_enough_digits
from .protocols import DivergenceLike, FamilyLike, MixtureLike, Row
from .results import Result, poison, without_nan
from .rounding import Rounded, can_be_packed, gets_own_code, is_light
from .screening import screen
from .units import multiplied_out

Outcome = TypeVar("Outcome")
#: A count, or the function that gives it from the mixtures' lengths.
ByLength: TypeAlias = int | Callable[..., int]


def apply(
    kernel: Callable[..., Outcome],
    mixtures: Mapping[str, MixtureLike],
    extras: Sequence[Batched] = (),
    *,
    divergence: DivergenceLike | None = None,
    merges: bool = False,
    keeps_logs: bool = False,
    slot_axes: SlotAxes | None = None,
    sized_by: int | None = None,
    usually_live: int | None = None,
    passes: ByLength = 1,
    holds: ByLength = 0,
    effort: Effort | Callable[[int], Effort] | None = None,
    refusal: Callable[[Shape], str] | None = None,
    **settings: Hashable,
) -> Outcome:
    """Run ``kernel(*screened_mixtures, *extras, **settings)`` over the broadcast batch.

    Args:
        kernel: A module-level function in the lane layout.
        mixtures: Mixtures of one family, by the name that errors call them.
        extras: Further traced operands, such as thresholds.
        divergence: It is checked, sets the floor, and goes to the kernel with the settings.
        merges: Whether the kernel needs the divergence's barycenter.
        keeps_logs: Whether the kernel heeds `Screened.logs`. Any other gets plain weights, and
            a mixture whose whole mass is outside the float range is refused.
        slot_axes: Which axes of the result run over slots. With them the engine may add and drop
            padding, so that a new length compiles nothing and empty slots cost little. No
            setting may then depend on a length, and ``passes`` and ``holds`` only as functions of
            the lengths. If an axis is `SIZE`, the kernel builds ``size`` slots and fills at most
            ``wanted``, an argument that may be traced.
        sized_by: The mixture that has as many slots as `SIZE` and as any ``size``, such as a
            refiner's start. The result's live slots must come first.
        usually_live: Beside ``slot_axes``, the length that traced code is quickest up to, if the
            verb knows what to expect.
        passes: About how often the kernel goes over all pairs of components; 0 if its work is
            linear. It sizes the chunks and decides on threads.
        holds: About how many numbers it holds for one mixture, if far more than its input.
        effort: For a hot verb, what one mixture takes, in place of those two. Beside
            ``slot_axes`` it is a function of the mixture's length.
        refusal: For a kernel whose `Result` has conditions of its own in ``ok``: says what is wrong
            with the mixture at a batch index.
        settings: Static arguments.
    """
    for name, mixture in mixtures.items():
        require_mixture(mixture, name)
    rows = _of_one_family(mixtures)
    if divergence is not None:
        require_divergence(divergence, rows[0].components, merging=merges)
        settings["divergence"] = divergence = divergence.in_lanes()
    size = settings.get("size") if (SIZE,) in dict(slot_axes or ()).values() else None
    assert size is None or isinstance(size, int)
    floor = 1.0 if divergence is None else divergence.floor
    call = _Call(
        _Verb(kernel, len(rows), floor, keeps_logs, size is not None, sized_by),
        (*rows, *(x.tree for x in extras)),
        (*(row.weights.shape[:-1] for row in rows), *(x.batch_shape for x in extras)),
        tuple(x.per_slot for x in extras),
        functools.partial(_effort, rows, divergence, merges, passes, holds, effort),
        settings,
    )

    def run() -> Outcome:
        with own_settings():
            if not is_eager():
                return call.traced(slot_axes, usually_live)[0]
            result, status = call.eager(slot_axes, size)
            report(status, mixtures, refusal, keeps_logs)
            return result

    return with_enough_digits(run, joint_loss(mixtures.values()))


class _Verb(NamedTuple):
    kernel: Callable[..., LaneTree]
    mixtures: int  # how many of the operands are mixtures
    floor: float
    keeps_logs: bool
    has_size: bool
    sized_by: int | None
    is_size_traced: bool = False  # as the last operand


class _Call(NamedTuple):
    verb: _Verb
    operands: tuple
    batch_shapes: tuple[Shape, ...]
    per_slot: tuple[PerSlot, ...]
    effort: Callable[[Sequence[int]], Effort]
    settings: dict[str, Hashable]

    def _exact(self) -> tuple[Job, tuple[int, ...]]:
        lengths = tuple([row.weights.shape[-1] for row in self.operands[: self.verb.mixtures]])
        return _job(self.verb, self.settings, self.batch_shapes, self.effort(lengths)), lengths

    def traced(self, slot_axes: SlotAxes | None, live: int | None) -> tuple[UserTree, Array]:
        job, rows = self._exact()[0], self.operands[: self.verb.mixtures]
        if slot_axes is not None and self.verb.sized_by is None and on_cpu():
            job = job._replace(
                shortcut=SparseShortcut.if_it_pays(rows, slot_axes, self.per_slot, live)
            )
        return dispatch(job, self.operands)

    def eager(self, slot_axes: SlotAxes | None, size: int | None) -> tuple[UserTree, UserArray]:
        verb, operands, batch_shapes, per_slot, effort, settings = self
        job, lengths = self._exact()
        if slot_axes is None or not can_be_packed(jax.tree.leaves(operands)):
            return dispatch(job, operands)
        batch = job.batch_shape
        if not is_light(math.prod(batch), job.effort.operations):
            kind = verb, settings.get("divergence"), operands[0].components.numbers
            shape = lengths, size, batch_shapes
            if gets_own_code(kind, shape, math.prod(batch), job.effort.operations):
                return dispatch(job, operands)
        rounded = Rounded.of(operands, batch_shapes, batch, verb.mixtures, effort, verb.sized_by)
        if size is not None:
            verb = verb._replace(is_size_traced=True)
            settings = settings | {"size": rounded.size(size)}
        job = _job(
            verb, settings, (rounded.part,) * (len(operands) + verb.has_size), rounded.effort
        )
        return rounded.run(job, per_slot, slot_axes, size)


def _job(
    verb: _Verb, settings: dict[str, Hashable], batch_shapes: tuple[Shape, ...], effort: Effort
) -> Job:
    return Job(_checked_kernel, (("verb", verb), *settings.items()), batch_shapes, effort)


def _checked_kernel(*operands: LaneTree, verb: _Verb, **settings: object) -> tuple[LaneTree, Array]:
    screened = screen(operands[: verb.mixtures], verb.floor, verb.keeps_logs)
    extras = list(operands[verb.mixtures :])
    if verb.has_size:
        settings["wanted"] = extras.pop() if verb.is_size_traced else settings["size"]
    result, in_range = multiplied_out(verb.kernel(*screened, *extras, **settings))
    accepted = ok = converged = screened[0].ok
    if isinstance(result, Result):
        accepted, result = result.ok, without_nan(result)
        ok, converged = result.ok, result.converged
    status = Status.of(accepted, ok, converged, jnp.asarray(in_range))
    return poison(result, ok), status


def _effort(
    rows: Sequence[Row],
    divergence: DivergenceLike | None,
    merges: bool,
    passes: ByLength,
    holds: ByLength,
    stated: Effort | Callable[[int], Effort] | None,
    lengths: Sequence[int],
) -> Effort:
    """What one mixture takes, if the rows had these lengths."""
    searches = divergence is not None and not divergence.in_lanes().associative
    if stated is not None:
        effort = stated(lengths[0]) if callable(stated) else stated
        return effort._replace(iterates=True) if searches else effort
    passes, holds = (x(*lengths) if callable(x) else x for x in (passes, holds))
    components, numbers = rows[0].components, rows[0].components.numbers
    each = divergence.in_lanes().operations(components) if divergence else 20 * numbers
    if not merges:  # the divergence has counted the search for a barycenter
        each = min(each, 400 + 20 * int(numbers**1.5))
    held = holds + 4 * sum(lengths) * numbers
    if not passes:
        return Effort(held, sum(lengths) * each, iterates=merges and searches)
    pairs = math.prod(lengths[:2]) if len(rows) > 1 else lengths[0] ** 2
    held += 4 * pairs * (len(rows) > 1)
    return Effort(held, passes * pairs * each, iterates=passes > 1 or (merges and searches))


@own_settings()
def alike(*components: FamilyLike) -> list[UserTree]:
    """Each widened to the others' form, as a diagonal Gaussian is beside a full one."""
    widest = functools.reduce(lambda a, b: a.widened_to(b), components)
    return [one.widened_to(widest) for one in components]


def _of_one_family(mixtures: Mapping[str, MixtureLike]) -> list[Row]:
    given = [mixture.components for mixture in mixtures.values()]
    for name, mixture in mixtures.items():
        if any(map(np.ma.isMaskedArray, jax.tree.leaves(mixture.components))):
            raise ValueError(
                f"Some of the parameters in {name} are masked. Such components are absent from a "
                "Mixture, and have no value outside one."
            )
    if len(given) > 1 and len(set(kinds := [components.describe() for components in given])) > 1:
        given = alike(*given)
        if len({components.describe() for components in given}) > 1:
            pairs = zip(mixtures, kinds, strict=True)
            found = ", while ".join(f"{name} holds {kind}" for name, kind in pairs)
            raise ValueError(f"The components must be of one family and dimension: {found}.")
    return [
        Row(m.weights, c, far_logs_of(m)) for m, c in zip(mixtures.values(), given, strict=True)
    ]
