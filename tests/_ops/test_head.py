import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import REDUCTIONS, check_head
from harness import DTYPES, assert_close, differentiate, normal, run, wide
from hypothesis import given
from hypothesis import strategies as st
from plans import each_device, plans_of

import jaxmps

EXTRAS = dict(bias=True, z_loss=0.05, soft_cap=3.0, label_smoothing=0.1, ignore_index=-100)


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(
    ("shape", "classes"),
    [((8,), 5), ((3, 7, 8), 1001), ((3, 8), 16500), ((2, 600, 4), 8), ((4100, 2), 3)],
    ids=str,
)
def test_shapes(backend, shape, classes):
    check_head(backend, shape, classes)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("logsumexp", [False, True])
@pytest.mark.slow
def test_everything_at_once(backend, reduction, logsumexp):
    weights = dict(weights_shape=(3, 1), class_weights=True) if logsumexp else {}
    check_head(
        backend, (3, 5, 8), 201, reduction=reduction, logsumexp=logsumexp, **EXTRAS, **weights
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_types(backend, dtype):
    check_head(backend, (530, 8), 19, dtype, bias=True, reduction="sum")


@pytest.mark.parametrize("wanted", ["hidden", "kernel", "bias", "weights"])
def test_one_gradient(kernel_backend, wanted):
    check_head(kernel_backend, (6, 8), 30, bias=True, weights_shape=(6,), wanted=[wanted])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty(backend, shape):
    check_head(backend, shape, 5, bias=True)


@given(data=st.data())
@pytest.mark.slow
def test_any_combination(kernel_backend, data):
    draw = data.draw
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    options = dict(EXTRAS, logsumexp=True, class_weights=True, weights_shape=tuple(shape[:-1]))
    chosen = {name: value for name, value in options.items() if draw(st.booleans())}
    classes = draw(st.sampled_from([2, 8, 63, 65, 130, 2049]))
    wanted = ["hidden", "kernel"]
    reduction = draw(st.sampled_from(REDUCTIONS))
    check_head(kernel_backend, tuple(shape), classes, wanted=wanted, reduction=reduction, **chosen)


def abstract(*positions, width=64, classes=8192):
    shapes = [(*positions, width), (width, classes)]
    floats = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return *floats, jax.ShapeDtypeStruct(positions, "int32")


def compiled_step(arrays, backend, varied=(0, 1), wrap=lambda head: head, **options):
    def head(hidden, kernel, labels):
        return jaxmps.linear_cross_entropy(hidden, kernel, labels, **options, backend=backend)

    step = jax.value_and_grad(lambda *a: jax.tree.leaves(wrap(head)(*a))[0].sum(), varied)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(step).lower(*arrays).compile()


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, 3),
        (dict(return_logsumexp=True), 3),  # as long as no gradient comes through it
        (dict(varied=0), 2),
        (dict(varied=1), 2),
        (dict(reduction="none"), 4),
    ],
    ids=str,
)
def test_no_product_is_needlessly_computed(name, options, products):
    text = compiled_step(abstract(2048), name, **options).as_text()
    assert len(re.findall(r" dot\(", text)) == products


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("mapped", [False, True], ids=["whole", "under vmap"])
def test_ten_times_the_rows_take_no_more_memory_than_their_hidden_states(name, mapped):
    wrap = (lambda head: jax.vmap(head, (0, None, 0))) if mapped else (lambda head: head)
    few, many = (
        compiled_step(abstract(n, 1000), name, wrap=wrap).memory_analysis().temp_size_in_bytes
        for n in (2, 20)
    )
    assert many - few <= 4 * (18 * 1000 * 64 * 4)
    assert many < 20 * 1000 * 8192 * 4 / 6


@each_device
def test_one_launch_turns_aligned_logits_into_their_gradient(device):
    arrays = abstract(16384, classes=50257)
    ((plan, _),) = plans_of(device, jax.grad(jaxmps.linear_cross_entropy), *arrays)
    (launch,), (gradient,) = plan.launches, [b for b in plan.results if b.aliases]
    assert launch.kernel == "loss_rows_in_place"
    assert gradient.shape[1] == (50257 if device.is_cpu else 50304)


