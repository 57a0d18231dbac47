"""What the kernels need to know about the device that they are traced for."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .unstable import jit_context, set_xla_metadata

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: ``with planning_for("gpu"):`` traces the accelerator's plan on any host. Plans differ in speed
#: only, and the setting is part of ``jax.jit``'s cache key.
planning_for = jit_context(None)
_single_kernel = jit_context(False)


def on_cpu() -> bool:
    """Whether to plan for caches and vector units, rather than for few, wide launches."""
    default = jax.default_device.value  # a device, a platform's name, or None
    platform = planning_for.value or getattr(default, "platform", default) or jax.default_backend()
    return platform == "cpu"


def in_single_kernel() -> bool:
    return _single_kernel.value


def unless(needless: Array, otherwise: Result, work: Callable[[], Result]) -> Result:
    """``work()``, which a CPU skips where it is ``needless`` and would give ``otherwise``.

    On an accelerator a branch waits for the host, which costs more than the work.
    """
    return lax.cond(needless, lambda: otherwise, work) if on_cpu() else work()


def fenced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep XLA's CPU backend from fusing ``function`` with its neighbours.

    A gather, transpose or dynamic slice that is fused into arithmetic stops the whole kernel from
    being vectorised, which costs tenfold, and a fused sum is redone for each of its users. jax 0.10
    drops ``optimization_barrier`` before it fuses, but no version inlines a call that is so marked.
    """
    return _tagged_call(function, inlineable="false")


def single_kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile ``function``, loops and all, into one CPU routine with no launches inside it.

    XLA does this by itself for the smallest loops. It cannot hold a sort, a library call or, before
    jax 0.12.1, a scatter.
    """

    def inside(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _single_kernel(on_cpu()):
            return function(*args, **kwargs)

    return _tagged_call(inside, inlineable="false", xla_cpu_small_call="true")


def moved(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fenced`, for a function that gathers or transposes, and must really move the data.

    XLA would otherwise hand on a strided view, and fuse the copy into what follows.
    """
    flat = fenced(lambda *args, **kwargs: jax.tree.map(jnp.ravel, function(*args, **kwargs)))
    traced = jax.jit(function)

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        shapes = traced.eval_shape(*args, **kwargs)
        return jax.tree.map(lambda x, like: x.reshape(like.shape), flat(*args, **kwargs), shapes)

    return run


def _tagged_call(function: Callable[Arguments, Result], **tags: str) -> Callable[Arguments, Result]:
    @jax.jit
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> tuple[Result, Array | None]:
        return function(*args, **kwargs), jnp.int32(0) if in_single_kernel() else None

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (on_cpu() and set_xla_metadata):
            return function(*args, **kwargs)
        result, spare = set_xla_metadata(call(*args, **kwargs), **tags)
        if in_single_kernel():
            # There jax 0.10 cannot link a call whose only result is large enough to be threaded.
            result, _ = lax.optimization_barrier((result, spare))
        return result

    return run
