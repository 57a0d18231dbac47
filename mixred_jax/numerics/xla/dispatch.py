"""Takes a kernel from a user's call to the hardware: broadcasting, host threads and meshes."""

import functools
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from ..types import Shape, UserTree
from .chunks import in_lanes, lane_count, over_batch
from .compiled import bounded_jit
from .device import on_cpu, planning_for
from .meshes import batch_sharding, on_each_device, on_the_mesh, varying_alike
from .settings import callers_settings
from .unstable import cpu_options
from .unstable import is_eager as is_eager

_WORK_PER_THREAD = 2_000_000  # a thread costs about as much as this many vectorised operations
_BRIEF = 10**7  # operations of a call up to which quick compiling counts for more than quick code


class Effort(NamedTuple):
    """What one mixture takes, roughly: numbers held at once, and arithmetic operations."""

    numbers: int
    operations: int
    on_accelerator: int = 0  # further numbers that are held there
    iterates: bool = False  # so that its code is long, and slow to compile

    def footprint(self, itemsize: int) -> int:
        """The bytes that are held, under the plan that is being traced."""
        return (self.numbers + (0 if on_cpu() else self.on_accelerator)) * itemsize


class Job(NamedTuple):
    """Everything about a call that is static.

    ``kernel(*operands, **dict(settings))`` works in lanes. The leaves of operand ``k`` lead with
    the axes ``batch_shapes[k]``, and those shapes broadcast. ``shortcut(run, *chunk)`` may stand in
    for ``run(*chunk)``, both in the users' layout.
    """

    kernel: Callable[..., UserTree]
    settings: tuple[tuple[str, Hashable], ...]
    batch_shapes: tuple[Shape, ...]
    effort: Effort
    shortcut: Callable[..., UserTree] | None = None

    @property
    def batch_shape(self) -> Shape:
        if len(set(self.batch_shapes)) == 1:
            return self.batch_shapes[0]
        try:
            return np.broadcast_shapes(*self.batch_shapes)
        except ValueError:
            shapes = " and ".join(str(shape) for shape in self.batch_shapes if shape)
            raise ValueError(f"The batch shapes {shapes} do not broadcast.") from None


def dispatch(job: Job, operands: tuple) -> UserTree:
    """Run a job. The result's leaves lead with the broadcast batch shape."""
    if jax.default_backend() == "cpu" or planning_for.value:
        return _dispatch(job, operands)
    with planning_for(_committed_platform(operands)):
        return _dispatch(job, operands)


