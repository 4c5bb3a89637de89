"""One standard for every operation: value and all gradients against the oracle, on random data."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from harness import assert_close, assert_gradients, normal, precision_for, run, value_and_vjp, wide

import jaxmps
from jaxmps._ops.norm.channel_api import shifted_group_norm

NORMS = ["batch", "inference", "instance", "group"]
ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", ("leaky_relu", 0.3), "silu", "gelu"]
ACTIVATIONS += ["gelu_exact", "hard_swish"]
SOFTMAX = "softmax_cross_entropy"
PER_POSITION = [SOFTMAX, "cosine_distance"]
PER_ELEMENT = [
    "mean_absolute_error",
    "mean_squared_error",
    "sigmoid_cross_entropy",
    "categorical_cross_entropy",
    "hinge",
    "huber",
    "log",
    "kl_divergence",
]
REDUCTIONS = ["none", "sum", "mean", "sum_by_nonzero_weights"]
ARITHMETIC = ["add", "subtract", "multiply", "divide"]


def real_for(*dtypes):
    return "float64" if "float64" in map(str, dtypes) else "float32"


def default_groups(channels):
    return next((n for n in (2, 3, 5, 7) if channels % n == 0 and channels > n), 1)


def with_subnormals_rounded(exact, dtype):
    """A subnormal has fewer digits than `assert_close` asks for, even when correctly rounded."""
    is_subnormal = np.abs(exact) < float(jnp.finfo(dtype).tiny)
    return np.where(is_subnormal, wide(exact.astype(jnp.dtype(dtype))), exact)


def clear_of_kinks(rng, z, dtype):
    """A cotangent that is 0 where rounding could put z on either side of an activation's kink."""
    clear = np.all([np.abs(z - kink) > 1e-3 for kink in (-3, 0, 3, 6)], 0)
    return (normal(rng, z.shape) * clear).astype(jnp.dtype(dtype))


def check_norm(
    backend,
    norm,
    shape,
    x_dtype="float32",
    *,
    channel_axis=-1,
    activation=None,
    residual_dtype=None,
    mask_shape=None,
    dtype=None,
    groups=None,
    per_image=False,
    shift_shape=None,
    wanted=None,
    seed=0,
):
    """A shift is for group norm, and has x's rank."""
    rng = np.random.default_rng(seed)
    real = real_for(x_dtype, dtype)
    channels = shape[channel_axis]
    vector = (shape[0], channels) if per_image else (channels,)
    arrays = dict(
        x=normal(rng, shape, x_dtype, 1.0, 2.0),
        gamma=normal(rng, vector, real, 0.5, 2.0),
        beta=normal(rng, vector, real, 0.5),
    )
    options = dict(channel_axis=channel_axis, activation=activation, epsilon=0.01)
    if residual_dtype:
        arrays["residual"] = normal(rng, shape, residual_dtype)
    if norm == "inference":
        arrays.update(mean=normal(rng, vector, real), variance=normal(rng, vector, real) ** 2 + 0.5)
    if mask_shape is not None:
        options["mask"] = np.asarray(rng.random(mask_shape) < 0.7)
    groups = {"instance": channels, "group": groups or default_groups(channels)}.get(norm)
    given = wide(arrays)
    if shift_shape:
        arrays["shift"] = normal(rng, shift_shape, real, 0.5, 3.0)
        given["x"] = given["x"] + arrays["shift"]
    expected = oracle.Norm(**given, groups=groups, **options)

    cotangents = [clear_of_kinks(rng, expected.z, dtype or x_dtype)]
    if norm == "batch":
        cotangents += [normal(rng, vector, real), normal(rng, vector, real)]

    def function(**varied):
        arguments = dict(arrays | varied, **options, dtype=dtype, backend=backend)
        if norm == "batch":
            y, moments = jaxmps.batch_norm(**arguments)
            return [y, moments.mean, moments.variance]
        if norm == "group":
            group_norm = shifted_group_norm if shift_shape else jaxmps.group_norm
            return [group_norm(**arguments, num_groups=groups)]
        return [(jaxmps.instance_norm if groups else jaxmps.batch_norm_inference)(**arguments)]

    varied = {name: arrays[name] for name in wanted or arrays}

    def both(varied, cotangents):
        """Batch norm's backward pass is another program when y alone has a cotangent."""
        of_y = value_and_vjp(lambda **varied: function(**varied)[0])
        usual = of_y(varied, cotangents[0])[1] if norm == "batch" else None
        return *value_and_vjp(function)(varied, cotangents), usual

    with precision_for(real):
        outputs, gradients, usual = run(
            both, varied, cotangents, backend=backend, calls=2 * all(shape), quickly=True
        )
    assert outputs[0].dtype == cotangents[0].dtype
    assert_close(outputs[0], expected.y, "y", real)
    if norm == "batch":
        assert_close(outputs[1], expected.mean[:, 0], "mean")
        assert_close(outputs[2], expected.variance[:, 0], "variance")
        of_y = expected.gradients(wide(cotangents[0]))
        of_y["x"] = with_subnormals_rounded(of_y["x"], x_dtype)
        assert_gradients(usual, of_y, varied, real, 10.0)
    exact = expected.gradients(*wide(cotangents))
    if shift_shape:
        summed = tuple(axis for axis, size in enumerate(shift_shape) if size == 1)
        exact["shift"] = exact["x"].sum(summed, keepdims=True)
    assert_gradients(gradients, exact, varied, real, 10.0)


