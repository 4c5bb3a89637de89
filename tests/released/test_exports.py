"""What a release exported gives the values and gradients that it gave then."""

import hashlib
import re
import zipfile

import harness
import jax
import numpy as np
import pytest
from apple.mock_metal.kernels import learn_host_sources
from jax import export
from processes import run_python

from jaxmps._runtime.encoding import FIRST_RELEASE
from jaxmps._runtime.native import extension
from released.programs import results
from released.releases import RELEASES, each_release

KERNELS_OF_99A3453 = {
    *("norm_measure", "norm_finish", "norm_apply", "norm_plane", "norm_backward"),
    *("norm_backward_finish", "norm_backward_pool", "norm_plane_backward"),
    *("loss_rows", "loss_positions", "loss_rows_backward", "loss_positions_backward"),
    *("elementwise", "sum_partials", "fill"),
}


def exports_of(release):
    with zipfile.ZipFile(release / "exports.zip") as archive:
        return {tuple(name.split("/")): archive.read(name) for name in archive.namelist()}


EXPORTS = [
    pytest.param(release, backend, name, data, id=f"{release.name}-{backend}-{name}")
    for release in RELEASES
    for (backend, name), data in exports_of(release).items()
]


def text_of(data):
    loaded = export.deserialize(bytearray(data))
    return loaded.mlir_module() + loaded.vjp().mlir_module()


def check_export(release, backend, name, data):
    loaded = export.deserialize(bytearray(data))
    dtype = loaded.in_avals[0].dtype
    with np.load(release / "exports.npz") as arrays:
        arguments, expected, (cotangent,) = (
            [arrays[key] for key in arrays if key.startswith(f"{name}/{role}")]
            for role in ("argument", "result", "cotangent")
        )
    with harness.on(backend), harness.precision_for(dtype):
        actual = harness.run(
            lambda *arguments: results(loaded.call, arguments, cotangent),
            *(argument.astype(dtype) for argument in arguments),
            backend=backend,
        )
    for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
        if one.dtype.kind == "i":
            np.testing.assert_array_equal(one, other)
        else:
            harness.assert_close(one, other, f"result {index}")


@pytest.mark.parametrize(("release", "backend", "name", "data"), EXPORTS)
def test_values_and_gradients(release, backend, name, data):
    if backend not in harness.BACKENDS:
        pytest.skip(f"this machine has no {backend} backend")
    if backend == "metal" and release.name == "99a3453" and "loss_" in text_of(data):
        pytest.skip("Apple's compiler refused these kernels, so no Mac has exported them")
    if backend == "metal":
        learn_host_sources(text_of(exports_of(release)["cpu", name]))
    check_export(release, backend, name, data)


def test_the_first_releases_kernels_are_never_edited():
    digest = hashlib.sha256(FIRST_RELEASE.read_bytes()).hexdigest()
    assert digest == "1c03fc5aa96b53561f80d675776d37d623509d96b1ebf5b766c6364903a7e59a"


def test_a_cpu_export_says_that_it_needs_a_compiler(tmp_path):
    (tmp_path / "export").write_bytes(exports_of(RELEASES[0])["cpu", "huber"])
    code = """
        import pathlib, sys
        import jax, jaxmps, numpy as np

        loaded = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        try:
            jax.block_until_ready(loaded.call(*np.ones((2, 6, 8), np.float32)))
        except Exception as error:
            print(error)
    """
    machine = dict(JAX_PLATFORMS="cpu", JAXMPS_CACHE_DIR=str(tmp_path), CXX="mislaid")
    message = run_python(code, tmp_path / "export", **machine)
    assert "another version of jaxmps exported for the CPU needs a C++ compiler" in message


def test_python_can_exit_before_an_export_has_run(tmp_path):
    (tmp_path / "export").write_bytes(exports_of(RELEASES[0])["cpu", "huber"])
    code = """
        import pathlib, sys
        import jax, jaxmps, numpy as np

        loaded = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        # The product makes JAX run the call on another thread, and late.
        step = jax.jit(lambda m, x: loaded.call(x + (m @ m).sum(), x))
        print(step(np.ones((1000, 1000), np.float32), np.ones((6, 8), np.float32)).dtype)
    """
    assert run_python(code, tmp_path / "export", JAX_PLATFORMS="cpu") == "float32\n"


@pytest.mark.parametrize("backend", ["cpu", "cuda", "metal"])
def test_the_exports_launch_every_kernel(backend):
    (release,) = [release for release in RELEASES if release.name == "99a3453"]
    texts = [text_of(data) for key, data in exports_of(release).items() if key[0] == backend]
    assert set(harness.kernels_in("".join(texts))) >= KERNELS_OF_99A3453


@each_release
def test_no_fixture_holds_a_path(release):
    pickles = [path.read_bytes() for path in release.glob("*.pickle")]
    for data in [*exports_of(release).values(), *pickles]:
        assert not re.search(rb"\.py\b|site-packages", data)


def test_moments_keep_their_type():
    data = exports_of(RELEASES[0])["cpu", "batch_norm"]
    structure = export.deserialize(bytearray(data)).out_tree
    _, moments = jax.tree.unflatten(structure, range(4))
    assert (type(moments).__name__, moments.variance) == ("Moments", 2)


@each_release
def test_an_old_cuda_kernel_lets_no_successor_start_early(release):
    plans = harness.plans_in(text_of(exports_of(release)["cuda", "batch_norm"]))
    texts = [text for plan in plans for text in extension.program_texts("cuda", plan)]
    assert texts and not any("launch_dependents" in text for text in texts)
