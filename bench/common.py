"""Inputs, timing and tables for the benchmarks."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mixred_jax as mr


def random_arrays(batch: int, n: int, d: int, seed: int = 0) -> tuple[np.ndarray, ...]:
    """Generic float64 weights, means and covariances."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(batch, n, d, d + 4))
    weights, means = rng.uniform(0.05, 1, (batch, n)), rng.uniform(-5, 5, (batch, n, d))
    return weights, means, root @ root.swapaxes(-1, -2) / (d + 4)


def on_device(arrays: Sequence[np.ndarray], dtype: str = "float32", copies: int = 1) -> mr.Mixture:
    held = (jnp.asarray(x.astype(dtype)) for x in arrays)
    weights, means, covariances = (jnp.tile(x, (copies,) + (1,) * (x.ndim - 1)) for x in held)
    return mr.Mixture(weights, mr.Gaussian(means, covariances))


def once(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def timed(function: Callable[..., Any], *args: Any, budget: float = 0.5) -> tuple[float, float]:
    """The seconds of the first call, and of the quickest of those that follow within ``budget``."""
    first, times = once(function, *args), [once(function, *args)]
    while sum(times) < budget:
        times.append(once(function, *args))
    return first, min(times)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def print_machine() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device}; host {platform.machine()}, {cores} cores\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A Markdown table, printed row by row as the rows are measured."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
