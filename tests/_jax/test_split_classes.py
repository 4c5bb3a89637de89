"""Cross entropy and the head with their classes split, by a mesh or by `axis_name`."""

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, compile_for, custom_calls_in, normal, on, wide
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import collectives_in, make_mesh, put

import jaxmps

pytestmark = pytest.mark.slow

CLASSES = 32
CLASSES_LAST = P(None, "classes")
BY_NAME_OR_MESH = pytest.mark.parametrize("route", [True, AxisType.Explicit], ids=str)


@pytest.fixture(params=["cpu", "simulator", "reference"])
def backend(request):
    with on(request.param) as name:
        yield name


def passes(name, backend, route, arrays, fixed, specs, cotangents, shards=2, **options):
    """`route` is a type of mesh, or shard_map's `check_vma`."""
    is_mapped = isinstance(route, bool)
    mesh = make_mesh(AxisType.Auto if is_mapped else route, classes=shards)
    options |= dict(backend=backend, axis_name="classes" if is_mapped else None)

    def function(given):
        return jax.tree.leaves(getattr(jaxmps, name)(**given, **options))

    if is_mapped:
        in_specs = ({key: specs.get(key, P()) for key in arrays | fixed},)
        function = jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=P(), check_vma=route
        )

    def both(arrays):
        values, pullback = jax.vjp(lambda arrays: function(arrays | fixed), arrays)
        return values, pullback(cotangents)[0]

    arrays = {key: put(array, mesh, *specs.get(key, ())) for key, array in arrays.items()}
    compiled = compile_for(backend, both, arrays, quickly=True)
    assert bool(custom_calls_in(compiled.as_text())) == (backend != "reference")
    # Class weights that were given whole get a whole gradient.
    moved = [c for c in collectives_in(compiled.as_text()) if c.kind != "all-reduce"]
    assert all(c.size == CLASSES for c in moved), moved
    return compiled(arrays)


@pytest.mark.parametrize(
    ("name", "form", "route"),
    [
        ("cross_entropy", "indices", False),
        ("cross_entropy", "weighted", AxisType.Explicit),
        ("cross_entropy", "dense", True),
        ("cross_entropy", "dense", AxisType.Auto),
        ("linear_cross_entropy", "indices", True),
        ("linear_cross_entropy", "indices", AxisType.Auto),
        ("linear_cross_entropy", "weighted", False),
        ("linear_cross_entropy", "weighted", AxisType.Explicit),
    ],
    ids=str,
)
def test_against_the_oracle(backend, rng, name, form, route):
    specs = dict(logits=CLASSES_LAST, kernel=CLASSES_LAST, bias=P("classes"))
    shapes = dict(hidden=(6, 5), kernel=(5, CLASSES), bias=(CLASSES,))
    shapes = dict(logits=(6, CLASSES)) if name == "cross_entropy" else shapes
    arrays = {key: normal(rng, shape) for key, shape in shapes.items()}
    fixed = dict(labels=np.int32([0, 31, -100, 8, 16, 15]))
    options = dict(z_loss=0.05, soft_cap=3.0, ignore_index=-100)
    if form != "indices":
        arrays["weights"] = np.float32([1, 2, 1, 0, 0.5, 3])
        arrays["class_weights"] = np.float32(
            rng.uniform(0.5, 2, CLASSES) * (rng.random(CLASSES) < 0.8)
        )
        options |= dict(label_smoothing=0.1, reduction="sum_by_nonzero_weights")
    if form == "dense":
        arrays["labels"], fixed = np.float32(rng.random((6, CLASSES))), {}
        specs |= dict(labels=CLASSES_LAST, class_weights=P("classes"))
        options |= dict(ignore_index=None, reduction="none")
    *expected, gradients = getattr(oracle, name)(**wide(arrays), **fixed, **options)
    cotangents = [normal(rng, np.shape(value), mean=2) for value in expected]
    options |= dict(shards=4, return_logsumexp=True)
    values, found = passes(name, backend, route, arrays, fixed, specs, cotangents, **options)
    jax.tree.map(assert_close, values, expected)
    for key, gradient in found.items():
        assert_close(gradient, gradients(*wide(cotangents))[key], key)


