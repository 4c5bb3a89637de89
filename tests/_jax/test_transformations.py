"""Every operation under JAX's transformations."""

import concurrent.futures
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, custom_calls_in, kernels_in, run, wide
from jax import lax
from jax.test_util import check_grads
from processes import run_python
from subjects import BATCH, DISTINCT, SUBJECTS, assert_trees_close, slope

# For what is slow to compile: the rule of batch norm, and the rules that all the others share.
FEW = pytest.mark.parametrize(
    "subject", ["batch_norm", "group_norm", "dense_labels"], indirect=True
)


@pytest.fixture(autouse=True)
def _default_backend(native_backend, monkeypatch):
    monkeypatch.setenv("JAXMPS_BACKEND", native_backend)


@pytest.fixture(params=DISTINCT)
def subject(request):
    return SUBJECTS[request.param]


@pytest.fixture
def arrays(subject, rng):
    return subject.arrays(rng)


@pytest.fixture
def cotangent(subject, rng, arrays):
    return subject.cotangent(rng, arrays)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def item(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def squared_norm(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", SUBJECTS)
def test_jit_with_strict_promotion_and_donation(native_backend, rng, name):
    subject = SUBJECTS[name]
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    donated = jax.tree.map(jnp.array, arrays)
    with jax.numpy_dtype_promotion("strict"):
        step = jax.jit(subject.value_and_gradients, donate_argnums=0)
        compiled = step.lower(donated, cotangent).compile()
    subject.check(compiled(donated, cotangent), arrays, cotangent)
    assert all(array.is_deleted() for array in donated.values())
    targets = custom_calls_in(compiled.as_text())
    assert set(targets) == {f"jaxmps_{native_backend}"} and len(targets) >= (
        1 if name in ("head", "linear_cross_entropy") else 2
    )


@pytest.mark.parametrize("name", SUBJECTS)
def test_the_reference_and_tangents_promote_nothing_implicitly(x64, rng, name):
    dtype = "float16"
    subject = SUBJECTS[name]
    arrays = subject.arrays(rng, dtype)
    function = functools.partial(subject, backend="reference")
    with jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(lambda a: jax.jvp(function, (a,), (a,))).lower(arrays)
    value, tangent = lowered.out_info
    assert (
        value.dtype
        == tangent.dtype
        == (np.float32 if "labels" in subject.fixed | arrays else dtype)
    )


@pytest.mark.slow
def test_eager_calls_from_several_threads(subject, rng, native_backend):
    inputs = [subject.arrays(rng) for _ in range(8)]
    cotangent = subject.cotangent(rng, inputs[0])

    def call(arrays):
        return jax.block_until_ready(subject.value_and_gradients(arrays, cotangent))

    call(inputs[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for arrays, actual in zip(inputs, pool.map(call, inputs), strict=True):
            subject.check(actual, arrays, cotangent)


def test_with_jit_disabled(subject, arrays, cotangent):
    with jax.disable_jit():
        subject.check(subject.value_and_gradients(arrays, cotangent), arrays, cotangent)


def test_nested_vmap_is_one_batched_call(subject, rng, cotangent):
    """The outer map is over the first argument's last axis, the inner over the parameters alone."""
    first = next(iter(subject.floats))
    data = [subject.arrays(rng)[first] for _ in range(2)]
    parameters = [{k: v for k, v in subject.arrays(rng).items() if k != first} for _ in range(3)]

    def single(x, rest):
        return subject.value_and_gradients({first: x, **rest}, cotangent)

    mapped = jax.vmap(jax.vmap(single, (None, 0), axis_size=3), (-1, None))
    arguments = np.stack(data, -1), stack(parameters)
    compiled = jax.jit(mapped).lower(*arguments).compile()
    actual = jax.device_get(compiled(*arguments))
    for i, j in np.ndindex(2, 3):
        subject.check(item(actual, (i, j)), {first: data[i], **parameters[j]}, cotangent)
    alone = jax.jit(single).lower(data[0], parameters[0]).as_text()
    assert len(custom_calls_in(compiled.as_text())) == alone.count("custom_call @jaxmps")
    assert " while(" not in compiled.as_text()


@FEW
def test_vmap_over_nothing(subject, arrays, cotangent):
    none = jax.tree.map(lambda a: np.zeros((0, *a.shape), a.dtype), (arrays, cotangent))
    value, gradients = jax.jit(jax.vmap(subject.value_and_gradients))(*none)
    assert jax.tree.map(np.shape, (gradients, value)) == jax.tree.map(np.shape, none)


def test_jvp(subject, rng, arrays, native_backend):
    direction = subject.arrays(rng)
    actual = run(
        lambda a, d: jax.jvp(subject, (a,), (d,)), arrays, direction, backend=native_backend
    )
    assert_trees_close(actual, (subject.value(arrays), slope(subject.value, arrays, direction)))


@pytest.mark.slow
def test_hessian(subject, rng, arrays, cotangent, native_backend):
    """Of the operation along three directions, so that every mixed derivative takes part."""
    directions = stack([subject.arrays(rng) for _ in range(3)])

    def moved(steps):
        return jax.tree.map(
            lambda a, d: a + (d.T * steps.reshape(*[1] * a.ndim, 3)).T.sum(0), arrays, directions
        )

    def function(steps):
        return (subject(moved(steps)) * cotangent).sum()

    def gradient(steps):
        found = subject.gradients(moved(steps), cotangent)
        return sum((found[k] * d).reshape(3, -1).sum(1) for k, d in directions.items())

    origin = np.zeros(3, np.float32)
    expected = [slope(gradient, origin, unit, 1e-6) for unit in np.eye(3)]
    assert_close(run(jax.hessian(function), origin, backend=native_backend, calls=0), expected)


@pytest.mark.parametrize("subject", SUBJECTS, indirect=True)
@pytest.mark.slow
def test_gradient_penalty(x64, subject, arrays, cotangent, native_backend):
    arrays, cotangent = wide((arrays, cotangent))

    def penalty(arrays):
        return squared_norm(subject.value_and_gradients(arrays, cotangent)[1]) / 2

    gradients = functools.partial(subject.gradients, cotangent=cotangent)
    expected = slope(gradients, arrays, gradients(arrays), 1e-7)
    actual = run(jax.grad(penalty), arrays, backend=native_backend, calls=0)
    assert_trees_close(actual, expected, "float32")  # the digits of a finite difference


def test_checkpoint_inside_scan(subject, rng, cotangent, native_backend):
    inputs = [subject.arrays(rng) for _ in range(2)]

    def both(inputs):
        def scanned(inputs):
            return lax.scan(
                lambda _, arrays: (None, jax.checkpoint(subject)(arrays)), None, inputs
            )[1]

        values, pullback = jax.vjp(scanned, inputs)
        return values, pullback(jnp.stack([cotangent] * 2))[0]

    actual = run(both, stack(inputs), backend=native_backend, calls=2)
    for index, arrays in enumerate(inputs):
        subject.check(item(actual, index), arrays, cotangent)


@FEW
def test_grad_of_grad_through_a_scan_carry(subject, rng, arrays, cotangent, native_backend):
    """The carry says how far to move the first argument, and the operation's result updates it."""
    first = next(iter(arrays))
    direction, weights = subject.arrays(rng)[first] / 4, cotangent / np.float32(cotangent.size)

    def advance(t, operation):
        return t * (operation(arrays | {first: arrays[first] + t * direction}) * weights).sum()

    def function(t):
        return lax.scan(lambda t, _: (advance(t, subject), None), t, length=2)[0]

    def expected(t):
        return advance(advance(t, subject.value), subject.value)

    actual = run(jax.grad(jax.grad(function)), np.float32(0.5), backend=native_backend)
    assert_close(actual, slope(lambda t: slope(expected, t, 1.0), 0.5, 1.0))


@FEW
def test_a_pullback_transposes_to_the_tangent(subject, rng, arrays, cotangent):
    """As the linear solvers need for a Gauss-Newton product."""
    direction = subject.arrays(rng)

    def tangent(arrays, direction):
        return jax.linear_transpose(jax.vjp(subject, arrays)[1], cotangent)((direction,))[0]

    assert_close(jax.jit(tangent)(arrays, direction), slope(subject.value, arrays, direction))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "class_indices", "divide"])
def test_check_grads_to_second_order(x64, rng, name):
    subject = SUBJECTS[name]
    check_grads(jax.jit(subject), (subject.arrays(rng, "float64"),), order=2, eps=1e-6)


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "class_indices"])
def test_masks_and_indices_may_be_differentiated_with_allow_int(rng, name):
    subject = SUBJECTS[name]
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    value, gradients = jax.jit(subject.value_and_gradients)(arrays | subject.fixed, cotangent)
    assert all(gradients.pop(name).dtype == jax.dtypes.float0 for name in subject.fixed)
    subject.check((value, gradients), arrays, cotangent)


