"""The launch for one block of logits. See native/kernels/loss/class_loss_in_place.metal."""

import jax
import jax.numpy as jnp

from ..._jax.target import Target
from ..loss.launches import ClassLossCall
from ..loss.spec import LossInputs, LossOutputs, LossSpec
from .blocks import Rows


def differentiate_in_place(
    target: Target,
    spec: LossSpec,
    logits: jax.Array,
    rows: Rows,
    class_weights: jax.Array | None,
    unpadded_classes: int,
) -> tuple[LossOutputs[jax.Array], jax.Array | None]:
    """Each row's results and, if the rows have a cotangent, the logits' gradient."""
    by_class = None if class_weights is None else class_weights[None]
    inputs = LossInputs(logits, rows.labels, rows.weights, by_class)
    call = ClassLossCall(target, spec, inputs, in_place_classes=unpadded_classes)
    results = {
        name: call.output(name, call.terms_shape) for name in ("terms", "maxima", "other_exps")
    }
    if rows.cotangent is not None:
        results["dy"] = call.output_in_place("dlogits", call.given.predictions)
    cotangents = dict(cotangent=rows.cotangent, logsumexp_cotangent=rows.logsumexp_cotangent)
    flags = dict(
        y_gradient="dy" in results, has_logsumexp_cotangent=rows.logsumexp_cotangent is not None
    )
    buffers = results | call.operands(cotangents)
    call.launch_forward(flags, weights=call.given.weights, **buffers)
    found = call.run(results)
    outputs = LossOutputs(found["terms"], None, found["maxima"], jnp.log1p(found["other_exps"]))
    return outputs, found.get("dy")
