"""A layer norm of each framework, to be pickled with its options and parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

import jaxmps
from released.objects import BETA, GAMMA


def build():
    gamma, beta = jnp.asarray(GAMMA), jnp.asarray(BETA)
    of_nnx = jaxmps.nnx.LayerNorm(8, epsilon=0.5, activation="relu", rngs=nnx.Rngs(0))
    of_nnx.scale[...], of_nnx.bias[...] = gamma, beta
    of_equinox = jaxmps.equinox.LayerNorm(8, eps=0.5, activation="relu")
    return dict(
        linen=jaxmps.linen.LayerNorm(epsilon=0.5, activation="relu"),
        nnx=of_nnx,
        equinox=eqx.tree_at(lambda layer: (layer.weight, layer.bias), of_equinox, (gamma, beta)),
    )


def use(layers, x):
    return dict(
        linen=layers["linen"].apply({"params": {"scale": GAMMA, "bias": BETA}}, x),
        nnx=layers["nnx"](x),
        equinox=jax.vmap(layers["equinox"])(x.reshape(-1, 8)).reshape(x.shape),
    )