@pytest.mark.parametrize("route", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_long_rows_take_the_fastest_kernels(backend, rng, route):
    logits, labels = normal(rng, (3, 1200), spread=3), np.int32([0, 599, 1199])
    terms, gradient = over_two_shards(backend, route, logits, labels)
    expected, _, gradients = oracle.cross_entropy(wide(logits), labels, reduction="none")
    assert_close(terms, expected)
    assert_close(gradient, gradients(np.ones(3))["logits"])


def over_two_shards(backend, route, logits, labels, **options):
    arrays, fixed = dict(logits=np.float32(logits)), dict(labels=np.int32(labels))
    specs, ones = dict(logits=CLASSES_LAST), [np.ones(len(labels), np.float32)]
    (terms,), found = passes(
        "cross_entropy", backend, route, arrays, fixed, specs, ones, reduction="none", **options
    )
    return np.asarray(terms), np.asarray(found["logits"])


@BY_NAME_OR_MESH
def test_smoothing_covers_every_shards_classes(backend, route):
    terms, gradient = over_two_shards(backend, route, [[0, 1, 2, 300]], [0], label_smoothing=0.2)
    assert_close(terms, [284.85])
    assert_close(gradient, [[-0.85, -0.05, -0.05, 0.95]])


@BY_NAME_OR_MESH
def test_hard_rows(backend, route):
    """Confident, huge, with a shard of padding, and with an index that no shard has."""
    logits = [[20, -np.inf, 0, -np.inf], [1e8] * 4, [0, 0, -np.inf, -np.inf], [0] * 4]
    terms, gradient = over_two_shards(backend, route, logits, [0, 3, 1, 4])
    small = np.exp(-20)
    np.testing.assert_allclose(terms, [small, np.log(4), np.log(2), np.nan], rtol=1e-5)
    expected = [[-small, 0, small, 0], [0.25, 0.25, 0.25, -0.75], [0.5, -0.5, 0, 0], [np.nan] * 4]
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_the_hidden_gradient_is_summed_over_shards(backend):
    arrays = dict(hidden=np.float32([[1]]), kernel=np.float32([[0, 1, 2, 3]]))
    fixed, specs = dict(labels=np.int32([0])), dict(kernel=CLASSES_LAST)
    _, found = passes("linear_cross_entropy", backend, True, arrays, fixed, specs, [np.float32(1)])
    assert_close(found["hidden"], [[2.492653]])


@BY_NAME_OR_MESH
def test_shards_that_tie_or_are_ruled_out(backend, route):
    """The largest logit is in both shards; or the label is in a shard of nothing but -inf."""
    logits, labels = np.float32([[2, 1, 0, 2], [2, 1, 0, 2], [1, 0, -np.inf, -np.inf]]), [1, 3, 2]
    terms, gradient = over_two_shards(backend, route, logits, labels)
    softmax = np.exp(wide(logits)) / np.exp(wide(logits)).sum(1, keepdims=True)
    assert_close(terms, [-np.log(softmax[0, 1]), -np.log(softmax[1, 3]), np.inf])
    assert_close(gradient[:2], (softmax - np.eye(4)[labels])[:2])


@pytest.mark.parametrize("logits", [[0.5, 1, -1, 2], [2, 1, 0, 2]], ids=["one top", "a tie"])
def test_second_derivatives_over_a_named_axis(x64, logits):
    def loss(x):
        own = lambda part: jaxmps.cross_entropy(part, 1, axis_name="shards")  # noqa: E731
        return jax.vmap(own, axis_name="shards")(x.reshape(2, 2))[0]

    softmax = np.exp(logits) / np.exp(logits).sum()
    with on("cpu"):
        found = jax.jit(jax.hessian(loss))(np.float64(logits))
    assert_close(found, np.diag(softmax) - np.outer(softmax, softmax))


@pytest.mark.parametrize("route", [True, False, AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_the_top_class_of_all_shards(backend, rng, name, route):
    # Few values make ties, within a shard and between shards.
    logits = np.float32(rng.integers(3, size=(8, CLASSES)))
    logits[0], logits[1, :20] = 1, -5
    arrays = dict(hidden=np.eye(8, dtype="f"), kernel=logits)
    if name == "cross_entropy":
        logits[2], logits[3, [9, 17, 30]], logits[4, 25] = -np.inf, [np.inf, np.nan, np.nan], np.inf
        arrays = dict(logits=logits)
    cotangents = [np.float32(1), np.zeros(8, jax.dtypes.float0)]
    specs, fixed = dict(logits=CLASSES_LAST, kernel=CLASSES_LAST), dict(labels=np.arange(8) * 4)
    options = dict(shards=4, return_argmax=True, soft_cap=0.01)
    (_, tops), _ = passes(name, backend, route, arrays, fixed, specs, cotangents, **options)
    np.testing.assert_array_equal(tops, logits.argmax(-1))
