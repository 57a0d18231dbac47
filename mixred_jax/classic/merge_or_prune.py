"""The reducers that weigh every merge against every pruning."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..engine.arguments import static_size
from ..engine.protocols import Weighted
from ..engine.running import apply
from ..engine.screening import Screened
from ..mixture import Mixture
from ..numerics.types import Components, LaneTree
from ..numerics.xla.chunks import choose
from ..numerics.xla.device import fenced, on_cpu, single_kernel
from ..numerics.xla.lanes import (
    expand,
    first,
    join,
    least,
    least_and_index,
    put,
    select,
    slots,
    take,
    take_pair,
    total,
)
from ..reduction.removal import least_live, measured, shares_of
from ..reduction.results import REDUCTION_AXES, Reduction
from .common import from_owners, is_elementary, own_slots, require_gaussians
from .scoring import Ardeshiri, Petrucci, Scoring, Williams, for_each_row, merged

#: The most components that each method takes. Time grows as their cube.
MAX_COMPONENTS = {"williams": 2048, "ardeshiri": 2048, "petrucci": 512}


def williams(mixture: Mixture, size: int) -> Reduction:
    """Make the merge or the pruning with the least ISE from the current mixture (Williams, 2003).

    A pruning is scored after the rest has been rescaled. It takes up to 2,048 Gaussians.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.5, 0.49, 0.01], Gaussian([[0.0], [4.0], [40.0]], [[1.0]]))
        >>> williams(mixture, 2).labels.tolist()
        [0, 1, -1]
    """
    return _run("williams", Williams(), mixture, size)


def petrucci(mixture: Mixture, size: int) -> Reduction:
    """`williams`, scored by the Cauchy-Schwarz divergence between the mixtures (Petrucci, 2005).

    It takes up to 512 Gaussians.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.5, 0.49, 0.01], Gaussian([[0.0], [4.0], [40.0]], [[1.0]]))
        >>> petrucci(mixture, 2).labels.tolist()
        [0, 1, -1]
    """
    return _run("petrucci", Petrucci(), mixture, size)


def ardeshiri(mixture: Mixture, size: int) -> Reduction:
    """Make the merge or the pruning with the least estimate of reverse KL (arXiv 1508.05514).

    The pruning score follows D'Ortenzio's public code. The merge score is a symmetric
    form of that code's, and is unconfirmed against the paper. It takes up to 2,048 Gaussians.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.5, 0.49, 0.01], Gaussian([[0.0], [4.0], [40.0]], [[1.0]]))
        >>> ardeshiri(mixture, 2).labels.tolist()
        [0, 1, -1]
    """
    return _run("ardeshiri", Ardeshiri(), mixture, size)


def _run(name: str, scoring: Scoring, mixture: Mixture, size: int) -> Reduction:
    require_gaussians(mixture, name, MAX_COMPONENTS[name])
    return apply(
        _merge_or_prune,
        {"mixture": mixture},
        slot_axes=REDUCTION_AXES,
        passes=lambda n: 5 * n if isinstance(scoring, Petrucci) else 8,
        holds=lambda n: 4 * n * n,
        size=static_size(size),
        scoring=scoring,
        elementary=is_elementary(mixture.components),
    )


def _merge_or_prune(
    mixture: Screened, size: int, wanted: Array | int, scoring: Scoring, elementary: bool
) -> Reduction:
    n = len(mixture.weights)
    if isinstance(wanted, int) and n <= wanted:
        return from_owners(mixture, own_slots(mixture.weights), size)
    loop = functools.partial(_owners, scoring)
    search = single_kernel(loop) if elementary else loop
    steps = n - wanted + jnp.zeros_like(mixture.ok, jnp.int32)
    return from_owners(mixture, choose(search, mixture.weights, mixture.floored, steps), size)


def _owners(scoring: Scoring, weights: Array, components: Components, steps: Array) -> Array:
    n, slot = len(weights), slots(weights)
    padding = total((weights == 0).astype(jnp.int32))

    @fenced
    def candidates(state: Weighted, tables: LaneTree) -> tuple[Array, Array]:
        merges, prunings = scoring.scores(state, tables)
        is_pair = (state.weight > 0) & (state.weight[:, None] > 0) & (slot[:, None] > slot)
        return least_live(merges, is_pair), least_live(prunings, state.weight > 0)

    @fenced
    def replaced(kept: Array, table: Array, row: Array, column: Array) -> Array:
        return jnp.where(
            slot[:, None] == kept, row, jnp.where(slot == kept, column[:, None], table)
        )

    def step(t: Array, carry: tuple) -> tuple:
        state, tables, owners = carry
        merges, prunings = candidates(state, tables)
        merge_score, i = least_and_index(least(merges))
        prune_score, lost = least_and_index(prunings)
        active = (t >= padding) & (t < steps)
        merging = active & (merge_score <= prune_score)
        j = jnp.where(merging, first(take(merges, i) == merge_score), lost)
        p, q = take_pair(state, i, j)
        new = select(merging, Weighted(p.weight + q.weight, merged(p, q)), p)

        kept, gone = jnp.where(merging, i, -1), jnp.where(active, j, n)
        shares = jnp.where(slot == kept, new.weight, jnp.where(slot == gone, 0, state.weight))
        state = Weighted(shares, put(state.item, i, new.item))
        signs = (new, merging * 1), (p, merging * -1), (q, active * -1)
        change = join([expand(Weighted(x.weight * sign, x.item), -2) for x, sign in signs], -2)
        lines = scoring.lines(expand(new, -2), state)
        tables = scoring.followed(tables, state, change)
        tables = jax.tree.map(functools.partial(replaced, kept), tables, *lines)
        return state, tables, jnp.where(owners == gone, kept, owners)

    state = Weighted(shares_of(weights), measured(components))
    tables = for_each_row(lambda one: scoring.lines(one, state)[0], state)
    start = padding.min() if on_cpu() else jnp.int32(0)
    return lax.fori_loop(start, steps.max(), step, (state, tables, own_slots(weights)))[2]
