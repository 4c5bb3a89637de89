"""jax-mps replaces functions of JAX and flax when JAX starts, before or after jaxmps's import."""

import re

import pytest
from processes import run_python

PROGRAM = """
    import contextlib, runpy, sys
    from apple import real_patches

    order, route = sys.argv[1:]
    if order == "plugin first":
        real_patches.apply()
    import jaxmps
    if order == "jaxmps first":
        real_patches.apply()

    import jax, numpy as np
    from accelerated import at_any_size, outcomes, with_gradients
    from apple import mock_plugin
    from apple.tools import ROOT
    from flax import nnx
    from frameworks import assert_trees_close

    def block(x):
        return jax.nn.gelu(jax.nn.standardize(x))

    def example(name, *arguments):
        sys.argv = [name, *arguments]
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    is_on_plugin = route == "plugin"
    with mock_plugin.installed(has_call=False) if is_on_plugin else contextlib.nullcontext():
        x = np.random.default_rng(0).normal(size=(5, 16)).astype(np.float32)
        layer = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
        assert "mps.gelu" in str(jax.make_jaxpr(block)(x))
        assert "mps.layer_norm" in str(jax.make_jaxpr(layer)(x))
        with at_any_size():
            assert outcomes(block, x) == {"layer_norm + gelu": 1}
            for function in (block, lambda x: block(layer(x))):
                both = (with_gradients(f, [x]) for f in (jaxmps.accelerate(function), function))
                assert_trees_close(*(jax.jit(f)(x) for f in both))
        assert_trees_close(jaxmps.layer_norm(x, activation=jax.nn.gelu), block(x))

        example("accelerate_model.py", "--layers=1", "--vocabulary=4096", "--batch-size=8")
        example("train_digits.py", "--epochs=3")
"""


@pytest.mark.parametrize(
    ("order", "route"), [("plugin first", "plugin"), ("jaxmps first", "cpu")], ids=str
)
def test_the_examples_run_right(order, route):
    output = run_python(PROGRAM, order, route, JAX_PLATFORMS="cpu")
    # The fifth site is an activation, which is too small to gain.
    assert "4 of 5 sites replaced" in output
    before, after = map(float, re.findall(r"loss (\S+),", output))
    assert after == pytest.approx(before, rel=1e-5)
    assert float(re.search(r"test accuracy: (\S+)", output)[1]) > 0.9
