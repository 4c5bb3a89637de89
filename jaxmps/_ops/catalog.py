"""Every operation, once, with a typical call of it.

`python -m jaxmps`, the shared tests and the benchmark's `catalog` suite all go through this list,
and a test fails if a public function or an `Operation` is missing from it.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from .activate import activate
from .arithmetic import add, divide, multiply, subtract
from .depthwise import depthwise_conv
from .loss.api import cross_entropy, loss
from .loss.head import linear_cross_entropy
from .loss.spec import KINDS
from .norm.channel_api import batch_norm, batch_norm_inference, group_norm, instance_norm
from .norm.row_norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .pooling import avg_pool, max_pool
from .resample import pad, upsample

# A size for each letter that may name an axis: the batch b, a length or height l, an image's width
# w and its channels c, which are even in number, a token's features d, and a vocabulary v.
Sizes = Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class Entry:
    function: Callable[..., jax.Array | tuple[jax.Array, ...] | tuple[jax.Array, tuple]]
    # The float arguments, each with a letter or a fixed size for each axis. Any values between 0
    # and 1 must do.
    arrays: Mapping[str, str]
    options: Mapping[str, str | int | float] = dataclasses.field(default_factory=dict)
    takes_indices: bool = False  # whether it also takes `labels`, one of v classes for each b and l

    @property
    def name(self) -> str:
        return str(self.options.get("kind", self.function.__name__))

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in axes)
            for name, axes in self.arrays.items()
        }

    def indices(self, sizes: Sizes) -> dict[str, np.ndarray]:
        shape = sizes["b"], sizes["l"]
        labels = np.arange(math.prod(shape), dtype=np.int32).reshape(shape) % sizes["v"]
        return dict(labels=labels) if self.takes_indices else {}

    def __call__(self, backend: str | None = None, **arrays: jax.Array | np.ndarray) -> jax.Array:
        """The first result, stacked with any others of its shape."""
        # A GPU's usual matmuls keep only three digits of float32.
        with jax.default_matmul_precision("highest"):
            results = jax.tree.leaves(self.function(**arrays, **self.options, backend=backend))
        alike = [result for result in results if result.shape == results[0].shape]
        return jnp.stack(alike, -1) if len(alike) > 1 else alike[0]


_IMAGES = dict(x="blwc", gamma="c", beta="c")
_TOKENS = dict(x="bld", gamma="d", beta="d")

CATALOG = [
    Entry(batch_norm, _IMAGES),
    Entry(batch_norm_inference, dict(_IMAGES, mean="c", variance="c")),
    Entry(instance_norm, _IMAGES),
    Entry(group_norm, _IMAGES, dict(num_groups=2)),
    Entry(layer_norm, _TOKENS),
    Entry(rms_norm, dict(x="bld", gamma="d")),
    Entry(add_layer_norm, dict(_TOKENS, branch="bld")),
    Entry(add_rms_norm, dict(x="bld", branch="bld", gamma="d")),
    Entry(activate, dict(x="bld", bias="d", multiplier="bld"), dict(activation="gelu")),
    Entry(depthwise_conv, dict(x="blwc", weights="331c", bias="c")),
    Entry(max_pool, dict(x="blwc"), dict(window_shape=3, strides=2, padding="SAME")),
    Entry(avg_pool, dict(x="blwc"), dict(window_shape=3, padding="SAME")),
    Entry(upsample, dict(x="blwc"), dict(factors=2, method="bilinear")),
    Entry(pad, dict(x="blwc"), dict(padding=1)),
    Entry(cross_entropy, dict(logits="blv"), takes_indices=True),
    Entry(linear_cross_entropy, dict(hidden="blw", kernel="wv"), takes_indices=True),
    *(Entry(loss, dict(predictions="blwc", labels="blwc"), dict(kind=kind)) for kind in KINDS),
    *(Entry(f, dict(primary="blwc", secondary="c")) for f in (add, subtract, multiply, divide)),
]