def test_examples_under_vmap_have_their_own_cotangents(backend, rng):
    arrays = dict(hidden=normal(rng, (3, 5, 8)), kernel=normal(rng, (8, 11)))
    labels, cotangent = rng.integers(11, size=5), normal(rng, 3)

    def each(hidden, kernel, backend):
        return jax.vmap(lambda h: jaxmps.linear_cross_entropy(h, kernel, labels, backend=backend))(
            hidden
        )

    value, found = differentiate(each, arrays, cotangent, backend=backend)
    terms, _, gradients = oracle.linear_cross_entropy(
        **wide(arrays), labels=np.tile(labels, (3, 1)), reduction="none"
    )
    assert_close(value, terms.mean(1))
    for name, gradient in found.items():
        assert_close(gradient, gradients(wide(cotangent)[:, None] / 5)[name], name)


# The rest are inputs that libraries get wrong.


def passes(backend, hidden, kernel, labels, cotangent=1.0, **options):
    def both(hidden, kernel):
        head = lambda *a: jaxmps.linear_cross_entropy(*a, labels, **options, backend=backend)  # noqa: E731
        value, pullback = jax.vjp(head, hidden, kernel)
        return value, *pullback(np.float32(cotangent))

    return run(both, hidden, kernel, backend=backend)


@pytest.mark.parametrize("rows", [1000, 8192])
def test_the_kernels_gradient_is_not_summed_in_half_precision(backend, rows):
    hidden, kernel = np.ones((rows, 1), jnp.bfloat16), np.zeros((1, 2), jnp.bfloat16)
    *_, dkernel = passes(backend, hidden, kernel, np.zeros(rows, int), reduction="sum")
    np.testing.assert_array_equal(wide(dkernel), [[-rows / 2, rows / 2]])


@pytest.mark.parametrize(("weight", "loss_scale"), [(1e-6, 2.0**24), (1e6, 2.0**-16)])
def test_float16_gradients_stay_in_range(backend, weight, loss_scale):
    hidden, kernel = np.ones((2, 1), np.float16), np.zeros((1, 4096), np.float16)
    *_, dkernel = passes(backend, hidden, kernel, [0, 0], loss_scale, weights=weight)
    expected = weight * loss_scale * (1 / 4096 - np.eye(1, 4096))
    np.testing.assert_allclose(wide(dkernel), expected, rtol=2 * np.finfo(np.float16).eps)


def test_rows_that_do_not_count_may_hold_anything(backend, rng):
    hidden, kernel = normal(rng, (4, 8)), normal(rng, (8, 13))
    options = dict(weights=np.float32([1, 0, 2, 1]), ignore_index=-1)
    padded = hidden * np.float32([[1], [np.nan], [1], [np.inf]])
    value, dhidden, dkernel = passes(backend, padded, kernel, [3, 99, 12, -1], **options)
    expected, _, gradients = oracle.linear_cross_entropy(
        wide(hidden), wide(kernel), np.array([3, 0, 12, -1]), **options
    )
    assert_close(value, expected)
    assert_close(dhidden, gradients(1.0)["hidden"])
    assert_close(dkernel, gradients(1.0)["kernel"])


def test_an_index_in_the_padding_is_out_of_range(backend, rng):
    value, *gradients = passes(backend, normal(rng, (2, 8)), normal(rng, (8, 13)), [3, 13])
    assert np.isnan(value) and all(np.isnan(gradient).any() for gradient in gradients)


def test_a_bias_of_minus_infinity_rules_a_class_out(backend, rng):
    hidden, kernel, labels = normal(rng, (3, 8)), normal(rng, (8, 7)), np.int32([0, 4, 2])
    bias = np.float32([0] * 5 + [-np.inf] * 2)
    value, _, dkernel = passes(backend, hidden, kernel, labels, bias=bias, soft_cap=2)
    expected, _, gradients = oracle.linear_cross_entropy(
        wide(hidden), wide(kernel[:, :5]), labels, soft_cap=2
    )
    assert_close(value, expected)
    assert_close(dkernel, np.pad(gradients(1.0)["kernel"], ((0, 0), (0, 2))))