@FEW
def test_grad_of_vmap_over_parameters_alone(subject, rng, arrays, cotangent):
    first, name = list(arrays)[:2]
    members = [arrays | {name: subject.arrays(rng)[name]} for _ in range(2)]

    def total(shared, stacked):
        each = jax.vmap(lambda own: subject(arrays | {first: shared, name: own}))
        return (each(stacked) * cotangent[None]).sum()

    actual = jax.jit(jax.grad(total, (0, 1)))(arrays[first], stack(members)[name])
    expected = stack([subject.gradients(member, cotangent) for member in members])
    assert_trees_close(actual, (expected[first].sum(0), expected[name]))


def compiled_gradient(subject, wanted, rng):
    """The text of the compiled gradient with respect to some of the arguments."""
    arrays = subject.arrays(rng)
    varied = {name: arrays.pop(name) for name in wanted}

    def gradient(varied, arrays, cotangent):
        return subject.value_and_gradients(varied, cotangent, **arrays)

    cotangent = subject.cotangent(rng, arrays | varied)
    return jax.jit(gradient).lower(varied, arrays, cotangent).compile().as_text()


def large_results(text):
    """How many arrays of an activation's size the custom calls write."""
    results = re.findall(r"= (.*?) custom-call\(", text)
    shapes = re.findall(r"f32\[([\d,]+)\]", " ".join(results))
    return sum(math.prod(map(int, shape.split(","))) == BATCH * 5 * 8 for shape in shapes)


