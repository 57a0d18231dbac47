"""Every order from one descent."""

import dataclasses
import functools
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...divergences import KL, Divergence, InLanes
from ...engine.arguments import Batched, static_size
from ...engine.packing import Packing, Padding, SlotAxes
from ...engine.results import Result
from ...engine.running import apply
from ...engine.screening import Screened
from ...engine.units import reported
from ...mixture import Mixture
from ...numerics.types import UserArray
from ..results import REDUCTION_AXES, Reduction, from_history, truncated
from .curves import replayed_curves
from .loops import descend, descent_effort
from .merges import History
from .rules import MergeRule
from .verbs import rule_for

_LOG_RANGE = 600  # of float64, with room for the lesser costs and for their sum


class MergeTree(Result):
    """The whole greedy descent of a batch of mixtures with ``n`` slots.

    Step ``t`` of the ``n - 1`` goes from ``n - t`` components to ``n - t - 1``, so the loss at
    ``m`` components is ``loss[..., -m]``. A mixture with ``k`` slots of padding idles at no cost
    through its first ``k`` steps.

    Attributes:
        mixture: The original mixtures.
        pairs: ``[..., n - 1, 2]``, the slots that each step merges. The result takes the first.
            They are equal in an idle step.
        costs: ``[..., n - 1]``, each step's pair bound.
        loss: The accumulated cost over the original spread, as `MaxLoss` tests it. It ends at 1
            under `KL` and `ReverseKL`.
        slope: Each step's cost over the most that it could be, as `MaxSlope` tests it.
        factor_loss: ``[..., factors, n - 1]``, the loss of each factor of a `Product`, under a
            divergence that adds over factors. Otherwise there is one row, which ends at 1.
        divergence: What priced the merges.
        scaled_costs: Under `ISE` and `TSL`, ``(value, log_unit)`` with ``value * exp(log_unit)``
            equal to ``costs``. It holds costs that are outside the floating-point range.
    """

    mixture: Mixture
    pairs: Array
    costs: Array
    loss: Array
    slope: Array
    factor_loss: Array
    divergence: Divergence = eqx.field(static=True)
    scaled_costs: tuple[Array, Array] | None = None

    def cut(self, size: int) -> Reduction:
        """What `reduce` gives for ``size``, with no new descent."""
        return apply(
            _cut,
            {"mixture": self.mixture},
            [Batched(self.pairs, self.ok.shape, _packed_pairs)],
            slot_axes=REDUCTION_AXES,
            merges=True,
            passes=0,
            size=static_size(size),
            divergence=self.divergence,
        )

    @property
    def linkage(self) -> np.ndarray:
        """``[..., n - 1, 4]`` in the form of ``scipy.cluster.hierarchy``, on the host.

        Heights are accumulated costs, so ``fcluster`` with ``maxclust`` agrees with `cut`. Padding
        joins the first live component at height zero. Where even float64 cannot hold a mixture's
        costs, its heights are relative to its largest cost.
        """
        rows = np.vectorize(_linkage, signature="(n),(t,p),(t)->(t,r)", otypes=[np.float64])
        return rows(self.mixture.weights, self.pairs, self._costs_on_host())

    def _costs_on_host(self) -> np.ndarray:
        if self.scaled_costs is None:
            return np.asarray(self.costs, np.float64)
        value, log_unit = (np.asarray(x, np.float64) for x in self.scaled_costs)
        with np.errstate(divide="ignore"):
            logs = np.log(value) + log_unit
        top = logs.max(-1, keepdims=True, initial=-np.inf, where=np.isfinite(logs))
        return np.exp(logs - np.where(np.isfinite(top) & (np.abs(top) > _LOG_RANGE), top, 0))