def check_row_norm(
    backend,
    norm,
    shape,
    x_dtype="float32",
    *,
    axis=-1,
    branch_dtype=None,
    gamma_shape=(),
    beta_shape=(),
    mask_shape=None,
    activation=None,
    gamma_offset=0.0,
    dtype=None,
    wanted=None,
    seed=0,
):
    """`norm` is "layer" or "rms". A parameter's shape is by default a row's; None leaves it out."""
    rng = np.random.default_rng(seed)
    real = real_for(x_dtype, branch_dtype, dtype)
    axes = np.arange(len(shape))[np.atleast_1d(axis)]
    row = tuple(n if i in axes else 1 for i, n in enumerate(shape))[axes.min() :]
    arrays = dict(x=normal(rng, shape, x_dtype, 1.0, 2.0))
    for name, own in dict(gamma=gamma_shape, beta=beta_shape).items():
        if own is not None:
            arrays[name] = normal(rng, own or row, real, 0.5, 2.0)
    options = dict(axis=axis, activation=activation, epsilon=0.01)
    if mask_shape is not None:
        options["mask"] = np.asarray(rng.random(mask_shape) < 0.7)
    given = wide(arrays)
    with precision_for(real):
        total_dtype = jnp.promote_types(x_dtype, branch_dtype or x_dtype)
    if branch_dtype:
        arrays["branch"] = normal(rng, shape, branch_dtype)
        given["x"] = wide((given["x"] + wide(arrays["branch"])).astype(total_dtype))
    if "gamma" in given:
        given["gamma"] = given["gamma"] + gamma_offset
    expected = oracle.RowNorm(**given, centred=norm == "layer", **options)
    cotangents = [clear_of_kinks(rng, expected.z, dtype or total_dtype)]
    cotangents += [normal(rng, shape, total_dtype)] if branch_dtype else []

    def function(**varied):
        call = getattr(jaxmps, f"{'add_' * bool(branch_dtype)}{norm}_norm")
        more = dict(gamma_offset=gamma_offset, dtype=dtype, backend=backend)
        return jax.tree.leaves(call(**arrays | varied, **options, **more))

    varied = {name: arrays[name] for name in wanted or arrays}
    with precision_for(real):
        outputs, gradients = run(
            value_and_vjp(function),
            varied,
            cotangents,
            backend=backend,
            calls=2 * all(shape),
            quickly=True,
        )
    assert [y.dtype for y in outputs] == [c.dtype for c in cotangents]
    assert_close(outputs[0], expected.y, "y", real)
    if branch_dtype:
        np.testing.assert_array_equal(wide(outputs[1]), given["x"])
    exact = expected.gradients(*wide(cotangents))
    for name in gradients.keys() & {"x", "branch"}:
        # The gradient is the total's, so it has that type's digits.
        found = gradients.pop(name)
        assert found.dtype == varied.pop(name).dtype
        digits = real_for(total_dtype)
        assert_close(found, with_subnormals_rounded(exact["x"], found.dtype), name, digits, 10.0)
    assert_gradients(gradients, exact, varied, real, 10.0)


