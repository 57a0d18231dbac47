"""Each greedy loop against plain NumPy, with proof that it was the one that ran."""

import re

import jax
import numpy as np
import pytest

import mixred_jax as mr
from mixred_jax.engine.protocols import Weighted
from mixred_jax.numerics.xla.device import in_single_kernel, planning_for
from mixred_jax.reduction.greedy import loops, tiles
from mixred_jax.reduction.greedy.merges import Until, packed
from mixred_jax.reduction.greedy.rules import merge_rule
from tests.support import quick, random_arrays, runnalls

LOOPS = "matrix_descent", "row_descent", "lazy_descent", "tiled_descent"


def with_padding(weights, means, covariances):
    rng = np.random.default_rng(1)
    absent = rng.uniform(size=weights.shape) < rng.choice([0, 0.3, 0.9], (*weights.shape[:-1], 1))
    means[absent], covariances[absent] = np.nan, np.nan
    return weights * ~absent, means, covariances


@pytest.fixture
def traced(monkeypatch):
    """The loop that was traced last, and whether as one routine."""
    seen = []

    def spy(name):
        real = getattr(loops, name)

        def loop(*args):
            seen[:] = name, in_single_kernel()
            return real(*args)

        return loop

    for name in LOOPS:
        monkeypatch.setattr(loops, name, spy(name))
    return seen


def descent(means, covariances, divergence=mr.KL()):
    """A new function, for which nothing is cached, of the users' weights and an `Until`."""
    components = mr.Gaussian(means, covariances)
    rule, steps = merge_rule(divergence, components), means.shape[1] - 1

    def run(weights, components, until):
        return loops.descend(
            rule, *jax.tree.map(lambda x: x.T, (weights, components)), steps, until
        )

    return run, components


def awkward(lanes, n, d):
    """Padding anywhere, equal weights, weights far apart, and a hub that all others are near."""
    weights, means, covariances = random_arrays(0, (lanes, n), d)
    rng = np.random.default_rng(1)
    covariances += np.eye(d)
    weights[0] *= rng.uniform(size=n) < 0.6
    weights[1] = 1
    weights[2] **= 4
    means[3] *= 9 / np.linalg.norm(means[3], axis=-1, keepdims=True)
    means[3, 0], weights[3], covariances[3, 0] = 0, 1e-3 + 1e-5 * weights[3], 40 * np.eye(d)
    weights[3, 0] = 1
    weights[4:5] = 0
    weights[8:] *= rng.uniform(size=weights[8:].shape) < 0.5  # so that no lane of a vector is full
    return weights, means, covariances


def check(history, inputs, sizes):
    """The merges leave the oracle's partition into ``sizes``, at its costs, step by step."""
    for (kept, gone, cost), *one, size in zip(
        np.array(history).transpose(2, 0, 1), *inputs, sizes, strict=True
    ):
        live, made = one[0] > 0, kept != gone
        labels, costs = runnalls(*one, size)
        assert np.flatnonzero(made).tolist() == [(~live).sum() + k for k in range(len(costs))]
        np.testing.assert_allclose(cost[made], costs, rtol=1e-7)
        assert (kept[made] < gone[made]).all()
        assert not cost[~made].any()
        owner = np.arange(len(live))
        for i, j in zip(kept[made], gone[made], strict=True):
            owner[owner == j] = i
        assert np.unique(owner[live], return_inverse=True)[1].tolist() == labels[live].tolist()


