"""Eager calls of new shapes compile nothing, and empty slots change no answer."""

import contextlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mixred_jax as mr
from mixred_jax.engine import packing, rounding
from mixred_jax.numerics.xla import compiled
from tests.support import (
    DATA,
    arrays,
    gaussian_mixture,
    quick,
    random_arrays,
    random_mixture,
    runnalls,
)

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.exhaustive
def test_a_filters_lengths_and_many_sizes_take_four_compilations():
    steps = dict(np.load(DATA / "stonesoup_gmphd.npz"))
    jobs = [(t, 15) for t in range(40)] + [(20, size) for size in range(2, 27)]
    with compilations() as seen:
        for t, size in jobs:
            n = steps["counts"][t]
            given = [steps[name][t, :n] for name in ("weights", "means", "covariances")]
            result = mr.reduce(gaussian_mixture(*given), size)
            assert isinstance(result.labels, jax.Array)
            assert (result.labels.shape, result.mixture.slots) == ((n,), size)
            assert int(result.size) == min(size, np.count_nonzero(given[0]))
            assert_allclose(np.sum(np.asarray(result.mixture.weights)), given[0].sum())
    assert 1 <= len(seen) <= 4


def test_batches_of_changing_shapes_share_their_code(monkeypatch):
    monkeypatch.setattr(rounding, "_EXACT_SHAPES", 0)
    monkeypatch.setattr(rounding, "_exact_shapes", {})
    with compilations() as seen:
        for batch, n, size in ((5,), 7, 2), ((3, 11), 20, 9), ((70,), 4, 6):
            weights, means, covariances = random_arrays(n, (*batch, n), 1)
            weights[..., 1], means[..., 1, :] = 0, np.nan
            result = mr.reduce(gaussian_mixture(weights, means, covariances), size)
            assert result.mixture.components.covariance.shape == (*batch, size, 1, 1)
            labels, costs = jax.device_get((result.labels, result.cost))
            for k in np.ndindex(batch):
                expected, steps = runnalls(weights[k], means[k], covariances[k], size)
                assert_array_equal(labels[k], expected)
                assert_allclose(costs[k], steps.sum(), atol=1e-12)
    assert len(seen) == 1
    weights[69, 3] = -1
    with pytest.raises(ValueError, match=r"mixture \[69\], component 3: the weight is negative"):
        mr.reduce(gaussian_mixture(weights, means, covariances), 2)


def test_mostly_empty_slots_under_a_trace(monkeypatch):
    monkeypatch.setattr(packing, "_SPARSE_FROM", 48)

    def cost(*given):
        result = mr.reduce(gaussian_mixture(*given), 3, groups=np.arange(48) % 2)
        return result.cost, result

    both = quick(jax.value_and_grad(cost, 1, has_aux=True))
    for live in ([3, 8, 9, 20, 33, 47], range(2, 20)):  # the short branch, and the long one
        weights, means, covariances = random_arrays(0, (48,), 1)
        absent = ~np.isin(np.arange(48), live)
        means[1::2] += 1e3  # so that the oracle keeps the groups apart too
        weights[absent], means[absent] = 0, np.nan
        (value, result), slope = both(weights, means, covariances)
        labels, steps = runnalls(weights, means, covariances, 3)
        assert_array_equal(result.labels, labels)
        assert_allclose(value, steps.sum())
        _, center, spread = (x[labels] for x in arrays(result.mixture))
        expected = weights[:, None] * (means - center) / spread[:, 0]
        assert_allclose(slope, np.where(absent[:, None], 0, expected), atol=1e-9)


def test_compiled_code_is_bounded(monkeypatch):
    monkeypatch.setattr(compiled, "_KEPT", 2)
    double = compiled.bounded_jit(lambda x: 2 * x)
    client = jax.devices("cpu")[0].client
    before = len(client.live_executables())
    with compilations() as seen:
        for n in (1, 2, 3, 4, 5, 5, 4):
            assert_array_equal(double(np.ones(n)), np.full(n, 2))
    assert len(seen) == 5
    assert len(client.live_executables()) <= before + 2


