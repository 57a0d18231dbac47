"""Rounds the shapes of eager calls up, so that a new length, size or batch compiles nothing.

One light mixture always runs on a rounded shape. A batch, or a heavy mixture, gets code for its
exact shape, until the process has shown that its shapes keep changing.
"""

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from ..numerics.types import Shape, UserArray, UserTree
from ..numerics.xla.compiled import bounded_jit
from ..numerics.xla.device import on_cpu
from ..numerics.xla.dispatch import Effort, Job, in_parts, run_job
from ..numerics.xla.settings import own_settings
from ..numerics.xla.unstable import cpu_options, is_eager, put_beside
from .packing import (
    Over,
    Packing,
    Padding,
    PerSlot,
    SlotAxes,
    leaf_axes,
    occupied,
    packed,
    restored,
)
from .protocols import Row

_COARSE_LENGTHS = 64, 256, 1024, 4096, 16384
_COARSE_SIZES = 16, 64, 256
_PART = 32  # mixtures that the code for any batch takes at once
_MOST_SINGLES = 4  # a batch up to this size goes one mixture at a time

# Operations of a whole call: up to which it is light, from which a batch is worth its own code for
# longer, and from which it takes about as long as compiling and always gets its own.
_LIGHT, _LARGE, _HUGE = 3 * 10**7, 2 * 10**8, 5 * 10**10
_EXACT_SHAPES, _EXACT_LARGE_SHAPES = 3, 12  # for each verb and family
_MOST_MOVED = 2**20  # numbers that may come back from an accelerator, to be packed on the host
_MOST_ON_HOST = 2**16  # numbers for which NumPy is about as quick as compiled code

_LEAF = jax.tree.structure(0)
_exact_shapes: dict[Hashable, set[Hashable]] = {}