@pytest.mark.parametrize(
    ("lanes", "n", "d", "device", "setting", "expected"),
    [
        (12, 13, 2, "cpu", None, ["matrix_descent", True]),
        (5, 75, 2, "cpu", None, ["row_descent", True]),
        (5, 11, 9, "cpu", None, ["row_descent", True]),
        (5, 12, 42, "cpu", None, ["lazy_descent", False]),
        (5, 2, 1, "gpu", None, ["tiled_descent", False]),
        (5, 70, 2, "gpu", (tiles, "ACCELERATOR_BYTES", 50_000), ["tiled_descent", False]),
        (5, 23, 2, "gpu", (loops, "_TILES_LIMIT", 0), ["row_descent", False]),
        *(
            pytest.param(*case, "cpu", None, ["matrix_descent", True], marks=pytest.mark.exhaustive)
            for case in [(8, 2, 1), (32, 24, 1), (8, 110, 3), (8, 9, 14)]
        ),
        pytest.param(
            *(5, 7, 41, "cpu", (loops, "_LAZY_LIMIT", 0), ["row_descent", False]),
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_each_loop_makes_the_oracles_merges_until_it_is_told_to_end(
    lanes, n, d, device, setting, expected, traced, monkeypatch
):
    if setting:
        monkeypatch.setattr(*setting)
    inputs = awkward(lanes, n, d)
    run, components = descent(*inputs[1:])
    none, endless = np.zeros(lanes, np.int32), np.full(lanes, np.inf)
    with planning_for(device):
        lowered = quick(run).lower(inputs[0], components, Until(none, endless, none))
    assert traced == expected
    if setting and setting[0] is tiles:
        assert lowered.as_text().count("stablehlo.while") == 2  # it fills the tiles in passes
    compiled = lowered.compile()

    def run_until(*limits):
        return compiled(inputs[0], components, Until(*limits))

    whole = run_until(none + n, endless, none)
    check(whole, inputs, none + 1)
    sizes = np.arange(lanes, dtype=np.int32) % n + 1
    check(run_until(n - sizes, endless, none), inputs, sizes)

    # A cost ends the descent at the first dearer merge that is not required.
    costs, required = np.array(whole.cost), none + n // 3
    bar = costs[(n - 1) // 2] * 1.001
    dear = (costs > bar) & (np.arange(n - 1)[:, None] >= required)
    steps = np.where(dear.any(0), dear.argmax(0), n - 1)
    check(run_until(none + n, bar, required), inputs, n - steps)


@pytest.mark.parametrize(("lanes", "n", "step"), [(1, 1008, "results"), (4, 101, "_changed_rows")])
def test_a_step_copies_no_table(lanes, n, step, on_the_cpu):
    weights, *rest = random_arrays(0, (lanes, n), 1)
    run, components = descent(*rest)
    text = quick(run).lower(weights, components, Until()).compile().as_text()
    parts = {part.split()[0]: part for part in text.split("\n\n") if part.strip()}
    waiting = [part for part in parts.values() if f"to_apply=%{step}" in part]
    assert waiting
    while waiting:
        part = waiting.pop()
        waiting += [parts[name] for name in re.findall(r"(?:body|to_apply)=(%[\w.-]+)", part)]
        for shape in re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", part):
            assert np.prod([int(size) for size in shape.split(",")]) < 1000


@pytest.mark.parametrize("divergence", [mr.KL(), mr.ReverseKL()], ids=repr)
def test_a_bound_is_below_the_cost_and_meets_it_for_diagonal_covariances(divergence):
    weights, means, covariances = random_arrays(1, (2, 6), 43)
    weights[0, :2] = 1e-19, 1e-9
    means[1], covariances[1] = 0, covariances[1] * np.eye(43)
    rule = merge_rule(divergence, mr.Gaussian(means, covariances))

    @quick
    def costs_and_bounds(weights, components):
        state = packed(rule, weights, components)[0]
        outlines = Weighted(state.weight, rule.outline(state.item))
        return [
            price(one, jax.tree.map(lambda x: x[..., ::-1, :], one))
            for price, one in ((rule.cost, state), (rule.bound, outlines))
        ]

    costs, bounds = np.array(
        costs_and_bounds(weights.T, mr.Gaussian.unchecked(means.T, covariances.T))
    )
    assert ((bounds > 0) & (bounds <= costs)).all()
    np.testing.assert_allclose(bounds[:, 1], costs[:, 1], rtol=1e-9)