def _entropy_inputs(rng, terms, classes, real, weights_shape, class_weights, options):
    """Class indices, and the weights that are asked for."""
    labels = np.asarray(rng.integers(0, max(classes, 1), terms))
    if "ignore_index" in options:
        labels = np.where(rng.random(terms) < 0.3, options["ignore_index"], labels)
    shapes = dict(weights=weights_shape, class_weights=(classes,) if class_weights else None)
    weights = {
        name: np.asarray(rng.uniform(0.5, 2, shape) * (rng.random(shape) < 0.8), real)
        for name, shape in shapes.items()
        if shape is not None
    }
    return labels.astype(np.int32), weights


def _run_entropy(name, backend, rng, arrays, fixed, wanted, logsumexp, calls, options):
    """Checks the results, and gives the gradients with the oracle's."""
    real = real_for(*(array.dtype for array in arrays.values()))
    *expected, gradients_for = getattr(oracle, name)(**wide(arrays), **fixed, **options)
    # As large as a mean's divisor, so that gradients are of order 1 and the tolerance means much.
    is_mean = options.get("reduction", "mean") not in ("none", "sum")
    scales = [np.size(expected[1]) if is_mean else 1, 1][: 1 + logsumexp]
    cotangents = [
        np.asarray(normal(rng, np.shape(value), real, 2.0, 0.5) * scale, real)
        for value, scale in zip(expected, scales, strict=False)
    ]

    def function(**varied):
        more = dict(return_logsumexp=logsumexp, backend=backend)
        return jax.tree.leaves(getattr(jaxmps, name)(**arrays | varied, **fixed, **options, **more))

    varied = {key: arrays[key] for key in wanted or arrays}
    with precision_for(real), jax.default_matmul_precision("highest"):
        both = value_and_vjp(function)
        values, gradients = run(
            both, varied, cotangents, backend=backend, calls=calls, quickly=True
        )
    for value, exact in zip(values, expected, strict=False):
        assert value.dtype == real
        assert_close(value, exact, name)
    return gradients, gradients_for(*wide(cotangents)), varied, real


def check_cross_entropy(
    backend,
    shape,
    dtype="float32",
    *,
    dense=False,
    weights_shape=None,
    class_weights=False,
    logsumexp=False,
    wanted=None,
    seed=0,
    **options,
):
    rng = np.random.default_rng(seed)
    axis = options.get("channel_axis", -1)
    terms = tuple(np.delete(shape, axis))
    labels, arrays = _entropy_inputs(
        rng, terms, shape[axis], real_for(dtype), weights_shape, class_weights, options
    )
    arrays["logits"], fixed = normal(rng, shape, dtype, 0.5, 2.0), dict(labels=labels)
    if dense:
        arrays["labels"], fixed = rng.uniform(0.05, 0.95, shape).astype(jnp.dtype(dtype)), {}
    assert_gradients(
        *_run_entropy(
            "cross_entropy", backend, rng, arrays, fixed, wanted, logsumexp, 2 * all(shape), options
        )
    )