def _committed_platform(operands: tuple) -> str | None:
    """Where the operands were put, which on a host with an accelerator may be its CPU."""
    for x in jax.tree.leaves(operands):
        if isinstance(x, Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            return next(iter(x.devices())).platform
    return None


def _dispatch(job: Job, operands: tuple) -> UserTree:
    batch, sharding = math.prod(job.batch_shape), batch_sharding(operands, job.batch_shapes)
    if not (on_cpu() and is_eager()):
        return _portable(job, operands if is_eager() else on_the_mesh(operands), sharding)
    parts = min(batch, batch * job.effort.operations // _WORK_PER_THREAD)
    if parts > 1 and _cores() > 1 and on_one_device(operands):
        return _threaded(job, operands, min(parts, _cores()))
    return _tuned(job, operands, sharding)


def on_one_device(operands: tuple) -> bool:
    arrays = (x for x in jax.tree.leaves(operands) if isinstance(x, Array))
    return jax.sharding.get_abstract_mesh().empty and all(
        x.sharding.num_devices == 1 for x in arrays
    )


def _broadcast(job: Job, operands: tuple) -> tuple:
    def widen(shape: Shape, x: Array) -> Array:
        return jnp.broadcast_to(x, job.batch_shape + x.shape[len(shape) :])

    return tuple(
        jax.tree.map(functools.partial(widen, shape), operand)
        for shape, operand in zip(job.batch_shapes, operands, strict=True)
    )


def _reshape_batch(tree: Any, old: Shape, new: Shape) -> UserTree:
    return jax.tree.map(lambda x: x.reshape(new + x.shape[len(old) :]), tree)


def _flatten(job: Job, operands: tuple) -> tuple:
    shape = job.batch_shape
    return _reshape_batch(_broadcast(job, operands), shape, (math.prod(shape),))


def _run_flat(job: Job, operands: tuple) -> UserTree:
    itemsize = max(x.dtype.itemsize for x in jax.tree.leaves(operands))
    kernel = functools.partial(in_lanes, functools.partial(job.kernel, **dict(job.settings)))
    kernel = functools.partial(job.shortcut, kernel) if job.shortcut else kernel
    return over_batch(kernel, job.effort.footprint(itemsize), *operands)


def run_job(job: Job, operands: tuple, sharding: NamedSharding | None) -> UserTree:
    """What `dispatch` compiles."""

    def local(operands: tuple, batch_shapes: tuple[Shape, ...]) -> UserTree:
        part = job._replace(batch_shapes=batch_shapes)
        flat = _flatten(part, varying_alike(operands))
        return _reshape_batch(_run_flat(part, flat), (-1,), part.batch_shape)

    if sharding is None:
        return local(operands, job.batch_shapes)
    # Chunks of the global batch would gather it.
    return on_each_device(local, operands, job.batch_shapes, sharding)


def _for_the_cpu(function: Callable[..., UserTree]) -> Callable[..., UserTree]:
    """Compiles a job's function, in less time if it is brief, or long code that needs no lanes."""
    tuned, soon = (
        bounded_jit(function, (0, 2), cpu_options(quick_to_compile=x)) for x in (False, True)
    )

    def run(job: Job, *args: object) -> UserTree:
        batch, effort = max(math.prod(job.batch_shape), 1), job.effort
        is_serial = effort.iterates and lane_count(batch, effort.footprint(4)) == 1
        return (soon if is_serial or batch * effort.operations <= _BRIEF else tuned)(job, *args)

    return run


_portable = bounded_jit(run_job, (0, 2))
_tuned = _for_the_cpu(run_job)


@functools.cache
def _cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    try:
        import joblib  # a tenth of a second, which small calls need not pay
    except RuntimeError:  # Python is shutting down
        return 1
    return joblib.cpu_count()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cores(), "mixred")


@_for_the_cpu
def _run_part(job: Job, operands: tuple, length: int, start: int) -> UserTree:
    flat = _flatten(job, operands)
    return _run_flat(job, jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), flat))


@functools.partial(bounded_jit, static_argnums=(0,))
def _join_parts(shape: Shape, parts: list) -> UserTree:
    def join(*leaves: Array) -> Array:
        overlap = sum(map(len, leaves)) - math.prod(shape)  # the last part starts early, to fit
        return jnp.concatenate([*leaves[:-1], leaves[-1][overlap:]])

    return _reshape_batch(jax.tree.map(join, *parts), (-1,), shape)


def _threaded(job: Job, operands: tuple, parts: int) -> UserTree:
    """XLA runs a loop on one core, so give each core a part of the batch from its own thread."""
    batch = math.prod(job.batch_shape)
    length = math.ceil(batch / parts)
    operands = jax.tree.map(jnp.asarray, operands)
    run = one_launch_at_a_time(functools.partial(_run_part, job, operands, length))
    return _join_parts(job.batch_shape, in_threads(run, range(0, batch, length)))


def one_launch_at_a_time(run: Callable[[int], UserTree]) -> Callable[[int], UserTree]:
    """So that one thread compiles, and the others wait for it."""
    launching = threading.Lock()

    def work(start: int) -> UserTree:
        with launching:
            part = run(start)
        return jax.block_until_ready(part)

    return work


def in_threads(run: Callable[[int], UserTree], steps: range) -> list[UserTree]:
    """``run`` for each of the steps, on all cores and under the caller's settings."""
    in_callers_settings = callers_settings(planning_for)

    def work(step: int) -> UserTree:
        with in_callers_settings():
            return run(step)

    try:
        done = _pool().map(work, steps)
    except RuntimeError:  # once the main thread has ended, Python's pools take no more work
        done = map(work, steps)
    return list(done)


def in_parts(launch: Callable[..., UserTree], job: Job, leaves: list[np.ndarray]) -> list[UserTree]:
    """Run arrays with one batch axis of any length, through a job for a fixed length or for one."""
    length, batch = math.prod(job.batch_shape), len(leaves[0])

    def run(start: int) -> UserTree:
        rows = np.minimum(np.arange(start, start + length), batch - 1).reshape(job.batch_shape)
        return launch(*(x.take(rows, 0) for x in leaves))

    starts = range(0, batch, length)
    is_shared = on_cpu() and len(starts) > 1 and length * job.effort.operations > _WORK_PER_THREAD
    return in_threads(one_launch_at_a_time(run), starts) if is_shared else list(map(run, starts))
