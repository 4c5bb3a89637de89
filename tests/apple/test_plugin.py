"""The mps backend, and the choice of it, through the mock of jax-mps."""

import contextlib
import functools
import importlib.metadata
import re
import runpy
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from _user_kernels.kernels import CASES as USER_KERNELS
from accelerated import assert_unchanged, outcomes
from cases import SOFTMAX, check_loss, check_norm
from harness import assert_close, normal, value_and_vjp, wide

import jaxmps
from apple import mock_plugin, representative
from jaxmps._backends import choice
from jaxmps._selftest import cases

LayerNorm = functools.partial(oracle.RowNorm, centred=True)
OWN_NORMS = {f"mps.{norm}_norm{way}" for norm in ("layer", "rms") for way in ("", "_bwd")}


@pytest.fixture
def install():
    with contextlib.ExitStack() as stack, jax.default_device(jax.devices("cpu")[0]):
        yield lambda **behaviour: stack.enter_context(mock_plugin.installed(**behaviour))


def test_every_kernel_gives_right_results(install):
    plugin = install()
    for case in representative.CASES:
        case("mps")
    representative.check_remaining_kernels("mps", plugin.ran)


@pytest.mark.parametrize(
    "case",
    [
        functools.partial(
            check_norm,
            norm="inference",
            shape=(4, 6, 16),
            x_dtype="bfloat16",
            mask_shape=(4, 6, 16),
        ),
        functools.partial(check_loss, kind=SOFTMAX, shape=(300, 8), indices=True),
    ],
    ids=["packs and channels", "staged rows"],
)
def test_the_calls_own_text_reads_unaligned_inputs(install, case, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "c++ -fsanitize=alignment -fsanitize-undefined-trap-on-error")
    monkeypatch.setenv("JAXMPS_CACHE_DIR", str(tmp_path))
    install(compiles=True)
    case("mps")


def what_runs(plugin, rng, function=jaxmps.layer_norm, expected=LayerNorm, **shapes):
    """Makes a call that names no backend, checks its results, and returns what ran."""
    shapes = dict(x=(5, 3, 24), gamma=(24,), beta=(24,)) | shapes
    arrays = {name: normal(rng, shape) for name, shape in shapes.items() if shape}
    dy, right = normal(rng, shapes["x"]), expected(**wide(arrays))
    jax.jit(value_and_vjp(function)).lower(arrays, dy)  # so that the first-use checks are over
    plugin.ran.clear()
    y, gradients = jax.jit(value_and_vjp(lambda **arrays: function(**arrays)))(arrays, dy)
    assert_close(y, right.y)
    for name, gradient in gradients.items():
        assert_close(gradient, right.gradients(wide(dy))[name], name)
    return plugin.ran & OWN_NORMS if plugin.ran <= OWN_NORMS else "kernels"


def batch_norm(**arrays):
    return jaxmps.batch_norm(**arrays)[0]


def test_a_plugin_with_the_call_gets_kernels(install, rng):
    plugin = install()
    assert what_runs(plugin, rng) == "kernels"
    assert what_runs(plugin, rng, batch_norm, oracle.Norm) == "kernels"
    assert "mps" in jaxmps.backends()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("behaviour", "own_norms"),
    [
        (dict(has_call=False), {"mps.layer_norm", "mps.layer_norm_bwd"}),
        (dict(miscomputes="^loss_rows"), {"mps.layer_norm", "mps.layer_norm_bwd"}),
        (dict(fails=""), set()),
        (dict(miscomputes=""), set()),
    ],
    ids=["lacks the call", "one kernel is wrong", "all calls fail", "all calls are wrong"],
)
def test_any_other_gets_plain_jax_and_no_warning(install, rng, behaviour, own_norms):
    plugin = install(**behaviour)
    assert what_runs(plugin, rng) == own_norms
    assert what_runs(plugin, rng, batch_norm, oracle.Norm) == set()


