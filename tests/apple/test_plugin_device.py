"""Calls that name no backend, on the real jax-mps if it is JAX's default device, or else its mock.

They check what `python -m jaxmps` does not: hard inputs, and whole training steps.
"""

import contextlib
import functools

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, normal, value_and_vjp, wide

import jaxmps
from apple import mock_plugin
from jaxmps._backends import choice
from jaxmps._selftest import steps

HARD_ROWS = [[10000, 10001, 10002, 10003], [1234.567], [1e18, -1e18, 5e17], [1e30, -1e20]]
HARD_ROWS += [[-1e37], [0, 1e-3]]


@pytest.fixture(autouse=True, scope="module")
def plugin():
    is_real = choice.expects_plugin()
    with contextlib.nullcontext() if is_real else mock_plugin.installed(has_call=False):
        yield


def test_the_plugins_norms_pass_their_check():
    assert choice.expects_plugin() and choice.why_no_plugin_norms() is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("centred", [True, False])
def test_hard_rows(rng, centred, dtype):
    x = np.array([np.resize(pattern, 512) for pattern in HARD_ROWS]).astype(dtype)
    dy, right = normal(rng, x.shape, dtype), oracle.RowNorm(wide(x), centred=centred)
    norm = jaxmps.layer_norm if centred else jaxmps.rms_norm
    y, gradients = jax.jit(value_and_vjp(norm))(dict(x=x), dy)
    assert_close(y, right.y)
    for found, wanted in zip(gradients["x"][:4], right.gradients(wide(dy))["x"], strict=False):
        assert_close(found, wanted, scale=0)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_hard_images(has_gradient):
    x = np.float32([[np.resize(pattern, 512) for pattern in HARD_ROWS]])
    norm = functools.partial(jaxmps.instance_norm, channel_axis=1)
    y = jax.vjp(norm, x)[0] if has_gradient else norm(x)
    assert_close(y, oracle.Norm(wide(x), groups=len(HARD_ROWS), channel_axis=1).y)


def test_a_16_bit_total_is_rounded_before_it_is_normalised(rng):
    x, branch = (normal(rng, (8, 256), "bfloat16") for _ in range(2))
    y, total = jax.jit(functools.partial(jaxmps.add_rms_norm, dtype="float32"))(x, branch)
    np.testing.assert_array_equal(total, x + branch)
    assert_close(y, oracle.RowNorm(wide(x + branch), centred=False).y)


@pytest.mark.parametrize("name", steps.MODELS)
def test_an_accelerated_step_agrees_with_the_original(name, monkeypatch):
    monkeypatch.setattr(steps, "_ROUNDS", 1)
    assert steps.compare(steps.MODELS[name], 2, jax.devices()[0], None).agrees
