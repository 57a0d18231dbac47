"""Batches over four CPU devices and over two processes."""

import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mixred_jax as mr
from tests.support import arrays, cpu_mesh, gaussian_kl, gaussian_mixture, random_mixture, runnalls

pytestmark = pytest.mark.usefixtures("on_the_cpu")

MIXTURES, SIZE = random_mixture(0, (8, 5), 1), 2
COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")


def spread(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec or ["batch"])))


def reduced(mixtures):
    return mr.reduce(mixtures, SIZE)


def loss(mixtures):
    result = reduced(mixtures)
    return result.cost.sum() + (result.mixture.components.mean**2).sum(), result


gradient_and_result = jax.grad(loss, has_aux=True)


@functools.cache
def on_one_device():
    return jax.device_get(jax.jit(gradient_and_result)(MIXTURES))


def assert_equal(found, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12)
    jax.tree.map(close, jax.device_get(found), expected)


def assert_spread(tree, mesh, *spec):
    for x in jax.tree.leaves(tree):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec or ["batch"])), x.ndim)


def without_collectives(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    assert not COLLECTIVE.findall(compiled.as_text())
    return compiled(*args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_eager_call_stays_sharded_and_names_bad_input(kind):
    mesh = cpu_mesh(kind)
    result = reduced(spread(MIXTURES, mesh))
    assert_equal(result, on_one_device()[1])
    assert_spread(result, mesh)

    weights, *parameters = (x.copy() for x in arrays(MIXTURES))
    weights[5, 2] = -1
    with pytest.raises(ValueError, match=r"mixture \[5\], component 2: the weight is negative"):
        reduced(spread(gaussian_mixture(weights, *parameters), mesh))


def test_an_eager_gradient_stays_sharded():
    mesh = cpu_mesh(AxisType.Auto)
    found = gradient_and_result(spread(MIXTURES, mesh))
    assert_equal(found, on_one_device())
    assert_spread(found, mesh)


@pytest.mark.parametrize("route", ["jit", "vmap", "shard_map"])
@pytest.mark.exhaustive
def test_an_explicit_mesh_gathers_nothing(route):
    mesh = cpu_mesh()
    function = {
        "jit": gradient_and_result,
        "vmap": jax.vmap(gradient_and_result),
        "shard_map": jax.shard_map(gradient_and_result, out_specs=P("batch"), check_vma=True),
    }[route]
    with jax.set_mesh(mesh):
        found = without_collectives(function, spread(MIXTURES, mesh))
    assert_equal(found, on_one_device())
    assert_spread(found, mesh)


@pytest.mark.exhaustive
def test_a_mapped_gradient_may_close_over_a_mixture_on_the_host():
    mesh, other = cpu_mesh(), random_mixture(1, (3,), 1)

    def loss(mixture):
        return mr.pairwise(mr.concatenate([mixture, other]), mr.stack([mixture, other])).sum()

    def against_other(mixture):
        return mr.pairwise(mixture, other).sum()

    with jax.set_mesh(mesh):
        for function in (loss, against_other):
            slopes = jax.eval_shape(jax.vmap(jax.grad(function)), spread(MIXTURES, mesh))
            assert slopes.components.mean.sharding.spec[0] == "batch"


def test_automatic_sharding_under_jit_gives_equal_values():
    assert_equal(jax.jit(reduced)(spread(MIXTURES, cpu_mesh(AxisType.Auto))), on_one_device()[1])


def test_sharded_thresholds_broadcast_against_sharded_mixtures():
    mesh, bounds = cpu_mesh(rows=2, columns=2), np.array([0.02, 0.3])

    def sizes(mixtures, bounds):
        return mr.reduce(mixtures, 5, stop=mr.MaxMergeCost(bounds)).size

    found = without_collectives(
        sizes, spread(MIXTURES[:, None], mesh, "rows"), spread(bounds, mesh, "columns")
    )
    steps = np.array([runnalls(*arrays(MIXTURES[k]), 1)[1] for k in range(8)])
    assert_equal(found, 5 - (steps[:, None] <= bounds[:, None]).cumprod(-1).sum(-1))
    assert_spread(found, mesh, "rows", "columns")


def test_a_replicated_operand_gets_the_sum_of_its_gradients():
    mesh, (_, means, variances) = cpu_mesh(rows=2, columns=2), arrays(MIXTURES)

    def summed(mean, components):
        return mr.KL()(components, mr.Gaussian(mean, jnp.eye(1))).sum()

    with jax.set_mesh(mesh):
        components = spread(MIXTURES.components, mesh, "rows")
        value, gradient = jax.jit(jax.value_and_grad(summed))(jnp.ones(1), components)
    assert_equal(value, gaussian_kl(means, variances, np.ones(1), np.eye(1)).sum())
    assert_equal(gradient, (1 - means).sum((0, 1)))


def test_a_mixture_that_is_split_between_devices_is_put_together():
    weights, means, variances = arrays(random_mixture(1, (8,), 1))
    found = mr.barycenter(spread(gaussian_mixture(weights, means, variances), cpu_mesh()))
    assert_equal(found.component.mean, np.average(means, 0, weights))


@pytest.mark.parametrize("slots", [5, 50, 3000])
def test_every_loop_passes_the_type_check_of_shard_map(slots):
    """A replicated mixture meets a sharded threshold, in each of the loops that sizes lead to."""
    mesh, mixture = cpu_mesh(), random_mixture(0, (slots,), 1)

    def costs(bounds):
        if slots > 2048:
            return mr.reduce_large(
                mr.Mixture(bounds[:, None] * mixture.weights, mixture.components), 9
            ).cost
        return mr.reduce(mixture, 4, stop=mr.MaxMergeCost(bounds)).cost

    mapped = jax.shard_map(costs, mesh=mesh, out_specs=P("batch"), check_vma=True)
    assert jax.eval_shape(mapped, spread(np.ones(32), mesh)).shape == (32,)


@pytest.mark.exhaustive
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # A proxy that the environment names has no business between two local processes.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.numerics.distributed_worker", address, str(rank)],
            cwd=Path(__file__).parents[2],
            env=environment | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
