"""Data as users hold it gives what clean data does, or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import SOFTMAX
from harness import assert_close, normal

import jaxmps


class Tensor:
    """Like PyTorch's: no NumPy array, but it lends its memory to one."""

    def __init__(self, values):
        self.values = np.asarray(values)

    def __array__(self, dtype=None, copy=None):
        return self.values if dtype is None else self.values.astype(dtype)


def big_endian(values):
    values = np.asarray(values)
    return values.astype(values.dtype.newbyteorder(">"))


HOLDERS = [np.asarray, Tensor, big_endian, lambda values: np.asarray(values).tolist()]
each_holder = pytest.mark.parametrize("hold", HOLDERS, ids=["NumPy", "tensor", "big", "list"])


@each_holder
def test_wide_integers_keep_their_value(backend, hold):
    wide, options = hold([[2**33], [0]]), dict(backend=backend)
    error = jaxmps.loss(np.zeros((2, 1)), wide, kind="mean_absolute_error", **options)
    weighted = jaxmps.loss(np.ones((2, 1)), 0, weights=wide, kind="mean_absolute_error", **options)
    assert error == weighted == jaxmps.batch_norm(wide, **options)[1].mean == 2.0**32
    assert jaxmps.add(wide, 0.0, **options)[0] == 2.0**33


@pytest.mark.parametrize("value", [np.int64(2**33), np.uint64(2**33), 2**33], ids=type)
def test_wide_scalars_keep_their_value(backend, value):
    assert jaxmps.loss(0.0, value, kind="mean_absolute_error", backend=backend) == 2.0**33
    assert jaxmps.multiply(jnp.bfloat16(1), value, backend=backend) == jnp.bfloat16(2.0**33)


@each_holder
def test_a_wide_index_does_not_wrap_onto_a_class(backend, hold):
    labels = hold([2**32 + 2, 2, 2 - 2**32])
    value = jaxmps.loss(np.zeros((3, 4)), labels, kind=SOFTMAX, reduction="none", backend=backend)
    assert_close(value, [np.nan, np.log(4), np.nan])


@each_holder
def test_every_argument_takes_it(backend, hold, rng):
    x, t, gamma, mask = normal(rng, (4, 3)), normal(rng, (4, 3)), normal(rng, 3), rng.random(3) < 2

    def results(hold):
        options = dict(backend=backend)
        return [
            jaxmps.loss(hold(x), hold(t), weights=hold(gamma), kind="huber", **options),
            jaxmps.batch_norm(hold(x), hold(gamma), residual=hold(t), mask=hold(mask), **options),
            jaxmps.divide(hold(x), hold(gamma), **options),
            jaxmps.add_rms_norm(hold(x), hold(t), hold(gamma), mask=hold(mask), **options),
            jaxmps.linear_cross_entropy(
                *map(hold, (x.T, t, np.int64([2, 0, 1]))), class_weights=hold(gamma), **options
            ),
        ]

    jax.tree.map(np.testing.assert_array_equal, results(hold), results(jnp.asarray))


def test_a_list_may_hold_tracers():
    gradient = jax.grad(lambda a: jaxmps.multiply([a, 2.0], [3, 4]).sum())(1.0)
    assert gradient == 3


def test_the_caller_may_reuse_its_memory_at_once():
    """JAX borrows memory that is aligned to 64 bytes, and reads it when its turn comes."""
    memory = np.ones(4096 + 16, np.float32)
    labels = memory[-memory.ctypes.data % 64 // 4 :][:4096]
    busy = jax.jit(lambda a: jnp.linalg.matrix_power(a, 64)[0, 0] + jnp.zeros(4096))
    for _ in range(2):  # the first time, compiling gives JAX time to finish
        labels[:] = 1
        predictions = busy(np.zeros((400, 400), np.float32))
        value = jaxmps.loss(predictions, Tensor(labels), kind="mean_absolute_error")
        labels[:] = 0
        assert value == 1


class NeedsGradient:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad")


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (NeedsGradient(), "requires grad"),
        (np.ma.masked_invalid([1, np.nan]), "mask would be lost"),
        ([np.int64(2**33), jnp.int32(1)], "beyond 32 bits"),
        ([1, None], "other than numbers"),
        ([1, 2**70], "at most 64 bits"),
        ([1, [2, 3]], "inhomogeneous"),
        (["1", "2"], "other than numbers"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(labels, cause):
    with pytest.raises(TypeError, match=f"jaxmps.loss: labels must be .*{cause}"):
        jaxmps.loss([0.0, 0.0], labels, kind="huber")


def test_a_setting_too_large_for_a_float():
    with pytest.raises(ValueError, match="bias is too large"):
        jaxmps.add(1, 1, bias=10**400)


@each_holder
def test_a_users_kernel_refuses_integers_that_would_wrap(hold):
    kernel = jaxmps.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    size = dict(output_shapes=[(1,)], output_dtypes=["int32"], grid=(1, 1, 1))
    with pytest.raises(ValueError, match="input 'x' holds values beyond int32"):
        kernel(inputs=[hold([2**32 + 2])], **size, threadgroup=(1, 1, 1))