def _fine(count: int) -> int:
    """The next of 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << max(count - 1, 3).bit_length()
    return power * 3 // 4 if 4 < count <= power * 3 // 4 else power


def _coarse(count: int, ladder: Sequence[int]) -> int:
    rung = bisect.bisect_left(ladder, count)
    return ladder[rung] if rung < len(ladder) else _fine(count)


def can_be_packed(leaves: Sequence[UserArray]) -> bool:
    """Whether concrete arrays may pass through the host, and their results lie anywhere."""
    if True in [getattr(x, "committed", False) for x in leaves]:
        return False
    is_near = on_cpu() or sum(x.size for x in leaves) <= _MOST_MOVED
    return is_near and jax.sharding.get_abstract_mesh().empty


def is_light(batch: int, operations: int) -> bool:
    """Whether a call always runs on a rounded shape."""
    return batch == 1 and operations <= _LIGHT


def gets_own_code(kind: Hashable, shape: Hashable, batch: int, operations: int) -> bool:
    """Whether any other runs on its exact ``shape``. The answer for a shape never changes."""
    if not batch or batch * operations > _HUGE:
        return True
    shapes = _exact_shapes.setdefault(kind, set())
    if len(shapes) < (_EXACT_LARGE_SHAPES if batch * operations > _LARGE else _EXACT_SHAPES):
        shapes.add(shape)
    return shape in shapes


class Rounded(NamedTuple):
    """Operands on the host, with no batch axis or one, and the shape that they will run on."""

    operands: tuple
    packings: list[Packing | Padding]
    lengths: list[int]
    effort: Effort
    batch: Shape
    part: Shape
    sized_by: int | None

    @classmethod
    def of(
        cls,
        operands: tuple,
        batch_shapes: Sequence[Shape],
        batch: Shape,
        mixtures: int,
        effort: Callable[[Sequence[int]], Effort],
        sized_by: int | None,
    ) -> "Rounded":
        if batch:
            operands = tuple(map(functools.partial(_flat, batch), operands, batch_shapes))
        taken = [_occupied(row) for row in operands[:mixtures]]
        counts = [int(x.sum(-1).max() if batch else np.count_nonzero(x)) for x in taken]
        part = () if math.prod(batch) <= _MOST_SINGLES else (_PART,)
        lengths = [_coarse(count, _COARSE_LENGTHS) for count in counts]
        if sized_by is not None:  # the result has this one's slots, be they live or not
            counts[sized_by] = taken[sized_by].shape[-1]
            lengths[sized_by] = _coarse(counts[sized_by], _COARSE_SIZES)
        # An accelerator takes a step for each slot, live or not.
        if (needed := effort(lengths)).operations > _LIGHT or not on_cpu():
            # A batch's loops run in step over all the slots, but its code must serve many shapes.
            lengths = [1 << max(n - 1, 3).bit_length() if part else _fine(n) for n in counts]
            needed = effort(lengths)
        packings = list(map(Packing.on_host, taken, lengths))
        return cls(operands, packings, lengths, needed, batch, part, sized_by)

    def size(self, size: int) -> int:
        """The slots of a result that is to have ``size``."""
        if self.sized_by is not None:
            return self.lengths[self.sized_by]
        return _coarse(size, _COARSE_SIZES[: bisect.bisect(_COARSE_SIZES, self.lengths[0])])

    def run(
        self, job: Job, per_slot: Sequence[PerSlot], slot_axes: SlotAxes, size: int | None
    ) -> tuple[UserTree, UserArray]:
        """A job's result in the caller's shapes, and its status. A ``size`` is its last operand."""
        batch, packings, rank = self.batch, self.packings, len(self.batch[:1])
        leaves, structures = list[UserArray](), []
        owners = *((one, True) for one in packings), *((packings[0], each) for each in per_slot)
        for operand, (packing, each) in zip(self.operands, owners, strict=True):
            own, structure = jax.tree.flatten(operand)
            leaves += [packed(x, each, packing) for x in own]
            structures.append(structure)
        if size is not None:
            leaves.append(np.full(math.prod(batch), size, np.int32) if batch else np.int32(size))
            structures.append(_LEAF)
        # `SIZE` points to the last packing.
        if self.sized_by is not None:
            packings = [*packings, packings[self.sized_by]]
        elif size is not None:
            packings = [*packings, Padding(size, self.size(size), rank)]
        compiled = _soon if on_cpu() else _portable
        launch = functools.partial(compiled, job, tuple(structures), slot_axes)
        parts = in_parts(launch, job, leaves) if batch else [launch(*leaves)]
        found, form = parts[-1]
        like = found[-1].block_until_ready()  # raises after a failed allocation
        if batch:
            join = np.concatenate if self.part else np.stack
            columns = zip(*(part for part, _ in parts), strict=True)
            found = [join(column)[: math.prod(batch)] for column in columns]
        for k, over in enumerate(form.axes):
            if over:
                found[k] = restored(found[k], over, packings, rank)
        *results, status = [x.reshape(batch + x.shape[1:]) for x in found] if batch else found
        return jax.tree.unflatten(form.structure, put_beside(results, like)), status


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Form:
    """What makes a result of its leaves."""

    structure: PyTreeDef
    axes: tuple[Over, ...]


def _on_leaves(
    job: Job, structures: tuple[PyTreeDef, ...], slot_axes: SlotAxes, *leaves: Array
) -> tuple[list[Array], _Form]:
    """A job from leaves to leaves, since pytrees would take as long as a small kernel."""
    result, status = run_job(
        job, jax.tree.unflatten(jax.tree_util.treedef_tuple(structures), leaves), None
    )
    results, structure = jax.tree.flatten(result)
    return [*results, status], _Form(structure, leaf_axes(result, slot_axes))


_portable = bounded_jit(_on_leaves, (0, 1, 2))
_soon = bounded_jit(_on_leaves, (0, 1, 2), cpu_options(quick_to_compile=True))


def _occupied(row: Row) -> np.ndarray:
    far_logs = None if row.far_logs is None else np.asarray(row.far_logs)
    return occupied(np.asarray(row.weights), far_logs)


def _flat(batch: Shape, tree: UserTree, own: Shape) -> UserTree:
    def leaf(x: UserTree) -> np.ndarray:
        x = np.asarray(x)
        event = x.shape[len(own) :]
        x = x if own == batch else np.broadcast_to(x, batch + event)
        return x.reshape(math.prod(batch), *event)

    return jax.tree.map(leaf, tree)


def rounded_length(count: int, operations: int) -> int:
    """A length for ``count`` entries, if each takes so many ``operations``, be it live or not."""
    length = _coarse(count, _COARSE_LENGTHS)
    if length * operations <= _LIGHT // 30:
        return length
    return count if count * operations > _LARGE else _fine(count)


def rounded_row(row: Row, operations: int) -> Row:
    """One concrete mixture at a rounded length, for so many ``operations`` on each slot."""
    if row.weights.ndim > 1 or not is_eager() or not can_be_packed(jax.tree.leaves(row)):
        return row
    taken = _occupied(row)
    length = rounded_length(int(np.count_nonzero(taken)), operations)
    return jax.tree.map(Packing.on_host(taken, length).packed, row)


def on_host_if_small(function: Callable[..., UserTree]) -> Callable[..., UserTree]:
    """For a function that takes NumPy or JAX arrays: small eager calls then compile nothing."""
    compiled = bounded_jit(function)

    @functools.wraps(function)
    def run(*arrays: UserTree) -> UserTree:
        leaves = jax.tree.leaves(arrays)
        is_small = sum(x.size for x in leaves) <= _MOST_ON_HOST
        if not (is_small and is_eager() and can_be_packed(leaves)):
            return compiled(*arrays)
        with np.errstate(all="ignore"):
            return jax.device_put(function(*jax.tree.map(np.asarray, arrays)))

    return own_settings()(run)
