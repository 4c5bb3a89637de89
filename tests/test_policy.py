"""The choice between a kernel and plain JAX. No test here repeats one of the policy's numbers."""

from functools import partial

import jax
import pytest
from harness import kernels_in, on
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import with_gradient

import jaxmps
from jaxmps import _policy
from jaxmps._ops.activate import Activate
from jaxmps._ops.catalog import CATALOG
from jaxmps._ops.resample import Replicate

ROWS = [value for value in vars(_policy).values() if isinstance(value, _policy.Rules)]


def test_the_rules_name_only_real_operations():
    named = {name for rules in ROWS for name in rules.left_to_xla}
    named |= {name for rules in ROWS for name, _ in rules.fewest_channels}
    variants = {Replicate(()).name, Activate("silu", 0.0, "float32", "float32", False).name}
    assert named and named <= {entry.name for entry in CATALOG} | variants


def runs_kernels(function, *shape):
    both = jax.jit(with_gradient(function))
    return bool(kernels_in(both.lower(jax.ShapeDtypeStruct(shape, "float32")).as_text()))


def test_a_cpu_pads_few_channels_in_plain_jax():
    with on("cpu"):
        found = [runs_kernels(partial(jaxmps.pad, padding=1), 2, 32, 32, n) for n in (3, 32)]
    assert found == [False, True]


def sigmoid_loss_of_each(x, backend=None):
    return jax.vmap(partial(jaxmps.loss, kind="sigmoid_cross_entropy", backend=backend))(x, x)


@pytest.mark.parametrize(
    "function",
    [lambda x, backend=None: jaxmps.add(x, x, backend=backend), sigmoid_loss_of_each],
    ids=["arithmetic", "many tiny items"],
)
def test_plain_jax_takes_over_only_if_no_backend_is_named(native_backend, monkeypatch, function):
    is_on_metal = native_backend == "metal" and function is not sigmoid_loss_of_each
    assert runs_kernels(function, 2**20, 2) == is_on_metal
    assert runs_kernels(partial(function, backend=native_backend), 2**20, 2)
    monkeypatch.setenv("JAXMPS_BACKEND", native_backend)
    assert runs_kernels(lambda x: function(x), 2**20, 2)


def test_a_costly_loss_on_ordinary_items_gets_its_kernel_on_a_cpu():
    with on("cpu"):
        assert runs_kernels(sigmoid_loss_of_each, 64, 2**16)


sizes = st.integers(0, 14).flatmap(lambda n: st.integers(2**n, 2 ** (n + 1)))


@settings(max_examples=300)
@given(st.sampled_from(ROWS), st.tuples(sizes, sizes, sizes), st.integers(0, 2), sizes)
def test_a_larger_site_is_never_worse(rules, shape, axis, extra):
    def pays(a, b, c):
        return [
            not _policy.why_norm_is_slower(rules, "row", (a, b, c), c),
            not _policy.why_norm_is_slower(rules, "batch", (a, b, c), c),
            not _policy.why_norm_is_slower(rules, "group", (a, b, c), c),
            not _policy.why_activation_is_slower(rules, "activate", a * b * c),
            not _policy.why_loss_is_slower(rules, a * b, c, shards=2),
            not _policy.why_head_is_slower(
                rules, a * b, c, width=768, logit_bytes=2, recomputes=True
            ),
        ]

    larger = [size + extra * (i == axis) for i, size in enumerate(shape)]
    assert all(after for before, after in zip(pays(*shape), pays(*larger), strict=True) if before)
