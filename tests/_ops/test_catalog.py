"""The catalogue has every operation, and each of its entries agrees with an oracle."""

import inspect

import jax
import numpy as np
import pytest
from harness import DTYPES, assert_close, assert_gradients, normal, precision_for, run
from subjects import ORACLES, subject_of

import jaxmps
from jaxmps._jax.operation import Operation
from jaxmps._ops.catalog import CATALOG

each_entry = pytest.mark.parametrize("entry", CATALOG, ids=lambda entry: entry.name)

# Nothing fills a whole pack in the first, and in the second every axis has wide loads.
SIZES = dict(b=3, l=5, w=7, c=6, d=37, v=11), dict(b=2, l=8, w=16, c=32, d=512, v=256)


def functions_missing_from(entries):
    public = {name: getattr(jaxmps, name) for name in jaxmps.__all__}
    operations = {
        name
        for name, function in public.items()
        if inspect.isfunction(function) and "backend" in inspect.signature(function).parameters
    }
    return operations - {entry.function.__name__ for entry in entries}


def test_every_public_operation_is_listed():
    assert functions_missing_from(CATALOG) == set()
    assert functions_missing_from(CATALOG[1:]) == {CATALOG[0].name}


def subclasses_of(cls):
    return [each for own in cls.__subclasses__() for each in (own, *subclasses_of(own))]


def test_every_file_that_defines_an_operation_is_reached():
    reached = set()
    for entry in CATALOG:
        types = {k: jax.ShapeDtypeStruct(s, "float32") for k, s in entry.shapes(SIZES[1]).items()}
        text = str(jax.make_jaxpr(entry)(**types, **entry.indices(SIZES[1])))
        reached |= {cls for cls in subclasses_of(Operation) if f"={cls.__name__}(" in text}
    # A file may also have operations for the steps or the variants of a listed one.
    helpers = {"jaxmps._ops.norm.moments", "jaxmps._ops.image_operation"}
    defined = {cls.__module__ for cls in subclasses_of(Operation)}
    assert {cls.__module__ for cls in reached} == defined - helpers


def test_every_entry_has_an_oracle():
    assert ORACLES.keys() == {entry.name for entry in CATALOG}


@each_entry
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_the_oracle(backend, rng, entry, dtype):
    subject = subject_of(entry, SIZES[dtype in ("bfloat16", "float64")])
    if entry.name == "linear_cross_entropy" and "16" in dtype:
        pytest.skip("the head rounds its logits and their gradient, which test_head.py allows for")
    with precision_for(dtype):
        arrays = subject.arrays(rng, jax.numpy.dtype(dtype))
        if "branch" in arrays:
            # The norm sees the total as rounded to its type, so make that exact.
            arrays |= {name: np.round(arrays[name] * 16) / 16 for name in ("x", "branch")}
            arrays = jax.tree.map(lambda x: x.astype(dtype), arrays)
        result = jax.eval_shape(subject, arrays)
        cotangent = normal(rng, result.shape, result.dtype, mean=0.5)
        value, gradients = run(
            lambda *a: subject.value_and_gradients(*a, backend=backend),
            arrays,
            cotangent,
            backend=backend,
            quickly=True,
        )
    real = np.dtype("float64" if dtype == "float64" else "float32")
    assert_close(value, subject.value(arrays), real=real)
    assert_gradients(gradients, subject.gradients(arrays, cotangent), arrays, real)