def test_the_algebra_of_a_python_loop_shares_its_code():
    def step(n):
        prior = gaussian_mixture(*random_arrays(n, (n,), 1))
        posterior = mr.multiply(prior, gaussian_mixture(*random_arrays(0, (2,), 1))).normalized
        return posterior.mass, posterior.log_prob(np.zeros(1)), posterior.mean, prior.log_mass

    step(3)
    with compilations() as seen:
        assert_allclose([step(n)[0] for n in (4, 7, 12)], 1)
    assert not seen


def test_a_merge_tree_of_any_length_shares_its_code():
    def check(n, live):
        weights, means, covariances = random_arrays(n, (n,), 1)
        weights[~np.isin(np.arange(n), live)] = 0
        tree = mr.merge_tree(gaussian_mixture(weights, means, covariances))
        (pairs, costs), idle = jax.device_get((tree.pairs, tree.costs)), n - len(live)
        assert_allclose(costs[idle:], runnalls(weights, means, covariances, 1)[1])
        assert_array_equal(costs[:idle], 0)
        assert_array_equal(pairs[:idle, 0], pairs[:idle, 1])
        assert sorted(pairs[idle:, 1]) == list(live[1:])
        for size in (1, 3, 12):
            assert_array_equal(
                tree.cut(size).labels, runnalls(weights, means, covariances, size)[0]
            )

    check(9, range(9))
    with compilations() as seen:
        check(1, [0])
        check(20, [1, 2, 5, 7, 11, 19])
        check(150, range(3, 150, 7))  # whose padding is dropped
    assert not seen


def _points(mixture):
    return np.random.default_rng(0).normal(size=(9 * mixture.slots, 1))


SHARING = {
    "merge_costs": lambda a, b: mr.merge_costs(a),
    "mixture_divergence": mr.mixture_divergence,
    "arithmetic": lambda a, b: mr.fusion.arithmetic([a, b]),
    "hem": mr.classic.hem,
    "west": lambda a, b: mr.classic.west(a, b.slots),
    "polish": lambda a, b: mr.polish(a, mr.reduce(a, b.slots)),
    "fit": lambda a, b: mr.fit(jax.random.key(0), _points(a), 3, max_iterations=5000),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SHARING)
def test_other_verbs_share_their_code_and_give_what_a_trace_gives(name):
    def given(n, m):
        weights, means, covariances = random_arrays(n, (n,), 1)
        weights[1], means[1] = 0, np.nan
        return gaussian_mixture(weights, means, covariances), random_mixture(1, (m,), 1)

    SHARING[name](*given(9, 3))
    with compilations() as seen:
        found = [SHARING[name](*given(n, m)) for n, m in ((11, 5), (10, 2), (8, 4))]
    assert not seen
    expected = quick(SHARING[name])(*given(8, 4))
    jax.tree.map(lambda x, y: assert_allclose(x, y, 1e-6, strict=True), found[-1], expected)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_an_eager_call_drops_empty_slots_and_puts_them_back(batch, monkeypatch):
    monkeypatch.setattr(rounding, "_EXACT_SHAPES", 0)
    weights, means, covariances = random_arrays(0, (*batch, 90), 1)
    absent = np.random.default_rng(0).random(weights.shape) < 0.8
    weights[absent], means[absent] = 0, np.nan
    result = mr.reduce(gaussian_mixture(weights, means, covariances), 3)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(result))
    labels = np.asarray(result.labels)
    for k in np.ndindex(batch):
        assert_array_equal(labels[k], runnalls(weights[k], means[k], covariances[k], 3)[0])


@pytest.mark.exhaustive
def test_a_refiner_keeps_the_slots_of_a_start_that_is_longer_than_the_mixture():
    weights, *parameters = random_arrays(0, (40,), 1)
    mixture, divergence = mr.Mixture(weights, mr.Gaussian(*parameters)), mr.SquaredWasserstein()
    start = mr.reduce(mixture, 96, divergence)
    for verb in mr.polish, mr.refine:
        result = verb(mixture, start, divergence)
        np.testing.assert_allclose(result.mixture.weights, start.mixture.weights, strict=True)