@pytest.mark.parametrize("centred", [True, False])
def test_the_plugins_norms_take_any_parameters_and_activation(install, rng, centred):
    plugin, options = install(has_call=False), dict(activation="silu", epsilon=0.1)
    function = functools.partial(jaxmps.layer_norm if centred else jaxmps.rms_norm, **options)
    expected = functools.partial(oracle.RowNorm, centred=centred, **options)
    for gamma, beta in [((24,), (24,)), (None, None), ((5, 1, 24), (24,)), ((24,), (3, 24))]:
        assert len(what_runs(plugin, rng, function, expected, gamma=gamma, beta=beta)) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_channels_first_images_use_the_plugins_norm_without_a_gradient(install, rng, dtype):
    plugin, x = install(has_call=False), normal(rng, (2, 3, 8, 5, 4), dtype, mean=3)
    options = dict(gamma=normal(rng, (3, 8)), channel_axis=1, activation="relu")
    jax.jit(jaxmps.layer_norm).lower(x)  # so that the first-use checks are over
    for mask, calls in (None, {"mps.layer_norm"}), (rng.random(x.shape[1:]) < 0.7, set()):
        plugin.ran.clear()
        norm = functools.partial(jaxmps.group_norm, num_groups=2, mask=mask, **options)
        for images, y in zip(wide(x), jax.jit(jax.vmap(norm))(x), strict=True):
            kept = True if mask is None else mask
            assert_close(y, oracle.Norm(images, groups=2, mask=kept, **options).y)
        assert plugin.ran == calls


@pytest.mark.parametrize("has_call", [True, False])
def test_accelerate_leaves_the_plugins_image_layers(install, has_call):
    install(has_call=has_call)

    def block(x, weights):
        x = jax.lax.conv_general_dilated(
            x, weights, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 64
        )
        return jax.nn.gelu(nn.max_pool(x, (2, 2), (2, 2)), approximate=False)

    arrays = (jax.ShapeDtypeStruct(s, "float32") for s in [(64, 56, 56, 64), (3, 3, 1, 64)])
    assert outcomes(block, *arrays) == {
        "not replaced: this device's own convolution is not known to be slower": 1,
        "not replaced: this device's own operations are not known to be slower": 1,
        "activate" if has_call else "not replaced: XLA is as fast": 1,
    }


def test_assume_device_shows_what_the_released_plugin_gets(install):
    def block(x):
        return jax.nn.gelu(2 * jax.nn.standardize(x, axis=0) @ x[:64], approximate=False)

    x = jax.ShapeDtypeStruct((256, 64), "float32")
    with jaxmps.assume_device("mps"):
        assumed = outcomes(block, x)
    install(has_call=False)
    assert outcomes(block, x) == assumed and len(assumed) == 2


def test_what_the_plugins_norms_cannot_do_stays_plain(install, rng):
    plugin, mask = install(has_call=False), rng.random((5, 3, 24)) < 0.7
    masked = (functools.partial(f, mask=mask) for f in (jaxmps.layer_norm, LayerNorm))
    assert what_runs(plugin, rng, *masked) == set()
    assert (
        what_runs(plugin, rng, functools.partial(jaxmps.layer_norm, backend="reference")) == set()
    )

    def cubes(x, backend=None):
        return (jaxmps.layer_norm(x, backend=backend) ** 3).sum()

    x = normal(rng, (4, 8))
    for transform in jax.hessian, lambda f: jax.vmap(jax.grad(f)):
        plain = transform(functools.partial(cubes, backend="reference"))(x)
        assert_close(transform(cubes)(x), plain)


def test_a_kernel_that_is_refused_later_costs_only_its_own_operation(install, rng, all_kernels):
    plugin = install(fails="^elementwise")
    x = normal(rng, (8, 8))
    with pytest.warns(RuntimeWarning, match="plain JAX for multiply, because jax-mps cannot run"):
        assert_close(jaxmps.multiply(x, x), wide(x) ** 2)
    with pytest.raises(RuntimeError, match=r"(?s)kernel elementwise.*Unable to build"):
        jaxmps.multiply(x, x, backend="mps")
    assert what_runs(plugin, rng) == "kernels"


def test_naming_it_without_the_call_says_what_is_missing(install):
    install(has_call=False)
    assert "mps" not in jaxmps.backends()
    with pytest.raises(ValueError, match="this release of jax-mps has no metal_kernel_jit"):
        jaxmps.add(1.0, 2.0, backend="mps")
    case = USER_KERNELS["simd_scan"]
    with pytest.raises(ValueError, match=r"has no metal_kernel_jit.*with the metal backend"):
        case.launch(list(case.inputs.values()), None)


def test_a_users_kernel_takes_the_same_route(install):
    install()
    case = USER_KERNELS["broadcast_by_strides"]
    found = case.launch(list(case.inputs.values()), None)
    for actual, expected in zip(found, case.expected.values(), strict=True):
        assert_close(actual, expected)
    for case in USER_KERNELS.values():
        if case.lacking_in_plugin:
            with pytest.raises(ValueError, match=f"jax-mps's call .* {case.lacking_in_plugin}"):
                case.launch(list(case.inputs.values()), None)


