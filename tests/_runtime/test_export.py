"""jax.export, by the recipe in docs/sharding.md."""

import functools

import jax
import numpy as np
import oracle
import pytest
from apple.mock_metal import installed
from cases import depthwise_arrays
from harness import assert_close, kernels_in, normal, on, run, wide
from jax import export
from processes import run_python
from subjects import BATCH, SUBJECTS

import jaxmps
from jaxmps._msl.installed import SOURCES
from jaxmps._ops.catalog import CATALOG
from jaxmps._runtime import encoding

CHECKS = [export.DisabledSafetyCheck.custom_call(f"jaxmps_{name}") for name in jaxmps.backends()]


def with_any_batch(tree):
    (batch,) = export.symbolic_shape("batch")
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([batch if n == BATCH else n for n in a.shape], a.dtype), tree
    )


@pytest.mark.parametrize(
    "name", ["batch_norm", "group_norm", "class_indices", "divide", "add_layer_norm", "head"]
)
def test_gradients_with_a_symbolic_batch(native_backend, rng, name):
    subject = SUBJECTS[name]
    arrays = subject.arrays(rng)
    function = jax.jit(lambda arrays, fixed: subject(arrays | fixed, backend=native_backend))
    platforms = ["cuda" if native_backend == "cuda" else "cpu"]
    exported = export.export(function, platforms=platforms, disabled_checks=CHECKS)(
        *with_any_batch((arrays, subject.fixed))
    )
    assert kernels_in(exported.mlir_module()) and kernels_in(exported.vjp().mlir_module())

    @jax.jit
    def both(arrays, cotangent):
        value, pullback = jax.vjp(lambda arrays: exported.call(arrays, subject.fixed), arrays)
        return value, pullback(cotangent)[0]

    cotangent = subject.cotangent(rng, arrays)
    subject.check(both(arrays, cotangent), arrays, cotangent)


def test_loading_in_a_new_process(tmp_path, rng):
    """A reference export needs no jaxmps; one with kernels needs only the import."""
    pytest.importorskip("flatbuffers")
    x = normal(rng, (7, 5, 8))
    np.save(tmp_path / "x.npy", x)
    for backend, checks in [("reference", []), ("cpu", CHECKS)]:
        function = jax.jit(lambda x, backend=backend: jaxmps.batch_norm(x, backend=backend)[0])
        exporter = export.export(function, platforms=["cpu"], disabled_checks=checks)
        exported = exporter(with_any_batch(np.zeros((BATCH, 5, 8), np.float32)))
        (tmp_path / backend).write_bytes(exported.serialize())
    code = """
        import pathlib, sys
        import jax, numpy as np

        def call(name):
            path = pathlib.Path(sys.argv[1], name)
            loaded = jax.export.deserialize(bytearray(path.read_bytes()))
            np.save(path, loaded.call(np.load(path.with_name("x.npy"))))

        call("reference")
        assert "jaxmps" not in sys.modules
        import jaxmps
        call("cpu")
    """
    run_python(code, tmp_path, JAX_PLATFORMS="cpu")
    for backend in "reference", "cpu":
        assert_close(np.load(tmp_path / f"{backend}.npy"), oracle.Norm(wide(x)).y)


def test_an_export_runs_after_the_kernels_have_changed(kernel_backend, rng, monkeypatch):
    if kernel_backend == "metal" and installed():
        # The mock runs the simulator's build of a kernel, which a Metal export does not carry.
        test_an_export_runs_after_the_kernels_have_changed("simulator", rng, monkeypatch)
    subject = SUBJECTS["divide"]
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    function = jax.jit(functools.partial(subject.value_and_gradients, backend=kernel_backend))
    platforms = ["cuda" if kernel_backend == "cuda" else "cpu"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("jaxmps._backends.ffi.compile_plan", lambda plan: None)
        for source in SOURCES:
            earlier_release.setattr(source, "id", f"{source.name}-earlier")
        jax.clear_caches()
        encoding._compressed.cache_clear()
        saved = export.export(function, platforms=platforms, disabled_checks=CHECKS)(
            arrays, cotangent
        ).serialize()
    jax.clear_caches()
    encoding._compressed.cache_clear()
    loaded = export.deserialize(saved)
    assert " launch elementwise-earlier " in loaded.mlir_module()
    subject.check(run(loaded.call, arrays, cotangent, backend=kernel_backend), arrays, cotangent)
    # Only exports pay for the texts.
    assert " text " not in function.lower(arrays, cotangent).as_text()


@pytest.mark.parametrize("function", [jaxmps.batch_norm, jaxmps.instance_norm])
def test_other_symbolic_sizes_need_the_reference(function):
    x = jax.ShapeDtypeStruct(export.symbolic_shape("2, height, 3"), np.float32)

    def exported(backend):
        named = jax.jit(functools.partial(function, backend=backend))
        return export.export(named, platforms=["cpu"], disabled_checks=CHECKS)(x)

    with pytest.raises(ValueError, match=r"only the batch axis.*got height"):
        exported("cpu")
    assert exported("reference").out_avals[0].shape == x.shape


def test_moments_can_be_serialised():
    pytest.importorskip("flatbuffers")
    exported = export.export(jax.jit(functools.partial(jaxmps.batch_norm, backend="reference")))
    x = np.float32([[1], [3]])
    _, moments = export.deserialize(exported(x).serialize()).call(x)
    assert isinstance(moments, jaxmps.Moments) and jax.device_get(moments) == (2, 1, 2)


@pytest.mark.parametrize(("name", "shape"), [("cpu", "b, 9, 8, 4"), ("reference", "b, h, w, 4")])
def test_a_strided_convolution_with_symbolic_sizes(rng, name, shape):
    x, weights, bias = depthwise_arrays(rng, (3, 9, 8, 4), (3, 3)).values()
    function = jax.jit(lambda x: jaxmps.depthwise_conv(x, weights, bias, strides=2, backend=name))
    with on("cpu"):
        images = jax.ShapeDtypeStruct(export.symbolic_shape(shape), x.dtype)
        exported = export.export(function, platforms=["cpu"], disabled_checks=CHECKS)(images)
        y, pullback = jax.vjp(exported.call, x)
        (dx,) = pullback(y)
    expected, gradients = oracle.depthwise_conv(*wide([x, weights, bias]), strides=2)
    assert_close(y, expected)
    assert_close(dx, gradients(expected)["x"])


@pytest.mark.parametrize(
    ("backend_name", "shape"), [("cpu", "b, 9, 8, 4"), ("reference", "b, h + 4, w + 4, 4")]
)
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "upsample", "pad"])
def test_image_layers_with_symbolic_sizes(rng, backend_name, shape, name):
    (entry,), x = (entry for entry in CATALOG if entry.name == name), normal(rng, (3, 9, 8, 4))

    @jax.jit
    def both(x):
        y, pullback = jax.vjp(lambda x: entry(backend_name, x=x), x)
        return y, *pullback(y)

    with on("cpu"):
        images = jax.ShapeDtypeStruct(export.symbolic_shape(shape), x.dtype)
        y, dx = export.export(both, platforms=["cpu"], disabled_checks=CHECKS)(images).call(x)
    expected, gradients = getattr(oracle, name)(wide(x), **entry.options)
    assert_close(y, expected)
    assert_close(dx, gradients(expected)["x"])
