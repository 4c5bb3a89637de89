"""Checks a model's gradients against finite differences, in float64 and in float32.

A central difference with step h has an error of about h^2 from curvature, and about eps / h from
rounding, where eps is the dtype's precision. At the best step, the total is about eps^(2/3): 4e-11
in float64, but 2e-5 in float32. Larger models have larger errors, so the tolerances below are a few
hundred times those.

Check in float64, which runs the same kernel source. Then compare the float32 gradient with the
float64 one, which is a much sharper test than finite differences in float32.

Use a smooth activation while checking. A step across a ReLU's kink makes the finite difference
wrong, even though the gradient is right.
"""

import jax
import numpy as np
from jax.test_util import check_grads

import jaxmps

STEP_AND_TOLERANCE = {"float64": (1e-6, 1e-8), "float32": (2e-3, 5e-3)}
FLOAT32_GRADIENT_TOLERANCE = 1e-5


def model(params, x, labels):
    """Replace this with your own model, which may be any function from arrays to a scalar."""
    h, _ = jaxmps.batch_norm(x @ params["w1"], params["gamma"], params["beta"], activation="gelu")
    h = jaxmps.group_norm(h @ params["w2"], num_groups=2, activation="silu", residual=h)
    return jaxmps.loss(h.mean(1) @ params["w3"], labels, kind="softmax_cross_entropy")


def problem(dtype):
    """Returns the loss as a function of the parameters, and the parameters."""
    rng = np.random.default_rng(0)
    shapes = dict(w1=(3, 8), gamma=(8,), beta=(8,), w2=(8, 8), w3=(8, 4))
    params = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    x, labels = rng.normal(size=(6, 5, 3)).astype(dtype), rng.integers(4, size=6)
    return jax.jit(lambda params: model(params, x, labels)), params


def main():
    if jax.default_backend() == "mps":
        # The device of jax-mps, a plugin for a Mac's GPU, has no float64.
        jax.config.update("jax_default_device", jax.devices("cpu")[0])
    gradients = {}
    for dtype, (step, tolerance) in STEP_AND_TOLERANCE.items():
        # On a GPU, float32 matmuls keep only three digits unless asked for more.
        with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
            loss, params = problem(dtype)
            # "rev" runs the backward kernels. Add "fwd", or raise the order, if you use those.
            check_grads(loss, (params,), 1, ["rev"], eps=step, atol=tolerance, rtol=tolerance)
            leaves = jax.tree.leaves(jax.grad(loss)(params))
            gradients[dtype] = np.concatenate([np.ravel(leaf) for leaf in jax.device_get(leaves)])
        print(f"{dtype}: matches finite differences of step {step:g} to {tolerance:g}")

    exact = gradients["float64"]
    error = np.abs(gradients["float32"] - exact).max() / np.abs(exact).max()
    print(f"float32: differs from the float64 gradient by {error:.1e} of its largest element")
    if not error < FLOAT32_GRADIENT_TOLERANCE:
        raise SystemExit(f"expected less than {FLOAT32_GRADIENT_TOLERANCE:g}")


if __name__ == "__main__":
    main()
