"""Runs the real host code against the mock of Metal."""

import concurrent.futures
import os
import warnings
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from _backends import test_aliasing
from _ops import test_sharing
from cases import check_arithmetic, check_norm
from harness import assert_close, normal
from subjects import SUBJECTS

import jaxmps
from apple.msl_check import check_msl
from apple.representative import CASES, check_remaining_kernels
from jaxmps._msl.installed import DIRECTORY, SOURCE_OF_KERNEL
from jaxmps._runtime.native import extension

add = partial(jaxmps.add, backend="metal")


def assert_works(size=8):
    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(add(x, x), 2 * x)


def test_a_kernel_with_no_case_here_is_run_all_the_same(mock_metal):
    mock_metal.kernels_run.update(SOURCE_OF_KERNEL.keys() - {"norm_backward_pool"})
    check_remaining_kernels("metal", mock_metal.kernels_run)
    assert mock_metal.messages["commit"] == 2


@pytest.mark.parametrize("path", ["wrapped", "copied"])
def test_shared_and_aliased_buffers(mock_metal, rng, path):
    mock_metal.wraps = path == "wrapped"
    test_sharing.test_values_and_gradients("metal", rng, "group norm", "all but the first")
    test_aliasing.test_each_item_gets_its_own_copy_to_overwrite("metal", rng)


@pytest.mark.parametrize("path", ["wrapped", "copied"])
def test_every_kernel_agrees_with_the_oracle(mock_metal, path):
    mock_metal.wraps = path == "wrapped"
    for check in CASES:
        check("metal")
    check_remaining_kernels("metal", mock_metal.kernels_run)
    copies = mock_metal.messages["newBufferWithLength:options:"] - 1
    assert (bool(mock_metal.wrapped), bool(copies)) == (mock_metal.wraps, not mock_metal.wraps)


def test_the_text_that_reaches_metal_is_msl(mock_metal):
    mock_metal.compile_error = lambda text: "\n".join(check_msl(text))
    check_arithmetic("metal", "multiply", ((5, 8), (8,)))
    assert mock_metal.texts and all(
        "#pragma METAL fp contract(off)\n" in t for t in mock_metal.texts
    )


def test_one_command_buffer_a_call_and_one_compile_a_kernel(mock_metal, rng):
    for shape in [(2, 64, 8), (2, 64, 8), (3, 64, 8)]:
        jax.block_until_ready(jaxmps.instance_norm(normal(rng, shape), backend="metal"))
    assert mock_metal.messages["commandBuffer"] == mock_metal.messages["commit"] == 3
    assert mock_metal.messages["dispatchThreadgroups:threadsPerThreadgroup:"] > 3
    assert len(mock_metal.texts) == len(set(mock_metal.texts)) == len(mock_metal.kernels_run)


def test_batch_norm_waits_once_in_each_pass(mock_metal, rng):
    subject = SUBJECTS["batch_norm"]
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    both = jax.jit(partial(subject.value_and_gradients, backend="metal"))
    subject.check(both(arrays, cotangent), arrays, cotangent)
    assert mock_metal.messages["waitUntilCompleted"] == 2


@pytest.mark.parametrize(
    ("macos", "language"),
    [(14, 0x30001), (15, 0x30002), (16, 0x40000), (26, 0x40000), (27, 0x40001)],
)
def test_users_kernels_get_the_newest_language_and_ours_the_oldest(mock_metal, macos, language):
    mock_metal.macos = macos
    assert_works()
    kernel = jaxmps.metal_kernel("one", [], ["y"], "y[0] = 1;")
    size = dict(output_shapes=[(1,)], grid=(1, 1, 1), threadgroup=(1, 1, 1))
    assert kernel(inputs=[], output_dtypes=["int32"], backend="metal", **size)[0] == 1
    assert mock_metal.languages == [0x30001, language]


def test_an_older_macos_is_named(mock_metal):
    mock_metal.macos = 13
    with pytest.raises(ValueError, match="need macOS 14 or later"):
        assert_works()


@pytest.mark.parametrize("page", [4096, 16384])
def test_arrays_are_used_where_they_lie(mock_metal, page):
    mock_metal.page_size = page
    x = jax.device_put(np.arange(30001, dtype=np.float32))
    y = jax.jit(add)(x, x).block_until_ready()
    for array in (x, y):
        start = array.unsafe_buffer_pointer()
        assert any(a <= start and start + array.nbytes <= a + n for a, n in mock_metal.wrapped)
    np.testing.assert_array_equal(y, 2 * np.asarray(x))


def test_a_buffer_that_fits_only_without_its_pages_is_copied(mock_metal):
    mock_metal.max_buffer_length = 8192
    assert_works(2048)
    assert not mock_metal.wrapped


def test_mapped_calls_are_one_dispatch(mock_metal, rng):
    x, y = normal(rng, (5, 7)), normal(rng, (5, 7))
    np.testing.assert_array_equal(jax.vmap(add)(x, y), x + y)
    assert mock_metal.messages["dispatchThreadgroups:threadsPerThreadgroup:"] == 1


def test_nothing_to_do_does_not_touch_the_gpu(mock_metal):
    empty = np.zeros((0, 3), np.float32)
    assert jax.vmap(add)(empty, empty).shape == (0, 3)
    check_norm("metal", "batch", (0, 3))
    assert mock_metal.messages["commandBuffer"] == 0