def check_head(
    backend,
    shape,
    classes,
    dtype="float32",
    *,
    bias=False,
    weights_shape=None,
    class_weights=False,
    logsumexp=False,
    wanted=None,
    seed=0,
    **options,
):
    """In half precision the factors are eighths up to 1/2, so that their logits are exact."""
    rng = np.random.default_rng(seed)
    labels, arrays = _entropy_inputs(
        rng, shape[:-1], classes, real_for(dtype), weights_shape, class_weights, options
    )
    is_half = jnp.dtype(dtype).itemsize == 2
    shapes = dict(hidden=shape, kernel=(shape[-1], classes)) | (
        dict(bias=(classes,)) if bias else {}
    )
    for name, own in shapes.items():
        exact = rng.integers(-4, 5, own) / 8
        arrays[name] = (
            exact.astype(jnp.dtype(dtype)) if is_half else normal(rng, own, dtype, 0, 0.7)
        )
    fixed, calls = dict(labels=labels), int(all(shape))
    gradients, expected, varied, real = _run_entropy(
        "linear_cross_entropy", backend, rng, arrays, fixed, wanted, logsumexp, calls, options
    )
    if is_half:
        # As in hidden @ kernel, the logits' gradient is rounded to their type before it is summed.
        slack = np.abs(expected["logits"]) * float(jnp.finfo(dtype).eps) / 2
        rows, (hidden, kernel) = (
            range(len(shape) - 1),
            map(wide, map(arrays.get, ("hidden", "kernel"))),
        )
        bounds = dict(
            hidden=slack @ np.abs(kernel.T),
            kernel=np.tensordot(np.abs(hidden), slack, (rows, rows)),
            bias=slack.sum(tuple(rows)),
        )
        for name in bounds.keys() & varied.keys():
            error = wide(gradients[name]) - expected[name]
            expected[name] = expected[name] + error.clip(-bounds[name], bounds[name])
    assert_gradients(gradients, expected, varied, real)


def loss_inputs(rng, kind, shape, dtype):
    probabilities = kind in ("categorical_cross_entropy", "log")
    predictions = rng.uniform(0.05, 0.95, shape) if probabilities else rng.normal(0, 2, shape)
    labels = rng.uniform(0.05, 0.95, shape)
    return {
        "predictions": np.asarray(predictions).astype(jnp.dtype(dtype)),
        "labels": np.asarray(labels).astype(jnp.dtype(dtype)),
    }


def check_loss(
    backend,
    kind,
    shape,
    dtype="float32",
    *,
    indices=False,
    weights_shape=None,
    wanted=None,
    seed=0,
    **options,
):
    rng = np.random.default_rng(seed)
    real = real_for(dtype)
    arrays, fixed = loss_inputs(rng, kind, shape, dtype), {}
    if indices:
        axis = options.get("channel_axis", -1)
        labels = np.asarray(rng.integers(0, shape[axis], np.delete(shape, axis)), np.int32)
        if "ignore_index" in options:
            labels = np.where(rng.random(labels.shape) < 0.3, options["ignore_index"], labels)
        fixed["labels"] = labels.astype(np.int32)
        del arrays["labels"]
    if weights_shape is not None:
        weights = rng.uniform(0.5, 2, weights_shape) * (rng.random(weights_shape) < 0.8)
        arrays["weights"] = np.asarray(weights, real)
    expected, gradients_for = oracle.loss(**wide(arrays), **fixed, kind=kind, **options)
    # As large as a mean's divisor, so that gradients are of order 1 and the tolerance means much.
    is_mean = options.get("reduction", "mean") not in ("none", "sum")
    terms = math.prod(shape) // (
        shape[options.get("channel_axis", -1)] if kind in PER_POSITION else 1
    )
    cotangent = normal(rng, np.shape(expected), real, 2.0, 0.5) * (terms if is_mean else 1)

    def function(**varied):
        return jaxmps.loss(**arrays | varied, **fixed, kind=kind, **options, backend=backend)

    varied = {name: arrays[name] for name in wanted or arrays}
    with precision_for(real):
        value, gradients = run(
            value_and_vjp(function),
            varied,
            np.asarray(cotangent, real),
            backend=backend,
            calls=2 * all(shape),
            quickly=True,
        )
    assert value.dtype == real
    assert_close(value, expected, "loss")
    assert_gradients(gradients, gradients_for(wide(cotangent)), varied, real)


