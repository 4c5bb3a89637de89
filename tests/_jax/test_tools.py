"""JAX's tools for debugging, checking, transposing and counting."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import SOFTMAX
from harness import assert_close, normal, run, wide
from jax.experimental import checkify
from subjects import SUBJECTS

import jaxmps
from jaxmps import linen

LOGITS = np.zeros((3, 4), np.float32)
BAD_INDEX = r"jaxmps's softmax_cross_entropy\. The class index at \(1,\) is 7, .* 4 classes"


def cross_entropy(logits, labels, **options):
    return jaxmps.loss(logits, labels, kind=SOFTMAX, ignore_index=-100, reduction="sum", **options)


def opposite_infinities(a, backend):
    """A gradient that is NaN although the value is finite."""
    product = functools.partial(jaxmps.multiply, secondary=[3e38, -3e38], backend=backend)
    return jax.vjp(product, a)[1](jnp.float32([2, 2]))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.jit(jax.value_and_grad(f)),
        jax.grad,
        lambda f: lambda *args: jax.vmap(f)(*(np.stack([0 * a, a]) for a in args)),
    ],
    ids=["eager", "jit", "grad", "vmap"],
)
def test_debug_nans_names_a_bad_class_index(backend, transform):
    function = transform(functools.partial(cross_entropy, backend=backend))
    with jax.debug_nans(True):
        function(LOGITS, np.int32([-100, 1, 0]))
        with pytest.raises(FloatingPointError, match=BAD_INDEX):
            function(LOGITS, np.int32([-100, 7, 0]))


def test_debug_nans_names_a_bad_index_in_the_head(backend):
    message = r"linear_cross_entropy\. The class index at \(1,\) is 7, .* 4 classes"
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=message):
        jaxmps.linear_cross_entropy(LOGITS, np.ones((4, 4)), [0, 7, 1], backend=backend)


def test_debug_nans_and_debug_infs_name_the_operation(backend):
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in jaxmps's divide\."):
            jaxmps.divide(0.0, 0.0, backend=backend)
        with pytest.raises(FloatingPointError, match="in jaxmps's instance or group norm"):
            jaxmps.instance_norm(np.ones((1, 2, 2)), epsilon=0, backend=backend)
        with pytest.raises(FloatingPointError, match=r"in the derivative of jaxmps's multiply"):
            opposite_infinities(1.0, backend)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\) .*divide"):
        jaxmps.divide(1.0, 0.0, backend=backend)


def test_debug_nans_names_a_users_kernel(kernel_backend):
    kernel = jaxmps.metal_kernel("root", ["x"], ["y"], "y[0] = sqrt(x[0]);")
    size = dict(output_shapes=[(1,)], output_dtypes=["float32"], grid=(1, 1, 1))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="root"):
        kernel(inputs=[-np.ones(1)], **size, threadgroup=(1, 1, 1), backend=kernel_backend)


def error_of(function, checks, *args):
    return jax.jit(checkify.checkify(function, checks))(*args)[0].get()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_checkify_reports_a_bad_class_index(backend, transform):
    function = transform(functools.partial(cross_entropy, backend=backend))
    complaints = {
        checkify.float_checks: "nan generated",
        checkify.index_checks: "index -1 is out of bounds for axis 0 with size 4",
    }
    for checks, complaint in complaints.items():
        checked = jax.jit(checkify.checkify(function, checks))
        assert checked(LOGITS, np.int32([-100, 1, 3]))[0].get() is None
        assert complaint in checked(LOGITS, np.int32([-100, -1, 0]))[0].get()


def test_checkify_reports_nan_from_a_norm_and_from_a_gradient(backend):
    norm = functools.partial(jaxmps.batch_norm, epsilon=0, backend=backend)
    assert "nan generated" in error_of(norm, checkify.nan_checks, LOGITS)
    gradient = functools.partial(opposite_infinities, backend=backend)
    assert "nan generated" in error_of(gradient, checkify.nan_checks, 1.0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_the_tools_are_shown_is_not_compiled(native_backend, dtype):
    def step(x, labels):
        return cross_entropy(jaxmps.batch_norm(x)[0], labels)

    arrays = jnp.zeros((64, 32), dtype), jnp.zeros(64, int)
    lowered = jax.jit(jax.value_and_grad(step)).lower(*arrays)
    arithmetic = re.compile(r" (multiply|gather|reduce|convert|select)\(")
    control = jax.jit(lambda x, i: (x * x)[i].sum()).lower(*arrays).compile().as_text()
    assert {"multiply", "gather", "reduce"} <= {*arithmetic.findall(control)}
    assert not arithmetic.findall(lowered.compile().as_text())


LINEAR = [
    ("batch_norm", ["gamma", "beta"]),
    ("batch_norm_inference", ["x", "mean", "beta"]),
    ("instance_norm", ["gamma"]),
    ("class_indices", ["weights"]),
    ("rms_norm", ["gamma"]),
    ("cosine_distance", ["predictions"]),
]


@pytest.mark.parametrize(("name", "varied"), LINEAR)
def test_linear_transpose(backend, name, varied, rng):
    subject = SUBJECTS[name]
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    plain = dict(activation=None) if "norm" in name else {}
    if name == "class_indices":
        plain = dict(reduction="sum")
    function = lambda some: subject(arrays | some, **plain, backend=backend)  # noqa: E731
    some = {key: arrays[key] for key in varied}
    (found,) = run(jax.linear_transpose(function, some), cotangent, backend=backend)
    expected = jax.jit(lambda some: jax.vjp(function, some)[1](cotangent)[0])(some)
    jax.tree.map(assert_close, found, expected)


def test_linear_transpose_of_arithmetic(backend, rng):
    def function(a, b):
        options = dict(backend=backend)
        difference = jaxmps.subtract(jaxmps.multiply(a, 2.0, **options), b, **options)
        return jaxmps.divide(difference, 4.0, **options)

    a, b, cotangent = normal(rng, (2, 3)), normal(rng, 3), normal(rng, (2, 3))
    da, db = run(jax.linear_transpose(function, a, b), cotangent, backend=backend)
    assert_close(da, wide(cotangent) / 2)
    assert_close(db, -wide(cotangent).sum(0) / 4)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda a: jaxmps.multiply(a, a), "primary and secondary"),
        (lambda a: jaxmps.divide(1.0, a), "secondary"),
        (lambda a: jaxmps.add(a, a, minimum=0), "primary and secondary"),
        (jaxmps.instance_norm, "x"),
        (lambda a: jaxmps.loss(a, 0.0, kind="huber", reduction="none"), "predictions"),
    ],
)
def test_what_is_not_linear_is_not_transposed(function, names):
    with pytest.raises(ValueError, match=f"not linear in {names}\\."):
        jax.linear_transpose(function, LOGITS)(LOGITS)


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "class_indices", "huber", "add"])
def test_cost_analysis_counts_both_passes(name, rng):
    subject = SUBJECTS[name]
    arrays = subject.arrays(rng)
    elements = max(array.size for array in arrays.values())
    with jax.default_device(jax.devices("cpu")[0]):
        forward = jax.jit(subject).lower(arrays).cost_analysis()
        both = jax.jit(subject.value_and_gradients).lower(arrays, subject.cotangent(rng, arrays))
    assert 0.99 * elements < forward["flops"] < both.cost_analysis()["flops"] < 30 * elements
    assert forward["bytes accessed"] >= 4 * elements


def test_tabulate_counts_about_what_it_does_for_flax():
    def flops(layer):
        tabulate = nn.tabulate(
            layer(use_running_average=False),
            jax.random.key(0),
            compute_flops=True,
            console_kwargs=dict(width=200, force_terminal=False),
        )
        with jax.default_device(jax.devices("cpu")[0]):
            table = tabulate(np.ones((64, 64, 8), np.float32))
        return int(re.search(r"\] +│ (-?\d+) +│", table)[1])

    assert 0.5 < flops(linen.BatchNorm) / flops(nn.BatchNorm) < 2
