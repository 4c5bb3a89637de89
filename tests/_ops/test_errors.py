"""Wrong arguments get an error that names the function, the argument and what was received."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import SOFTMAX
from processes import run_python

import jaxmps

X = np.ones((2, 3, 4), np.float32)
INDICES = np.zeros((2, 3), np.int32)
VALID = {
    "batch_norm": dict(x=X),
    "batch_norm_inference": dict(x=X, gamma=None, beta=None, mean=0, variance=1),
    "instance_norm": dict(x=X),
    "group_norm": dict(x=X, num_groups=2),
    "loss": dict(predictions=X, labels=X, kind=SOFTMAX),
    "add": dict(primary=X, secondary=X),
    "layer_norm": dict(x=X),
    "add_rms_norm": dict(x=X, branch=X),
    "activate": dict(x=X, activation="silu"),
    "cross_entropy": dict(logits=X, labels=INDICES),
    "linear_cross_entropy": dict(hidden=X, kernel=np.ones((4, 5)), labels=INDICES),
}
NORMS = list(VALID)[:4]

OF_EVERY_NORM = [
    (dict(x=X[0, 0]), ValueError, r"x must have at least 2 axes; got shape \(4,\)"),
    (dict(x=X * 1j), TypeError, "x must be an array of float32.*got complex64"),
    (dict(x="text"), TypeError, "x must be an array.*got str"),
    (dict(x=None), TypeError, "x must be an array.*got None"),
    (dict(gamma=np.ones(3)), ValueError, r"gamma must .* shape \(4,\).*got shape \(3,\)"),
    (dict(beta=np.ones((1, 3, 4))), ValueError, r"beta must .*got shape \(1, 3, 4\)"),
    (dict(residual=X[0]), ValueError, r"residual must have x's shape.*got shape \(3, 4\)"),
    (dict(channel_axis=3), ValueError, "channel_axis must be from -3 to 2.*got 3"),
    (dict(channel_axis=1.0), TypeError, "channel_axis must be a Python integer; got 1.0"),
    (dict(epsilon=-1), ValueError, "epsilon must be a finite number, 0 or more; got -1"),
    (dict(epsilon=np.nan), ValueError, "epsilon must be a finite number.*got nan"),
    (dict(activation="tanh"), ValueError, "activation must be None, 'relu'.*got 'tanh'"),
    (dict(activation=jnp.tanh), ValueError, "activation must be None"),
    (dict(activation=functools.partial(jax.nn.gelu, x=1)), ValueError, "activation must be None"),
    (dict(activation=("relu", 0.1)), ValueError, "activation must be None"),
    (dict(dtype="int32"), TypeError, "dtype must be float32.*got int32"),
    (dict(dtype="float64"), TypeError, "dtype is float64, which needs jax_enable_x64"),
]
OTHERS = [
    ("activate", dict(activation="tanh"), ValueError, "activation must be None, 'relu'.*'tanh'"),
    ("activate", dict(bias=np.ones(3)), ValueError, r"bias must .* \(4,\).*got shape \(3,\)"),
    ("activate", dict(bias=np.ones((3, 4))), ValueError, r"bias must .*got shape \(3, 4\)"),
    ("activate", dict(multiplier=X[0]), ValueError, r"multiplier must have x's shape.*\(3, 4\)"),
    ("activate", dict(multiplier="half"), ValueError, "multiplier.*'second_half'.*got 'half'"),
    (
        "activate",
        dict(x=X[..., 0], multiplier="first_half"),
        ValueError,
        "x's last axis must .*even",
    ),
    ("add_rms_norm", dict(branch_mask=X), TypeError, "branch_mask must be boolean.*got float32"),
    ("add_rms_norm", dict(branch_mask=INDICES > 0), ValueError, "branch_mask must broadcast"),
    ("add_rms_norm", dict(branch_bias=np.ones(3)), ValueError, "branch_bias goes along axis"),
    ("add_rms_norm", dict(branch_scale=np.ones((2, 4))), ValueError, "branch_scale must broadcast"),
    ("batch_norm", dict(mask=X), TypeError, "mask must be boolean.*got float32"),
    ("batch_norm", dict(mask=INDICES > 0), ValueError, r"mask must broadcast.*got shape \(2, 3\)"),
    ("batch_norm", dict(axis_name="data"), ValueError, "axis_name must be bound.*got 'data'"),
    ("batch_norm", dict(gamma=np.ones((2, 4))), ValueError, "gamma must"),
    ("batch_norm_inference", dict(mean=None), TypeError, "mean must be an array.*got None"),
    ("instance_norm", dict(channel_axis=0), ValueError, "channel_axis must be another axis than 0"),
    ("group_norm", dict(num_groups=3), ValueError, "num_groups must .* the 4 channels; got 3"),
    ("group_norm", dict(num_groups=0), ValueError, "num_groups must be a positive divisor"),
    ("group_norm", dict(num_groups=None), TypeError, "num_groups must be a Python integer"),
    ("loss", dict(kind="mse"), ValueError, "kind must be one of 'mean_absolute_error'.*got 'mse'"),
    ("loss", dict(reduction=None), ValueError, "reduction must be one of 'none'.*got None"),
    ("loss", dict(labels=X[..., 0]), ValueError, r"labels must .*got float32 of shape \(2, 3\)"),
    ("loss", dict(labels=X[..., :1], kind="huber"), ValueError, "labels must .* be a scalar"),
    ("loss", dict(weights=np.ones(4)), ValueError, r"weights .*as in \(1, C\).*got shape \(4,\)"),
    ("loss", dict(predictions=1.0), ValueError, "predictions must have a channel axis"),
    ("loss", dict(label_smoothing=2), ValueError, "label_smoothing must .* from 0 to 1; got 2"),
    ("loss", dict(ignore_index=0), ValueError, "ignore_index needs integer class indices"),
    ("loss", dict(labels=INDICES, ignore_index=2**31), ValueError, "ignore_index must lie"),
    ("loss", dict(delta=2), ValueError, "delta applies only to 'huber'; got delta=2"),
    ("loss", dict(epsilon=0.1), ValueError, "epsilon applies only to 'log'"),
    ("loss", dict(kind="hinge", label_smoothing=0.1), ValueError, "label_smoothing applies only"),
    ("loss", dict(kind="hinge", channel_axis=1), ValueError, "channel_axis applies only"),
    ("loss", dict(kind="hinge", ignore_index=1), ValueError, "ignore_index applies only"),
    ("add", dict(secondary=INDICES), ValueError, r"primary and secondary must .* and \(2, 3\)"),
    ("add", dict(secondary=1j), TypeError, "secondary must be an array.*got complex64"),
    ("add", dict(minimum=1, maximum=0), ValueError, "minimum must not exceed maximum"),
    ("add", dict(maximum=np.nan), ValueError, "maximum must be a number, or None"),
    ("add", dict(bias=np.ones(4)), TypeError, "bias must be a Python number"),
    ("layer_norm", dict(x=1.0), ValueError, "x must have at least 1 axis"),
    ("layer_norm", dict(axis=(0, 2)), ValueError, r"axis must be .* adjacent ones; got \(0, 2\)"),
    ("layer_norm", dict(axis=3), ValueError, "axis must be from -3 to 2"),
    ("layer_norm", dict(gamma=np.ones(3)), ValueError, r"gamma goes along axis.*\(4,\).*\(3,\)"),
    ("layer_norm", dict(beta=np.ones((2, 4))), ValueError, r"beta must broadcast.*\(2, 4\)"),
    ("layer_norm", dict(mask=X), TypeError, "mask must be boolean"),
    ("layer_norm", dict(gamma_offset=np.inf), ValueError, "gamma_offset must be a finite"),
    ("add_rms_norm", dict(branch=X[0]), ValueError, "branch must have x's shape"),
    ("add_rms_norm", dict(branch=None), TypeError, "branch must be an array.*got None"),
    ("cross_entropy", dict(weights=X), ValueError, r"weights .*class_weights.*\(2, 3, 4\)"),
    ("cross_entropy", dict(class_weights=X[0]), ValueError, r"class_weights must .* \(4,\)"),
    ("cross_entropy", dict(soft_cap=0), ValueError, "soft_cap must lie between"),
    ("cross_entropy", dict(z_loss=-1), ValueError, "z_loss must be a finite number, 0 or more"),
    ("cross_entropy", dict(return_argmax=1), TypeError, "return_argmax must be True or"),
    ("cross_entropy", dict(return_logsumexp=1), TypeError, "return_logsumexp must be True or"),
    ("cross_entropy", dict(axis_name="model"), ValueError, "axis_name must be bound"),
    ("linear_cross_entropy", dict(kernel=np.ones((5, 4))), ValueError, "kernel .* its transpose"),
    ("linear_cross_entropy", dict(bias=np.ones(4)), ValueError, r"bias must have shape \(5,\)"),
    ("linear_cross_entropy", dict(labels=X[..., 0]), ValueError, "labels must be integer class"),
    *((name, dict(backend="gpu"), ValueError, "backend must be one of.*'gpu'") for name in VALID),
]


def call(name, **changes):
    return getattr(jaxmps, name)(**VALID[name] | changes)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [(name, *case) for name in NORMS for case in OF_EVERY_NORM] + OTHERS,
)
def test_wrong_arguments(name, changes, error, message):
    with pytest.raises(error, match=rf"^jaxmps\.{name}: {message}"):
        jax.eval_shape(lambda: call(name, **changes))


@pytest.mark.parametrize(
    ("name", "option"),
    [
        *(("group_norm", option) for option in ["epsilon", "channel_axis", "num_groups"]),
        *(("loss", option) for option in ["label_smoothing", "ignore_index", "epsilon", "delta"]),
        *(("add", option) for option in ["primary_scale", "secondary_scale", "bias", "minimum"]),
    ],
)
def test_traced_options(name, option):
    with pytest.raises(TypeError, match=f"{option} must be a static Python .* it is traced"):
        jax.jit(lambda value: call(name, **{option: value}))(1)


def test_a_traced_slope():
    with pytest.raises(TypeError, match=r"the slope of leaky_relu must be a static .* traced"):
        jax.jit(lambda slope: call("batch_norm", activation=("leaky_relu", slope)))(0.1)


def test_a_statistic_too_large_to_count():
    x = jax.ShapeDtypeStruct((1 << 16, 1 << 16, 1), "float16")
    with pytest.raises(ValueError, match=r"at most 2\^32 - 1 elements; got 4294967296"):
        jax.eval_shape(jaxmps.batch_norm, x)


def lowered_for(platform, **options):
    traced = jax.jit(lambda x: jaxmps.batch_norm(x, **options)).trace(X)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_environment_chooses_unless_the_argument_does(monkeypatch):
    monkeypatch.delenv("JAXMPS_METAL_MIN_BYTES", raising=False)
    assert "@jaxmps_cpu" in lowered_for("cpu")
    monkeypatch.setenv("JAXMPS_BACKEND", "simulator")
    assert "@jaxmps_simulator" in lowered_for("cpu")
    assert "@jaxmps_cpu" in lowered_for("cpu", backend="cpu")
    assert "custom_call" not in lowered_for("cpu", backend="reference")
    monkeypatch.setenv("JAXMPS_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"JAXMPS_BACKEND must be one of .*got 'fast'"):
        lowered_for("cpu")


@pytest.mark.parametrize(
    ("backend", "platform"), [("cuda", "cpu"), ("cpu", "cuda"), ("cpu", "tpu")]
)
def test_a_named_backend_on_another_platform(backend, platform):
    with pytest.raises(ValueError, match=f"backend '{backend}' runs on JAX's {backend} platform"):
        lowered_for(platform, backend=backend)


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_the_reference(platform):
    text = lowered_for(platform)
    assert "custom_call" not in text and "sqrt" in text


def test_cuda_without_a_compiler_warns_once_unless_it_was_named(monkeypatch):
    monkeypatch.setattr("jaxmps._backends.cuda.nvrtc_problem", lambda: "NVRTC is mislaid")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epsilon in 0.125, 0.375:
            assert "custom_call" not in lowered_for("cuda", epsilon=epsilon)
    (warning,) = caught
    assert "using the reference backend" in str(warning.message)
    with pytest.raises(ValueError, match="backend 'cuda' cannot run: NVRTC is mislaid"):
        lowered_for("cuda", backend="cuda", epsilon=0.125)


def test_an_older_jaxlib_is_refused_before_anything_is_registered():
    code = """
        import jax, jaxlib

        registered = []
        jax.ffi.register_ffi_target = lambda *arguments, **options: registered.append(arguments)
        jaxlib.__version__ = "0.9.2"
        try:
            import jaxmps
        except ImportError as error:
            print(registered, error)
    """
    output = run_python(code)
    assert (
        output.startswith("[] jaxmps was built against jaxlib") and "older jaxlib 0.9.2" in output
    )
