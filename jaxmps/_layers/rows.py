"""One call of a flax layer norm or RMS norm."""

import math

import jax

from .._ops.axes import sorted_axes
from .._ops.norm.row_api import normalize_along, row_norm
from .._ops.norm.row_spec import parse
from .call import LayerCall, explaining_index_groups


def normalize(
    call: LayerCall, centred: bool, reduction_axes: object, feature_axes: object
) -> jax.Array:
    """The two sets of axes are independent. A parameter has the features' shape, or is flat."""
    check, layer, (x, _, mask) = call.check, call.layer, call.given
    x = check.floating("x", x)
    reduced = sorted_axes(check, "reduction_axes", reduction_axes, x.shape)
    features = sorted_axes(check, "feature_axes", feature_axes, x.shape)
    sizes = tuple(x.shape[axis] for axis in features)

    def broadcasting(name: str, parameter: jax.Array | None) -> jax.Array | None:
        if parameter is None:
            return None
        if parameter.shape not in (sizes, (math.prod(sizes),)):
            raise check.value_error(
                f"the layer's {name} has shape {parameter.shape}, but x, of shape {x.shape}, has "
                f"features of shape {sizes}"
            )
        return parameter.reshape([n if i in features else 1 for i, n in enumerate(x.shape)])

    spec, inputs = parse(
        check,
        x,
        None,
        broadcasting("scale", call.scale),
        broadcasting("bias", call.bias),
        reduced,
        centred=centred,
        epsilon=layer.epsilon,
        activation=layer.activation,
        mask=mask,
        dtype=call.dtype,
    )
    backend = check.backend(layer.backend)
    if call.axis_name is None:
        return row_norm(spec, reduced, backend, inputs).y
    across = call.shards._asdict()
    with explaining_index_groups(check):
        return normalize_along(spec, reduced, backend, inputs, across).y