def check_arithmetic(
    backend, name, shapes, dtypes=("float32",) * 2, *, wanted=None, seed=0, **options
):
    rng = np.random.default_rng(seed)
    real = real_for(*dtypes)
    away_from_zero = rng.uniform(0.5, 2, shapes[1]) * rng.choice([-1, 1], shapes[1])
    arrays = dict(
        primary=normal(rng, shapes[0], dtypes[0]),
        secondary=np.asarray(away_from_zero).astype(jnp.dtype(dtypes[1])),
    )
    expected, z, gradients_for = oracle.arithmetic(name, **wide(arrays), **options)
    limits = [options.get("minimum", -np.inf), options.get("maximum", np.inf)]
    clear = np.minimum(*(np.abs(z - limit) for limit in limits)) > 1e-4

    def function(**varied):
        return getattr(jaxmps, name)(**arrays | varied, **options, backend=backend)

    varied = {key: arrays[key] for key in wanted or arrays}
    with precision_for(real):
        cotangent = np.asarray(normal(rng, z.shape) * clear).astype(jnp.promote_types(*dtypes))
        value, gradients = run(
            value_and_vjp(function),
            varied,
            cotangent,
            backend=backend,
            calls=int(z.size > 0),
            quickly=True,
        )
    assert value.dtype == cotangent.dtype
    assert_close(value, expected, "z", real)
    assert_gradients(gradients, gradients_for(wide(cotangent)), varied, real, 10.0)


def depthwise_arrays(rng, shape, window, dtype="float32", channel_axis=-1, has_bias=True):
    channels = shape[channel_axis]
    arrays = dict(x=normal(rng, shape, dtype), weights=normal(rng, (*window, 1, channels), dtype))
    return arrays | (dict(bias=normal(rng, channels, dtype)) if has_bias else {})


def compare_depthwise(backend, rng, arrays, wanted=None, dy=None, **options):
    """Compares the value and the wanted gradients, by default all, with the oracle's."""
    expected, gradients = oracle.depthwise_conv(**wide(arrays), **options)
    dy = normal(rng, expected.shape, arrays["x"].dtype, mean=0.5) if dy is None else dy
    varied = {name: arrays[name] for name in wanted or arrays}

    def both(arrays, varied, dy):
        function = functools.partial(jaxmps.depthwise_conv, **arrays, **options, backend=backend)
        return value_and_vjp(function)(varied, dy)

    is_double = any(array.dtype == "float64" for array in arrays.values())
    real = np.dtype("float64" if is_double else "float32")
    with precision_for(real):
        calls = 2 * bool(expected.size)
        y, found = run(both, arrays, varied, dy, backend=backend, calls=calls, quickly=True)
    assert y.dtype == arrays["x"].dtype
    assert_close(y, expected, "y", real)
    assert_gradients(found, gradients(wide(dy)), varied, real)


def check_depthwise(backend, shape, window, dtype="float32", **options):
    rng = np.random.default_rng(0)
    compare_depthwise(backend, rng, depthwise_arrays(rng, shape, window, dtype), **options)


def compare_resizing(backend, rng, name, x, dy=None, **options):
    """Compares a pool, `upsample` or `pad` with the oracle. Returns y, dx and dy."""
    with np.errstate(invalid="ignore"):
        expected, gradients = getattr(oracle, name)(wide(x), **options)
        dy = normal(rng, expected.shape, x.dtype, mean=0.5) if dy is None else dy
        expected_gradients = gradients(wide(dy))
    both = value_and_vjp(functools.partial(getattr(jaxmps, name), **options, backend=backend))
    real = np.dtype("float64" if x.dtype == "float64" else "float32")
    with precision_for(real):
        # On a GPU, XLA adds up the gradient of the reference's gather in any order.
        checks = dict(calls=2 * bool(expected.size and x.size), repeats=backend != "reference")
        y, found = run(both, dict(x=x), dy, backend=backend, quickly=True, **checks)
    assert y.dtype == x.dtype
    assert_close(y, expected, "y", real)
    assert_gradients(found, expected_gradients, dict(x=x), real)
    return y, found["x"], dy


def check_resizing(backend, name, shape, dtype="float32", **options):
    rng = np.random.default_rng(0)
    compare_resizing(backend, rng, name, normal(rng, shape, dtype), **options)
