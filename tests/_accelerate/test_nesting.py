"""Sites inside loops, branches, checkpoints and maps, and on meshes."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerated import GATHERS, assert_becomes, outcomes, with_gradients
from frameworks import assert_trees_close
from harness import normal, run
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import KINDS, collectives_in, make_mesh, put

import jaxmps

pytestmark = pytest.mark.slow


def rms(x, gamma):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-2) * gamma[None]


@pytest.fixture
def arrays(rng):
    return normal(rng, (8, 6), "float64"), normal(rng, (6,), "float64")


@jax.custom_vjp
def with_own_gradient(x, gamma):
    return rms(x, gamma)


with_own_gradient.defvjp(lambda *args: (rms(*args), args), lambda args, _: args)


@jax.custom_jvp
def relu(x):
    """Named as JAX's, with a straight-through gradient."""
    return jax.nn.relu(x)


relu.defjvp(lambda primals, tangents: (relu(*primals), *tangents))


def twice(x, gamma):
    return lax.scan(lambda x, g: (rms(x, g), x), x, jnp.stack([gamma, -gamma]), reverse=True)


PROGRAMS = {
    "jit": ("rms_norm", jax.jit(rms)),
    "across jits": ("add_rms_norm + relu", lambda x, g: jax.nn.relu(jax.jit(rms)(x + x**3, g))),
    "scan": ("rms_norm", twice),
    "fori_loop": ("rms_norm", lambda x, g: lax.fori_loop(0, 3, lambda _, x: rms(x, g), x)),
    "cond": ({"rms_norm": 2}, lambda x, g: lax.cond(g[0] > 0, rms, lambda x, g: -rms(x, g), x, g)),
    "one branch": ("rms_norm", lambda x, g: lax.switch(1, [lambda x, g: x, rms], x, g)),
    "checkpoint": ("rms_norm", jax.checkpoint(rms)),
    "all at once": ("rms_norm", jax.jit(jax.checkpoint(jax.jit(twice)))),
    "vmap": ("rms_norm", lambda x, g: jax.vmap(rms, (None, 0))(x, jnp.stack([g, -g]))),
    "custom_vjp": (
        "not replaced: it is inside the custom_vjp function with_own_gradient",
        with_own_gradient,
    ),
    "custom_jvp": ("rms_norm", lambda x, g: relu(rms(x, g))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_within_programs(exact_backend, arrays, name):
    assert_becomes(*PROGRAMS[name], *arrays, backend=exact_backend)


def test_a_while_loop(exact_backend, arrays):
    def function(x, gamma):
        def is_small(x):
            return rms(x, gamma).max() > x.max() / 9

        return lax.while_loop(is_small, lambda x: 2 * x + rms(x, gamma), x)

    def with_tangent(function):
        return jax.jit(lambda *args: jax.jvp(function, args, args))

    assert outcomes(function, *arrays) == {"rms_norm": 2}
    actual, expected = (with_tangent(f)(*arrays) for f in (jaxmps.accelerate(function), function))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_a_gradient_that_was_taken_first_is_unchanged(exact_backend, arrays):
    function = jax.grad(lambda x, g: jnp.sin(jax.checkpoint(rms)(rms(x, g), g)).sum(), (0, 1))
    found = outcomes(function, *arrays)
    assert "not replaced: it is part of a derivative" in found
    with pytest.warns(RuntimeWarning, match="already takes its gradient"):
        assert_becomes(found, function, *arrays, backend=exact_backend)


def test_names_are_kept(exact_backend, arrays):
    @jax.jit
    def block(x, gamma):
        with jax.named_scope("inner"):
            return rms(x, gamma)

    function = jaxmps.accelerate(jax.named_scope("outer")(lambda *args: jnp.sin(block(*args))))
    text = jax.jit(with_gradients(function, arrays)).lower(*arrays).compile().as_text()
    calls = [line for line in text.splitlines() if "custom_call_target" in line]
    assert len(calls) == 2 and all(re.search(r"outer\)*/jit\(block\)/inner", c) for c in calls)


def test_a_checkpoints_policy_is_kept(exact_backend, arrays, capsys):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("kept"))
    def block(x, gamma):
        return jnp.sin(checkpoint_name(rms(x, gamma), "kept"))

    print_saved_residuals(jaxmps.accelerate(block), *arrays)
    print_saved_residuals(block, *arrays)
    types = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert sorted(types[:3]) == sorted(types[3:]) == ["f64[6]", "f64[8,6]", "f64[8,6]"]
    assert outcomes(block, *arrays) == {"rms_norm": 1}


def test_effects_keep_their_order(exact_backend, arrays):
    seen = []

    def function(x, gamma):
        total = jax.new_ref(x)
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        total[...] += rms(total[...], gamma)
        jax.debug.callback(lambda: seen.append("after"), ordered=True)
        return total[...]

    assert outcomes(function, *arrays) == {"rms_norm": 1}
    actual = jaxmps.accelerate(function)(*arrays)
    jax.effects_barrier()
    assert seen == ["before", "after"]
    np.testing.assert_allclose(actual, arrays[0] + rms(*arrays), rtol=1e-12)


def test_symbolic_sizes_are_not_replaced(exact_backend, arrays):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6"), "float64")
    assert outcomes(rms, x, arrays[1]) == {"not replaced: some sizes are symbolic": 1}
    exported = jax.export.export(jax.jit(jaxmps.accelerate(rms)))(x, arrays[1])
    np.testing.assert_allclose(exported.call(*arrays), rms(*arrays), rtol=1e-12)


def batch_norm(x, gamma, axis_name=None):
    layer = nn.BatchNorm(False, use_bias=False, axis_name=axis_name)
    variables = dict(params=dict(scale=gamma), batch_stats=dict(mean=gamma, var=gamma))
    y, state = layer.apply(variables, x, mutable=["batch_stats"])
    return nn.relu(y), state


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(on_cpus, arrays, check_vma):
    def shard(x, gamma):
        y, state = batch_norm(rms(x, gamma), gamma, "data")
        terms = optax.softmax_cross_entropy_with_integer_labels(y @ jnp.eye(6), (x[:, 0] > 0) * 1)
        return y, state, lax.pmean(terms.mean(), "data")

    specs = dict(in_specs=(P("data"), P()), out_specs=(P("data"), P(), P()))
    function = jax.shard_map(shard, mesh=make_mesh(), check_vma=check_vma, **specs)
    sites = {"rms_norm": 1, "batch_norm + relu": 1, "linear_cross_entropy": 1}
    assert_becomes(sites, function, *arrays, backend="cpu")


def test_own_batch_norm_over_devices(on_cpus, arrays):
    def shard(x, gamma):
        y, moments = jaxmps.batch_norm(x, gamma, axis_name="data")
        return nn.relu(y + x), moments.variance

    specs = dict(in_specs=(P("data"), P()), out_specs=(P("data"), P()))
    function = jax.shard_map(shard, mesh=make_mesh(), **specs)
    assert_becomes("batch_norm + residual + relu", function, *arrays, backend="cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_batch_is_not_gathered(on_cpus, rng, kind):
    def function(x, gamma, labels):
        y, state = batch_norm(x, gamma)
        y = nn.GroupNorm(2, use_bias=False).apply({"params": {"scale": gamma}}, y)
        logits = rms(x + y, gamma[None]) @ jnp.outer(gamma, gamma)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), y, state

    with jax.set_mesh(mesh := make_mesh(kind)):
        x, labels = normal(rng, (8, 20, 6), "float64"), rng.integers(6, size=(8, 20))
        args = put(x, mesh, "data"), put(normal(rng, 6, "float64"), mesh), put(labels, mesh, "data")
        sites = ["batch_norm + relu", "group_norm", "add_rms_norm", "linear_cross_entropy"]
        expected = (
            dict.fromkeys(sites, 1) if kind == AxisType.Explicit else {GATHERS: 3, sites[3]: 1}
        )
        assert_becomes(expected, function, *args, backend="cpu")
        step = jax.jit(jax.grad(lambda *args: jaxmps.accelerate(function)(*args)[0], (0, 1)))
        compiled = step.lower(*args).compile()
        assert max(found.size for found in collectives_in(compiled.as_text())) < x.size / 8
        assert compiled.output_shardings[0].is_equivalent_to(args[0].sharding, 3)


def test_an_inner_jit_keeps_its_shardings(on_cpus, arrays):
    sharding = NamedSharding(make_mesh(), P("data"))
    function = jax.jit(rms, out_shardings=sharding)
    assert_becomes("rms_norm", function, *arrays, backend="cpu", calls=0)
    assert jaxmps.accelerate(function)(*arrays).sharding.is_equivalent_to(sharding, 2)


def test_a_vmap_outside_over_a_split_batch(on_cpus, arrays):
    def mapped(function):
        return jax.vmap(function, (0, None), axis_name="batch")

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        args = put(arrays[0].reshape(4, 2, 6), mesh, "data"), put(arrays[1], mesh)
        both = with_gradients(mapped(jaxmps.accelerate(batch_norm)), args)
        expected = jax.jit(with_gradients(mapped(batch_norm), args))(*args)
        assert_trees_close(run(both, *args, backend="cpu", calls=2), expected)
