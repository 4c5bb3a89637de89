"""Cross entropy and the head with `axis_name`, over which the classes are split."""

import functools
import re

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, compile_for, custom_calls_in, normal, on, wide
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxmps

CLASSES_LAST = P(None, "classes")


@pytest.fixture(params=["cpu", "simulator", "reference"])
def backend(request):
    with on(request.param) as name:
        yield name


def passes(name, backend, arrays, fixed, specs, cotangents, shards=2, check_vma=True, **options):
    function = functools.partial(getattr(jaxmps, name), **options, axis_name="classes")
    mapped = jax.shard_map(
        lambda given: jax.tree.leaves(function(**given, backend=backend)),
        mesh=Mesh(jax.devices("cpu")[:shards], "classes"),
        in_specs=({key: specs.get(key, P()) for key in arrays | fixed},),
        out_specs=P(),
        check_vma=check_vma,
    )

    def both(arrays):
        values, pullback = jax.vjp(lambda arrays: mapped(arrays | fixed), arrays)
        return values, pullback(cotangents)[0]

    compiled = compile_for(backend, both, arrays, quickly=True)
    assert bool(custom_calls_in(compiled.as_text())) == (backend != "reference")
    assert not re.findall("all-gather|all-to-all", compiled.as_text())
    return compiled(arrays)


@pytest.mark.parametrize(
    ("name", "form", "check_vma"),
    [
        ("cross_entropy", "indices", False),
        ("cross_entropy", "weighted", True),
        ("cross_entropy", "dense", True),
        ("linear_cross_entropy", "indices", True),
        ("linear_cross_entropy", "weighted", False),
    ],
)
def test_against_the_oracle(backend, rng, name, form, check_vma):
    specs = dict(logits=CLASSES_LAST, kernel=CLASSES_LAST, bias=P("classes"))
    shapes = dict(hidden=(6, 5), kernel=(5, 28), bias=(28,))
    shapes = dict(logits=(6, 28)) if name == "cross_entropy" else shapes
    arrays = {key: normal(rng, shape) for key, shape in shapes.items()}
    fixed = dict(labels=np.int32([0, 27, -100, 7, 14, 13]))
    options = dict(z_loss=0.05, soft_cap=3.0, ignore_index=-100)
    if form != "indices":
        arrays["weights"] = np.float32([1, 2, 1, 0, 0.5, 3])
        arrays["class_weights"] = np.float32(rng.uniform(0.5, 2, 28) * (rng.random(28) < 0.8))
        options |= dict(label_smoothing=0.1, reduction="sum_by_nonzero_weights")
    if form == "dense":
        arrays["labels"], fixed = np.float32(rng.random((6, 28))), {}
        specs |= dict(labels=CLASSES_LAST, class_weights=P("classes"))
        options |= dict(ignore_index=None, reduction="none")
    *expected, gradients = getattr(oracle, name)(**wide(arrays), **fixed, **options)
    cotangents = [normal(rng, np.shape(value), mean=2) for value in expected]
    values, found = passes(
        name,
        backend,
        arrays,
        fixed,
        specs,
        cotangents,
        4,
        check_vma,
        return_logsumexp=True,
        **options,
    )
    jax.tree.map(assert_close, values, expected)
    for key, gradient in found.items():
        assert_close(gradient, gradients(*wide(cotangents))[key], key)


def over_two_shards(backend, logits, labels, **options):
    arrays, fixed = dict(logits=np.float32(logits)), dict(labels=np.int32(labels))
    specs, ones = dict(logits=CLASSES_LAST), [np.ones(len(labels), np.float32)]
    (terms,), found = passes(
        "cross_entropy", backend, arrays, fixed, specs, ones, reduction="none", **options
    )
    return np.asarray(terms), np.asarray(found["logits"])


def test_smoothing_covers_every_shards_classes(backend):
    terms, gradient = over_two_shards(backend, [[0, 1, 2, 300]], [0], label_smoothing=0.2)
    assert_close(terms, [284.85])
    assert_close(gradient, [[-0.85, -0.05, -0.05, 0.95]])


def test_hard_rows(backend):
    """Confident, huge, with a shard of padding, and with an index that no shard has."""
    logits = [[20, -np.inf, 0, -np.inf], [1e8] * 4, [0, 0, -np.inf, -np.inf], [0] * 4]
    terms, gradient = over_two_shards(backend, logits, [0, 3, 1, 4])
    small = np.exp(-20)
    np.testing.assert_allclose(terms, [small, np.log(4), np.log(2), np.nan], rtol=1e-5)
    expected = [[-small, 0, small, 0], [0.25, 0.25, 0.25, -0.75], [0.5, -0.5, 0, 0], [np.nan] * 4]
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_the_hidden_gradient_is_summed_over_shards(backend):
    arrays = dict(hidden=np.float32([[1]]), kernel=np.float32([[0, 1, 2, 3]]))
    fixed, specs = dict(labels=np.int32([0])), dict(kernel=CLASSES_LAST)
    _, found = passes("linear_cross_entropy", backend, arrays, fixed, specs, [np.float32(1)])
    assert_close(found["hidden"], [[2.492653]])