@pytest.mark.parametrize(
    ("name", "wanted", "written"),
    [
        ("batch_norm", ["x", "gamma", "beta", "residual"], ["y", "dx", "dresidual"]),
        ("batch_norm", ["x"], ["y", "dx"]),
        ("batch_norm", ["gamma"], ["y"]),
        ("group_norm", ["beta"], ["y"]),
        ("class_indices", ["weights"], []),
        ("dense_labels", ["predictions"], ["dpredictions"]),
        ("huber", ["predictions"], ["dpredictions"]),
        ("multiply", ["secondary"], ["z"]),
    ],
)
def test_only_wanted_gradients_are_written(rng, name, wanted, written):
    text = compiled_gradient(SUBJECTS[name], wanted, rng)
    assert large_results(text) == len(written)
    # Batch norm ties its moments to a sum of the residual, which must never be computed.
    assert kernels_in(text) and (name != "batch_norm" or " reduce(" not in text)


@pytest.mark.parametrize(
    ("name", "extra_bytes"),
    [
        ("batch_norm", 3 * 8 * 4 + BATCH * 5 * 8 // 8),  # the moments, and a bit per element
        ("batch_norm_inference", 0),
        ("group_norm", BATCH * 5 * 8 * 4),  # for each image: its moments, gamma and beta
        ("class_indices", 2 * BATCH * 5 * 4 + 4),  # two numbers per row, and the divisor
        ("rms_norm", BATCH * 5 * 4),
        # The statistics, a constant, and the total in place of both its terms.
        ("add_layer_norm", 3 * BATCH * 5 * 4 + 4 - BATCH * 5 * 8 * 4),
        ("huber", 4),
        ("divide", 0),
    ],
)
def test_what_the_backward_pass_keeps_beyond_its_inputs(rng, name, extra_bytes):
    def size(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    subject = SUBJECTS[name]
    arguments = subject.arrays(rng), subject.fixed
    kept = jax.eval_shape(lambda a, fixed: jax.vjp(lambda a: subject(a | fixed), a)[1], *arguments)
    assert 0 < size(kept) <= size(arguments) + extra_bytes


@pytest.mark.slow
def test_a_cached_executable_runs_in_a_new_process(tmp_path):
    code = """
        import jax
        import numpy as np
        from subjects import SUBJECTS

        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        for subject in SUBJECTS["batch_norm"], SUBJECTS["class_indices"]:
            rng = np.random.default_rng(0)
            arrays = subject.arrays(rng)
            cotangent = subject.cotangent(rng, arrays)
            actual = jax.jit(subject.value_and_gradients)(arrays, cotangent)
            subject.check(actual, arrays, cotangent)
        print(events.count("/jax/compilation_cache/cache_hits"))
    """
    environment = dict(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    )
    assert [int(run_python(code, **environment)) for _ in range(2)] == [0, 2]