def _linkage(weights: np.ndarray, pairs: np.ndarray, costs: np.ndarray) -> np.ndarray:
    n, host = len(weights), int(np.argmax(weights > 0))
    padding = [(host, slot) for slot in np.flatnonzero(~(weights > 0)) if slot != host]
    cluster, count = np.arange(n), np.ones(n)
    rows = np.empty((n - 1, 4))
    rows[:, 2] = np.cumsum(costs, dtype=np.float64)
    for t, (kept, gone) in enumerate([*padding, *pairs[len(padding) :]]):
        count[kept] += count[gone]
        rows[t, :2], rows[t, 3] = sorted((cluster[kept], cluster[gone])), count[kept]
        cluster[kept] = n + t
    return rows


def _module_for(x: UserArray) -> ModuleType:
    return jnp if isinstance(x, jax.core.Tracer) else np


def _last_steps(x: UserArray, slots: int) -> UserArray:
    """The steps ``[..., t]`` of a descent, for so many ``slots``. Padding adds idle ones first."""
    xp = _module_for(x)
    x, surplus = xp.asarray(x), x.shape[-1] - (slots - 1)
    if surplus >= 0:
        return x[..., surplus:]
    idle = xp.zeros((*x.shape[:-1], -surplus), x.dtype)
    # A mixture that is not ok is NaN throughout.
    return xp.concatenate([idle + xp.where(xp.isnan(x), x, 0).sum(-1, x.dtype)[..., None], x], -1)


def _renamed(pairs: UserArray, names: UserArray, slots: int) -> UserArray:
    """The pairs for so many ``slots``, with each slot's entry of ``names`` in its place."""
    xp = _module_for(pairs)
    steps = _last_steps(xp.asarray(pairs).mT, slots)
    return xp.take_along_axis(names[..., None, :], steps, -1).astype(pairs.dtype).mT


def _packed_pairs(pairs: UserArray, packing: Packing | Padding) -> UserArray:
    return _renamed(pairs, packing.place.clip(0), packing.source.shape[-1])


def _restored_pairs(pairs: UserArray, packing: Packing | Padding) -> UserArray:
    return _renamed(pairs, packing.source, packing.n)


def _restored_curve(curve: UserArray, packing: Packing | Padding) -> UserArray:
    return _last_steps(curve, packing.n)


_TREE_AXES: SlotAxes = (
    ("pairs", _restored_pairs),
    *((x, _restored_curve) for x in ("costs", "loss", "slope", "factor_loss", "scaled_costs")),
)


def _cut(
    mixture: Screened, pairs: Array, size: int, wanted: Array | int, divergence: InLanes
) -> Reduction:
    steps = len(mixture.weights) - wanted
    kept, gone = pairs[:, : max(steps, 0)] if isinstance(steps, int) else pairs
    history = truncated(History(kept, gone, jnp.zeros_like(kept)), jnp.asarray(steps, jnp.int32))
    return from_history(mixture, history, size, divergence)


def _merge_tree(mixture: Screened, rule: MergeRule, divergence: InLanes) -> MergeTree:
    history = descend(rule, mixture.weights, mixture.floored, len(mixture.weights) - 1)
    curves, converged = replayed_curves(mixture, history, divergence)
    return MergeTree(
        None,  # type: ignore[arg-type]
        jnp.stack([history.kept, history.gone]),
        reported(curves.cost),
        curves.loss,
        curves.slope,
        curves.factor_loss,
        KL(),  # like the mixture, this is the caller's to fill in
        tuple(curves.cost) if divergence.has_unit else None,  # type: ignore[arg-type]
        ok=mixture.ok,
        converged=converged,
    )


def merge_tree(mixture: Mixture, divergence: Divergence = KL()) -> MergeTree:
    """Merge down to one component, and keep every step. The curves are differentiable.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> tree = merge_tree(Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]])))
        >>> tree.pairs.tolist(), tree.cut(2).mixture.weights.tolist()
        ([[0, 1], [0, 2]], [0.5, 0.5])
    """
    rule = rule_for(mixture, divergence)
    tree = apply(
        _merge_tree,
        {"mixture": mixture},
        slot_axes=_TREE_AXES,
        effort=functools.partial(descent_effort, rule),
        rule=rule,
        divergence=divergence,
    )
    return dataclasses.replace(tree, mixture=mixture, divergence=divergence)