@pytest.mark.parametrize("has_call", [True, False])
def test_accelerate(install, rng, has_call):
    plugin = install(has_call=has_call)
    model = nn.Sequential([nn.LayerNorm(), jnp.tanh, nn.BatchNorm(False), nn.relu])
    x = normal(rng, (64, 16))
    variables = model.init(jax.random.key(0), x)

    def apply(x):
        return model.apply(variables, x, mutable=True)[0]

    # Unlike XLA, MLX would not fuse the tanh into flax's reductions.
    large = jax.ShapeDtypeStruct((2**16, 16), "float32")
    assert outcomes(apply, large) == {"layer_norm": 1, "batch_norm + relu": 1}
    small = "batch_norm + relu" if has_call else "not replaced: it is too small to gain"
    assert outcomes(apply, x) == {"layer_norm": 1, small: 1}
    assert_unchanged(apply, x, backend="mps", calls=2 * has_call)
    assert ("norm_apply" if has_call else "mps.layer_norm_bwd") in " ".join(plugin.ran)


@pytest.mark.parametrize(
    ("behaviour", "status", "sentence"),
    [
        ({}, 0, "Calls run jaxmps's kernels"),
        (dict(has_call=False), 0, "has no metal_kernel_jit, the call that runs a kernel. Layer"),
        (dict(miscomputes="^norm"), 1, "plain JAX, because the check of its calls failed: .*batch"),
    ],
)
def test_the_report(install, monkeypatch, capsys, behaviour, status, sentence):
    install(**behaviour)
    chosen = cases.all_cases(1)[2:3]
    monkeypatch.setattr(cases, "all_cases", lambda batch: chosen)
    monkeypatch.setattr(sys, "argv", ["jaxmps"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module("jaxmps", run_name="__main__")
    text = capsys.readouterr().out.partition("On the device of jax-mps")[2]
    assert stopped.value.code == status and re.search(sentence, text)
    (row,) = (line.split("|")[3:-1] for line in text.splitlines() if "| batch_norm" in line)
    assert all(0 < float(error) < 1e-4 for error in row[:6:2]) and row[6].strip() == "ok"
    assert all(float(milliseconds) > 0 for milliseconds in row[1:6:2])


def test_another_plugin_with_the_same_platform_name(install, monkeypatch, capsys, rng):
    plugin = install(has_call=False)
    monkeypatch.delitem(sys.modules, "jax_plugins.mps")
    entry = types.SimpleNamespace(dist=types.SimpleNamespace(name="jax-metallib"))
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group, name: [entry])
    monkeypatch.setattr(cases, "all_cases", lambda batch: cases.first_use_cases()[:1])
    monkeypatch.setattr(sys, "argv", ["jaxmps"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("jaxmps", run_name="__main__")
    text = capsys.readouterr().out
    assert "backend mps: unavailable: JAX's mps device belongs to another plugin" in text
    assert "On the device of jax-metallib: Calls run as plain JAX, because this plugin" in text
    assert what_runs(plugin, rng) == set() and not choice.expects_plugin()


def test_explain_says_that_the_plugin_reports_no_memory(install):
    install(has_call=False)
    text = jaxmps.explain(jax.nn.standardize, np.ones((4, 8), "float32"), measure_memory=True)
    assert text.endswith("unknown as written, unknown accelerated.")


def test_the_gelu_that_the_plugin_has_replaced_is_still_known(monkeypatch, rng):
    original, x = jax.nn.gelu, normal(rng, (4, 8))
    monkeypatch.setattr(jax.nn, "gelu", lambda x, approximate=True: original(x, approximate))
    for gelu in original, jax.nn.gelu:
        found = jaxmps.layer_norm(x, activation=gelu, backend="reference")
        assert_close(found, LayerNorm(wide(x), activation="gelu").y)


@pytest.mark.parametrize("has_call", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_heads_gradients_are_summed_in_float32(install, rng, dtype, has_call):
    """With a frequent label and hidden states that are alike, a block's sum passes 65504."""
    hidden, kernel = normal(rng, (2048, 8), dtype, mean=2), normal(rng, (8, 256), dtype, spread=0.1)
    labels = np.minimum(rng.zipf(1.5, 2048), 255)

    def gradients():
        head = functools.partial(jaxmps.linear_cross_entropy, labels=labels)
        return jax.jit(jax.grad(head, (0, 1)))(hidden, kernel)

    on_the_cpu = gradients()
    install(has_call=has_call)
    for actual, expected in zip(gradients(), on_the_cpu, strict=True):
        # Each gradient was rounded once, and so were the logits' gradients before it.
        bound = float(jnp.finfo(dtype).eps) * np.abs(wide(expected)).max()
        np.testing.assert_allclose(wide(actual), wide(expected), rtol=0, atol=bound)