def test_several_threads(mock_metal, rng):
    x = normal(rng, (4, 40, 8))
    function = jax.jit(lambda x: jaxmps.batch_norm(x, epsilon=0.01, backend="metal")[0])
    programs = [function.lower(jax.device_put(x[0], d)).compile() for d in jax.devices("cpu")]
    # Forgetting the pipelines makes the threads race to open the GPU and to compile.
    extension.substitute_metal_frameworks(mock_metal.library)
    mock_metal.texts.clear()

    def work(i):
        placed = jax.device_put(x[i], jax.devices("cpu")[i])
        return [np.asarray(programs[i](placed)) for _ in range(5)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for own, repeats in zip(x, results, strict=True):
        expected = oracle.Norm(np.float64(own), np.ones(8), np.zeros(8), epsilon=0.01).y
        for y in repeats:
            assert_close(y, expected)
    assert len(mock_metal.texts) == len(set(mock_metal.texts))


def test_a_mac_without_a_device_list_still_has_its_default_device(mock_metal):
    mock_metal.lists_device = False
    assert_works()


def test_no_device(mock_metal):
    mock_metal.lists_device = mock_metal.has_default_device = False
    assert "metal" not in jaxmps.backends()
    with pytest.raises(ValueError, match="backend 'metal' cannot run: Metal finds no GPU"):
        assert_works()
    mock_metal.lists_device = True
    assert "metal" in jaxmps.backends()
    assert_works()


def test_float64_is_refused(mock_metal, x64):
    with pytest.raises(ValueError, match="Apple GPUs have no float64"):
        add(np.ones(3), np.ones(3))


def test_compile_error(mock_metal):
    mock_metal.compile_error = lambda text: "program_source:1:1: error: no such thing"
    with pytest.raises(RuntimeError, match=r"cannot compile elementwise: .* no such thing"):
        assert_works()
    mock_metal.compile_error = None
    assert_works()


@pytest.mark.parametrize("path", ["wrapped", "copied"])
def test_gpu_error(mock_metal, path):
    mock_metal.wraps, mock_metal.gpu_error = path == "wrapped", "Caused GPU Timeout Error"
    with pytest.raises(RuntimeError, match=r"GPU failed .* elementwise: Caused GPU Timeout Error"):
        assert_works()
    mock_metal.gpu_error = None
    assert_works()


def test_a_buffer_beyond_the_limit(mock_metal):
    mock_metal.max_buffer_length = 1 << 15
    with pytest.raises(RuntimeError, match=r"has 32772 bytes, .* holds at most 32768"):
        assert_works(8193)
    assert_works(8192)


@pytest.mark.parametrize(
    ("limit", "value", "complaint"),
    [
        ("max_threads", 64, "needs 256 threads per threadgroup, but Mock GPU allows it 64"),
        ("static_memory", 32768, "bytes of threadgroup memory, but Mock GPU allows it 32768"),
    ],
)
def test_a_launch_beyond_a_limit(mock_metal, limit, value, complaint):
    setattr(mock_metal, limit, value)
    with pytest.raises(RuntimeError, match=complaint):
        assert_works(1 << 16)
    assert mock_metal.messages["commandBuffer"] == 0


@pytest.mark.parametrize(
    ("selector", "complaint"),
    [
        ("newCommandQueue", "cannot make a command queue"),
        ("newBufferWithLength:options:", "out of memory: it cannot allocate 4096 bytes"),
        ("contents", "out of memory"),
        ("alloc", "cannot make compile options"),
        ("stringWithCString:encoding:", "not valid UTF-8"),
        ("newLibraryWithSource:options:error:", "cannot compile elementwise: Metal gave no reason"),
        ("newFunctionWithName:", "finds no kernel elementwise"),
        ("newComputePipelineStateWithFunction:error:", "cannot make a pipeline of elementwise"),
        ("commandBuffer", "cannot make a command buffer"),
        ("computeCommandEncoder", "cannot make a command encoder"),
    ],
)
def test_nil(mock_metal, selector, complaint):
    mock_metal.nil_from.add(selector)
    with pytest.raises((RuntimeError, ValueError), match=complaint):
        assert_works()
    mock_metal.nil_from.clear()
    assert_works()


def test_no_memory_for_a_copy(mock_metal):
    assert_works()
    mock_metal.wraps, mock_metal.nil_from = False, {"newBufferWithLength:options:"}
    with pytest.raises(
        (RuntimeError, ValueError), match="cannot allocate 32 bytes for a copy of '"
    ):
        assert_works()
    mock_metal.nil_from.clear()
    assert_works()


def test_a_missing_framework_is_named(mock_metal):
    extension.substitute_metal_frameworks("/nowhere/Metal")
    with pytest.raises(ValueError, match="cannot run: /nowhere/Metal"):
        assert_works()


def test_a_forked_process_is_refused(mock_metal):
    assert_works()
    with warnings.catch_warnings(action="ignore"):  # JAX warns of any fork
        child = os.fork()
    if child == 0:
        try:
            extension.open_metal_gpu()
        except RuntimeError as error:
            os._exit(0 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_mock_is_not_installed():
    assert not [path for path in DIRECTORY.rglob("*") if "mock_metal" in path.name]
