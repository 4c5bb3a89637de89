"""Each workaround is switched off in turn, to show that it is still needed.

A test that fails with the workaround off has found that JAX, XLA or MLX no longer needs it.
"""

import contextlib
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from _ops.test_accuracy import CASES as LONG_SUMS
from harness import compile_for, normal, on, value_and_vjp
from jax.experimental import checkify
from meshes import collectives_in, make_mesh, put

import jaxmps
from jaxmps._jax import workarounds


@pytest.fixture(autouse=True)
def _on_cpu():
    with on("cpu"):
        yield


@contextlib.contextmanager
def traced_afresh(patch):
    jax.clear_caches()
    with patch:
        yield
    jax.clear_caches()


def without(name, replacement=lambda first, *_: first):
    return traced_afresh(mock.patch(f"jaxmps.{name}", replacement))


def without_barrier(kind):
    bind = workarounds._barrier_p.bind

    def bind_others(*operands, against):
        return [operands[0]] if against == kind else bind(*operands, against=against)

    return traced_afresh(mock.patch.object(workarounds._barrier_p, "bind", bind_others))


def assert_needed(is_right, switched_off):
    assert is_right()
    with switched_off:
        assert not is_right()


def test_the_simplification_barrier_keeps_a_small_constant():
    def is_right():
        function = jax.jit(lambda y: jaxmps.add(1 - y, 0.0, bias=1e-8, backend="reference"))
        return (function(np.ones(4, np.float32)) == np.float32(1e-8)).all()

    if jax.__version_info__ >= (0, 12):  # XLA no longer gathers these constants
        assert is_right()
    else:
        assert_needed(is_right, without_barrier("simplification"))


def test_the_widening_barrier_keeps_the_rounding_of_a_total(rng):
    x, branch = (normal(rng, (8, 256), "bfloat16") for _ in range(2))
    options = dict(dtype="float32", backend="reference")

    def is_right():
        y, total = jax.jit(lambda *terms: jaxmps.add_rms_norm(*terms, **options))(x, branch)
        return np.allclose(y, jaxmps.rms_norm(total, **options), atol=1e-5)

    assert_needed(is_right, without_barrier("widening"))


def test_the_fusion_barrier_keeps_a_long_sum_accurate(rng):
    function, arrays, cotangent, _, gradients = LONG_SUMS["instance norm"](rng, 2**20 + 3)

    def is_right():
        both = value_and_vjp(partial(function, backend="reference"))
        found = compile_for("reference", both, arrays, cotangent)(arrays, cotangent)[1]["x"]
        return np.abs(found - gradients["x"]).max() <= 1e-5 * np.abs(gradients["x"]).max()

    if jax.__version_info__ >= (0, 11):  # XLA no longer needs the barrier for this sum
        assert is_right()
    else:
        assert_needed(is_right, without_barrier("fusion"))


def test_the_cse_barrier_saves_mlx_from_storing_temporaries():
    pytest.importorskip("mlx")
    from benchmarks.passes import count_workload
    from benchmarks.workloads import Workload

    def passes():
        workload = Workload("batch norm", (2, 8, 8, 16), backend="reference")
        return count_workload(workload, workload.with_jaxmps).passes

    with_barrier = passes()
    with without_barrier("cse"):
        assert passes() > with_barrier


def is_reported(function, checks, *arguments):
    return lambda: checkify.checkify(function, checks)(*arguments)[0].get() is not None


def test_checkify_sees_a_kernels_nan():
    norm = partial(jaxmps.instance_norm, epsilon=0, backend="cpu")
    reported = is_reported(norm, checkify.nan_checks, np.zeros((1, 3, 2), np.float32))
    assert_needed(reported, without("_jax.derivatives.show_to_checkify"))


def test_checkify_sees_a_bad_class_index():
    arguments = np.zeros((2, 3), np.float32), np.int32([0, 3])
    reported = is_reported(jaxmps.cross_entropy, checkify.index_checks, *arguments)
    assert_needed(reported, without("_ops.loss.arguments.checked_indices"))


def test_cost_analysis_sees_a_kernels_work():
    def is_counted():
        x = np.ones((64, 64), np.float32)
        return jax.jit(lambda x: jaxmps.layer_norm(x)).lower(x).cost_analysis()["flops"] > x.size

    assert_needed(is_counted, without("_jax.stages.declare_cost"))


def gathers(function, *arguments):
    text = jax.jit(lambda *a: function(*a)).lower(*arguments).compile().as_text()
    return [c for c in collectives_in(text) if c.kind != "all-reduce"]


def test_the_sharding_rule_keeps_a_batch_split(rng):
    x = put(normal(rng, (8, 16, 32)), make_mesh(), "data")
    rule = workarounds.sharding_rule

    def no_batch_axes(operands, results, batch):
        return rule(operands, results, ())

    switched_off = without("_jax.call.sharding_rule", no_batch_axes)
    assert_needed(lambda: not gathers(jaxmps.layer_norm, x), switched_off)


def test_keeping_a_block_whole_survives_an_uneven_split(rng):
    x, uneven = normal(rng, (6, 10, 16)), jax.NamedSharding(make_mesh(), jax.P("data"))

    def runs():
        norm = jax.jit(lambda x: jaxmps.rms_norm(jax.lax.with_sharding_constraint(x, uneven)))
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return np.isfinite(norm(x)).all()

    assert_needed(runs, without("_jax.call.keep_whole"))
