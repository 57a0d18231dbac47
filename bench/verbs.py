"""Every verb, family and divergence: time, compile time and memory.

``python -m bench.verbs [names]`` measures the named rows or groups, or all of them, and prints each
row as it is done. Nearly all of the run is compiling, so by default a row has one small input and
the eager call, and one row for each kind of derivative has the jitted gradient too.
``--interfaces`` picks from ``eager``, ``grad``, ``jit``, ``vmap``, ``vmap-grad`` and ``padded``
(under ``jit``, with three empty slots for each live one). ``--sizes large`` has ten times the
components.

Times are for each mixture of a float32 batch, with processor time in brackets. "Compiling" has a
figure for each interface. So has "Work", but for the eager call: it is the most memory that the
program holds beside its arguments and results, for the whole batch. With
``JAX_COMPILATION_CACHE_DIR`` set a repeat is quick, but then "Compiling" is little but tracing.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mixred_jax as mr
from bench.common import duration, on_device, print_machine, print_table, random_arrays
from bench.divergences import mixture_of
from mixred_jax import classic, fusion

SIZE, DIMENSION, BATCH = 6, 3, 96
INTERFACES = "eager", "grad", "jit", "vmap", "vmap-grad", "padded"
USUAL = INTERFACES[:2]
#: An accelerator needs this many times the batch to be busy.
ACCELERATOR_FACTOR = 64
KEY = jax.random.key(0)


class Given:
    """The arguments that rows pick from, each built when it is first asked for."""

    def __init__(self, family: str | None, batch: int, n: int) -> None:
        self.n, self.size = n, min(SIZE, n - 1)
        self.mixture = (
            mixture_of(family, batch, n)
            if family
            else on_device(random_arrays(batch, n, DIMENSION, seed=8))
        )
        self.components = self.mixture.components

    @functools.cached_property
    def reduction(self) -> mr.Reduction:
        return mr.reduce(self.mixture, self.size)

    @functools.cached_property
    def start(self) -> mr.Mixture:
        return self.reduction.mixture

    @functools.cached_property
    def tree(self) -> mr.MergeTree:
        return mr.merge_tree(self.mixture)

    @functools.cached_property
    def data(self) -> Any:
        """Twenty samples for each component."""
        samples = self.start.sample(KEY, 20 * self.n)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), samples)


class Row(NamedTuple):
    """``verb`` gets the attributes of `Given` that ``takes`` names. The first is differentiated."""

    verb: Callable[..., Any]
    takes: str = "mixture"
    batch: int = BATCH  # at the smaller size
    slots: tuple[int, int] = (29, 290)
    family: str | None = None


def to_size(verb: Callable[..., Any], *args: Any, batch: int = BATCH, **keywords: Any) -> Row:
    return Row(lambda a: verb(a, SIZE, *args, **keywords), batch=batch)


def from_start(verb: Callable[..., Any], *args: Any, batch: int = BATCH, **keywords: Any) -> Row:
    return Row(lambda a, b: verb(a, b, *args, **keywords), "mixture start", batch)


def _log_prob(mixture: mr.Mixture, data: Any) -> jax.Array:
    axis = len(mixture.batch_shape)
    return mixture.log_prob(jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0)[:200], data))


W2, ADAM = mr.SquaredWasserstein(), optax.adam(0.05)
FEW, SOURCES = (11, 110), (5, 50)
CLOSED = mr.ReverseKL(), W2
ITERATED = (
    *(mr.Jeffreys(), mr.CauchySchwarz(), mr.Bhattacharyya(), mr.ISE(), mr.NISE(), mr.TSL()),
    *(mr.SquaredHellinger(), mr.Chernoff(0.3), mr.AlphaDivergence(0.3)),
)
FAMILIES = "DiagonalGaussian", "Gamma", "InverseWishart", "Poisson", "Bernoulli", "GGIW"


def _named(divergence: mr.Divergence) -> str:
    return type(divergence).__name__


GROUPS: dict[str, dict[str, Row]] = {
    "reducing": {
        "reduce": to_size(mr.reduce),
        "reduce:MaxSlope": to_size(mr.reduce, stop=mr.MaxSlope(0.15)),
        "reduce:MaxLoss": to_size(mr.reduce, stop=mr.MaxLoss(0.2)),
        "merge_tree": Row(mr.merge_tree),
        "cut": Row(lambda tree: tree.cut(SIZE), "tree"),
        "merge_costs": Row(mr.merge_costs),
        "reduce_global": to_size(mr.reduce_global, batch=32)._replace(slots=FEW),
        "reduce_large": Row(
            lambda a: mr.reduce_large(a, a.slots // 10), "mixture", 4, (2900, 29000)
        ),
        "prune": to_size(mr.prune),
        "prune:cost": to_size(mr.prune, by="cost"),
    },
    "refining": {
        "refine": from_start(mr.refine),
        "refine:soft": from_start(mr.refine, temperature=0.5),
        "refine:keep_weights": from_start(mr.refine, keep_weights=True),
        "refine:soft,keep_weights": from_start(
            mr.refine, temperature=0.5, keep_weights=True, batch=32
        ),
        "refine:Wasserstein": from_start(mr.refine, W2, batch=32),
        "polish": Row(mr.polish, "mixture reduction"),
        "optimize": from_start(mr.optimize, mr.ISE(), batch=8),
        "optimize:adam": from_start(mr.optimize, mr.relaxed_transport, ADAM, batch=8),
    },
    "comparing": {
        "pairwise": Row(lambda p, b: mr.pairwise(p, b.components), "components start"),
        "barycenter": Row(mr.barycenter),
        "best_single:ISE": Row(lambda a: mr.best_single(a, mr.ISE()), batch=32),
        "best_single:ReverseKL": Row(lambda a: mr.best_single(a, mr.ReverseKL()), batch=8),
        "mixture_divergence": from_start(mr.mixture_divergence),
        "estimate_divergence": from_start(
            functools.partial(mr.estimate_divergence, KEY), samples=1000, batch=32
        ),
        "transport": from_start(mr.transport),
        "transport:Sinkhorn": from_start(mr.transport, epsilon=0.1),
        "transport:Wasserstein": from_start(mr.transport, W2),
        "relaxed_transport": from_start(mr.relaxed_transport),
    },
    "densities": {
        "log_prob": Row(_log_prob, "mixture data"),
        "sample": Row(lambda a: a.sample(KEY, 200)),
        "stack": Row(lambda a, b: mr.stack([a, b]), "mixture start"),
        "fit": Row(lambda x: mr.fit(KEY, x, SIZE), "data", 16),
        "refit": Row(mr.refit, "data start", 16),
        "select_order": Row(lambda x: mr.select_order(KEY, x, 2 * SIZE), "data", 16),
    },
    "fusion": {
        "arithmetic": Row(lambda a, b: fusion.arithmetic([a, b]), "mixture start"),
        "geometric": Row(fusion.geometric, "components", slots=SOURCES),
        "chernoff_weights": Row(fusion.chernoff_weights, "components", 32, SOURCES),
        "diversity_weights": Row(fusion.diversity_weights, "components", 8, SOURCES),
        "optimal_weights": Row(fusion.optimal_weights, "components start", 8, SOURCES),
    },
    "classic": {
        **{
            name: to_size(getattr(classic, name))
            for name in ("kitagawa", "salmond_joining", "west", "enhanced_west", "w2_local")
        },
        "salmond_clustering": Row(classic.salmond_clustering),
        "prune_merge_cap": to_size(classic.prune_merge_cap),
        "cowa": to_size(classic.cowa),
        **{
            name: to_size(getattr(classic, name), batch=16)._replace(slots=FEW)
            for name in ("williams", "petrucci", "ardeshiri", "gmrc")
        },
        "progressive": Row(lambda a: classic.progressive(a, 4), "mixture", 4, FEW),
        "brute_force": Row(lambda a: classic.brute_force(a, 3), "mixture", 16, (7, 10)),
        **{
            name: from_start(getattr(classic, name), batch=32)
            for name in ("dphem", "hem", "variational", "ise_weights")
        },
        "ise_gradient": from_start(classic.ise_gradient, batch=8),
    },
    "divergences": {
        **{f"reduce:{_named(d)}": to_size(mr.reduce, d) for d in CLOSED},
        **{
            f"reduce:{_named(d)}": to_size(mr.reduce, d, batch=32)._replace(slots=FEW)
            for d in ITERATED
        },
        **{
            f"barycenter:{_named(d)}": Row(functools.partial(mr.barycenter, divergence=d), batch=32)
            for d in (W2, mr.Jeffreys(), mr.Bhattacharyya(), mr.ISE())
        },
        **{
            # Pearson's and Neyman's values, and so their slopes, reach the end of the float range.
            f"pairwise:{_named(d)}": Row(
                lambda p, b, d=d: mr.pairwise(p, b.components, d).clip(max=1e9), "components start"
            )
            for d in (mr.JensenRenyi(), mr.Pearson(), mr.Neyman())
        },
    },
    "families": {
        **{f"reduce:{f}": to_size(mr.reduce)._replace(family=f) for f in FAMILIES},
        "refine:GGIW": from_start(mr.refine, batch=32)._replace(family="GGIW"),
        "mixture_divergence:GGIW": from_start(mr.mixture_divergence)._replace(family="GGIW"),
        "log_prob:GGIW": Row(_log_prob, "mixture data", 32, family="GGIW"),
        "sample:GGIW": Row(lambda a: a.sample(KEY, 200), batch=32, family="GGIW"),
    },
}
ROWS = {name: row for group in GROUPS.values() for name, row in group.items()}
#: The rows whose gradient is measured by default.
GRADIENTS = {
    *("reduce", "merge_tree", "refine:soft", "optimize", "barycenter:Jeffreys", "transport"),
    *("mixture_divergence", "estimate_divergence", "log_prob", "fit", "chernoff_weights"),
    *("reduce:SquaredWasserstein", "reduce:GGIW"),
}


def floats(tree: Any) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def transformed(verb: Callable[..., Any], interface: str) -> Callable[..., Any]:
    def total(*arguments: Any) -> jax.Array:
        return sum(jnp.where(jnp.isinf(x), 0, x).sum() for x in floats(verb(*arguments)))

    gradient = jax.value_and_grad(total, allow_int=True)
    others = {"vmap": jax.vmap(verb), "grad": gradient, "vmap-grad": jax.vmap(gradient)}
    return jax.jit(others.get(interface, verb))


def padded(mixture: mr.Mixture) -> mr.Mixture:
    weights = np.repeat(mixture.weights, 4, -1) * (np.arange(4 * mixture.slots) % 4 == 0)
    components = jax.tree.map(lambda x: np.repeat(x, 4, 1), mixture.components)
    return jax.device_put(mr.Mixture(weights, components))


@functools.lru_cache(4)
def _given(family: str | None, batch: int, n: int) -> Given:
    return Given(family, batch, n)


def arguments_of(row: Row, large: bool, factor: float = 1) -> tuple[int, list[Any]]:
    """The batch size and the arguments. The larger mixtures come in a third of the batch."""
    batch, most = (max(round(b * factor / (3 if large else 1)), 1) for b in (row.batch, BATCH))
    # Rows share one input, so that a start is compiled once.
    given = _given(row.family, batch if row.takes == "mixture" else most, row.slots[large])
    arguments = [getattr(given, name) for name in row.takes.split()]
    return batch, jax.tree.map(lambda x: jax.device_put(np.asarray(x)[:batch]), arguments)


class Measurement(NamedTuple):
    seconds: float
    processor_seconds: float
    compiling: float  # in processor seconds
    work: int | None
    result: Any


def measure(verb: Callable[..., Any], interface: str, arguments: list[Any]) -> Measurement:
    def call() -> tuple[float, float]:
        wall, processor = time.perf_counter(), time.process_time()
        jax.block_until_ready(verb(*arguments))
        return time.perf_counter() - wall, time.process_time() - processor

    if interface == "padded" and isinstance(arguments[0], mr.Mixture):
        arguments = [padded(arguments[0]), *arguments[1:]]
    start, work = time.process_time(), None
    if interface != "eager":
        verb = transformed(verb, interface).lower(*arguments).compile()
        work = verb.memory_analysis().temp_size_in_bytes
    result = jax.block_until_ready(verb(*arguments))
    first, times = time.process_time() - start, [call()]
    while sum(wall for wall, _ in times) < 0.15:
        times.append(call())
    seconds, processor = np.min(times, 0)
    return Measurement(seconds, processor, max(first - processor, 0), work, result)


def remarks(found: dict[str, Measurement]) -> Iterator[str]:
    for interface, measurement in found.items():
        if any(np.isnan(x).any() for x in floats(measurement.result)):
            yield f"NaN under {interface}"
    converged = np.mean(getattr(next(iter(found.values())).result, "converged", True))
    if converged < 1:
        yield f"{converged:.0%} converged"


def table_row(name: str, large: bool, options: argparse.Namespace) -> list[str]:
    row = ROWS[name]
    batch, arguments = arguments_of(row, large, options.factor)
    ways = options.interfaces or (USUAL if name in GRADIENTS else ["eager"])
    found = {way: measure(row.verb, way, arguments) for way in ways}

    def cell(way: str) -> str:
        times = [duration(seconds / batch) for seconds in found.get(way, ())[:2]]
        return "{} ({})".format(*times) if times else ""

    return [
        name,
        f"{batch}×{row.slots[large]}",
        *map(cell, options.interfaces or USUAL),
        " / ".join(f"{m.compiling:.0f}" for m in found.values()),
        " / ".join(f"{m.work / 1e6:.1f}" for m in found.values() if m.work is not None),
        ", ".join(remarks(found)),
    ]


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for name in (row for pick in options.names or GROUPS for row in GROUPS.get(pick, [pick])):
        for size in options.sizes:
            yield table_row(name, size == "large", options)


def main() -> None:
    listing = "\n".join(f"{group}: {' '.join(names)}" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    factor = 1 if jax.default_backend() == "cpu" else ACCELERATOR_FACTOR
    parser.add_argument("names", nargs="*", help="rows or groups")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES)
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=["small"])
    parser.add_argument("--factor", type=float, default=factor, help="scales every batch")
    options = parser.parse_args()
    if unknown := set(options.names) - {*ROWS, *GROUPS}:
        parser.error(f"no such row or group: {', '.join(sorted(unknown))}")
    print_machine()
    ways = options.interfaces or USUAL
    header = "Verb", "Batch×n", *ways, "Compiling, processor s", "Work, MB", "Remarks"
    print_table(header, rows(options))


if __name__ == "__main__":
    main()
