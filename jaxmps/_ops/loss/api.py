"""The public `loss` and `cross_entropy`, and the two operations behind their ten losses."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Set
from typing import Literal, Self, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ... import _policy
from ..._checks import Checker
from ..._jax.derivatives import apply
from ..._jax.operation import Gradients, Operation, Saved, Target
from ..._jax.partition import Partition, Split
from ..._jax.sharding import names_in, spec_of, without
from ..elementwise import ElementwiseFormula, Operands, Result, evaluate
from . import arguments, launches, reference
from .class_shards import ClassShards
from .spec import (
    COSINE,
    KINDS,
    SOFTMAX,
    Inputs,
    LossInputs,
    LossSpec,
    Outputs,
    Statistics,
    has_indices,
)

_Saved = Statistics | None  # cosine distance saves nothing

_DERIVATIVES = dict(predictions="wrt_first", labels="wrt_second", weights="wrt_weight")
# Every loss is linear in its weights. These kinds are also linear in these inputs, one at a time.
_LINEAR_INPUTS = {
    SOFTMAX: ("labels",),
    COSINE: ("predictions", "labels"),
    "sigmoid_cross_entropy": ("labels",),
    "categorical_cross_entropy": ("labels",),
    "log": ("labels",),
    "kl_divergence": ("predictions",),
}


def bad_indices(spec: LossSpec, inputs: Inputs) -> list[str]:
    """Describes the first class index that is out of range, if there is one."""
    has_weight = inputs.weights is None or inputs.weights != 0
    invalid = np.asarray(reference.invalid_indices(spec, inputs) & has_weight)
    if not invalid.any():
        return []
    position = tuple(np.argwhere(invalid)[0].tolist())
    classes = inputs.predictions.shape[spec.channel_axis]
    return [
        f"The class index at {position} is {inputs.labels[position]}, but there are {classes} "
        "classes. To leave such positions out, pass ignore_index or give them a weight of 0."
    ]


@dataclasses.dataclass(frozen=True)
class _LossOperation(Operation[Inputs, Outputs, Saved]):
    spec: LossSpec

    @property
    def name(self) -> str:
        return self.spec.kind

    def is_linear_in(self, names: Set[str]) -> bool:
        linear = {"weights", "class_weights", *_LINEAR_INPUTS.get(self.spec.kind, ())}
        return len(names) == 1 and names <= linear

    def fold_vmap_axis(self, item: Inputs, unmapped: Set[str]) -> Self | None:
        """This needs an unsummed loss, or a loss of one example, whose only term is its sum."""
        spec, shape = self.spec, item.predictions.shape
        has_sum = spec.summed and bool(spec.terms_shape(shape) or spec.counts)
        if has_sum or unmapped & {"predictions", "labels"} or not _policy.joins_items(shape):
            return None
        stacked = dataclasses.replace(spec, summed=False, channel_axis=spec.channel_axis + 1)
        return dataclasses.replace(self, spec=stacked)

    def partition(self, inputs: Inputs) -> Partition:
        spec = spec_of(inputs.predictions)
        elements, terms = Split(*spec), Split(*self.spec.terms_shape(spec))
        labels = terms if has_indices(inputs) else elements
        across = without((names_in(spec),), names_in(terms.spec))[0]
        fits = self.spec.kind != COSINE or not across
        return Partition(LossInputs(elements, labels, terms, elements), terms, terms, across, fits)


class ElementwiseLoss(_LossOperation[None]):
    """One term per element. The formulas are in native/kernels/elementwise/formulas.h."""

    FLOPS = (4, 4)

    def reference(self, inputs: Inputs) -> tuple[Outputs, None]:
        return reference.elementwise(self.spec, inputs), None

    def _evaluate(
        self,
        target: Target,
        inputs: Inputs,
        cotangent: jax.Array | None,
        results: Mapping[str, Result],
    ) -> dict[str, jax.Array]:
        spec = self.spec
        constants = dict(smoothing=spec.smoothing, epsilon=spec.epsilon, delta=spec.delta)
        operands = Operands(inputs.predictions, inputs.labels, inputs.weights, cotangent)
        full = inputs.predictions.shape
        formula = ElementwiseFormula(spec.kind, constants)
        return evaluate(target, spec.real, formula, full, operands, results, may_copy=True)

    def forward(self, target: Target, inputs: Inputs, save: bool) -> tuple[Outputs, None]:
        shape = () if self.spec.summed else inputs.predictions.shape
        results = {"value": Result("value", shape, self.spec.real)}
        if self.spec.counts:
            results["divisor"] = Result("has_weight", shape, self.spec.real)
        return Outputs(**self._evaluate(target, inputs, None, results)), None

    def backward(
        self, target: Target, inputs: Inputs, saved: None, cotangents: Outputs, wanted: Set[str]
    ) -> Gradients:
        results = {
            name: Result(_DERIVATIVES[name], x.shape, x.dtype)
            for name, x in inputs._asdict().items()
            if name in wanted
        }
        return self._evaluate(target, inputs, cotangents.value, results)


class ClassLoss(_LossOperation[_Saved]):
    """One term per position, which sums over the classes."""

    FLOPS = (4, 3)

    def reference(self, inputs: Inputs) -> tuple[Outputs, _Saved]:
        return reference.over_classes(self.spec, inputs)

    def resume(self, inputs: Inputs, saved: _Saved) -> Outputs:
        return reference.resume(self.spec, inputs, saved)

    def causes_of_nan(self, inputs: Inputs) -> list[str]:
        return bad_indices(self.spec, inputs) or super().causes_of_nan(inputs)

    def forward(self, target: Target, inputs: Inputs, save: bool) -> tuple[Outputs, _Saved]:
        spec = self.spec
        saved: _Saved
        if shards := ClassShards.of(target, spec, inputs.predictions.shape):
            outputs, saved = shards.forward(inputs)
        else:
            outputs, saved = launches.run_forward(
                target, spec, inputs, save or spec.returns_logsumexp
            )
        if saved and spec.returns_logsumexp:
            outputs = outputs._replace(maxima=saved.maxima, logarithms=jnp.log1p(saved.other_exps))
        return outputs, saved

    def backward(
        self, target: Target, inputs: Inputs, saved: _Saved, cotangents: Outputs, wanted: Set[str]
    ) -> Gradients:
        spec, shape = self.spec, inputs.predictions.shape
        if cotangents.value is None:
            zeros = jnp.zeros(() if spec.summed else spec.terms_shape(shape), spec.real)
            cotangents = cotangents._replace(value=zeros)
        if saved and (shards := ClassShards.of(target, spec, shape)):
            return shards.backward(inputs, saved, cotangents, wanted)
        return launches.run_backward(target, spec, inputs, saved, cotangents, wanted)


_Shape = tuple[int, ...]

# The options of `loss` that apply to only some kinds. The other kinds must leave them at these.
_DEFAULTS = dict(channel_axis=-1, label_smoothing=0.0, ignore_index=None, epsilon=1e-7, delta=1.0)


@functools.partial(jax.jit, static_argnums=0)
def parsed_loss(call: arguments.LossCall, inputs: Inputs) -> arguments.LossResult:
    def run(spec: LossSpec, inputs: Inputs) -> Outputs:
        if spec.kind in (SOFTMAX, COSINE):
            return apply(ClassLoss(spec), inputs, call.backend)
        return apply(ElementwiseLoss(spec), inputs, call.backend)

    return call.evaluate(run, inputs)


def _weights(
    check: Checker, kind: str, weights: object, shape: _Shape, terms: _Shape
) -> dict[str, jax.Array]:
    if weights is None:
        return {}
    array = arguments.weight_array(check, "weights", weights)
    if kind == SOFTMAX and array.ndim == len(shape):
        return {
            "class_weights": check.broadcasts("weights", array, shape, "the predictions' shape")
        }
    hint = (
        " (weights per class need the predictions' rank, as in (1, C))" if kind == SOFTMAX else ""
    )
    return {"weights": check.broadcasts(f"weights{hint}", array, terms, "the terms' shape")}


def _check_options_apply(check: Checker, kind: str, **options: float | None) -> None:
    for name, value in options.items():
        if value != _DEFAULTS[name] and name not in KINDS[kind]:
            kinds = " and ".join(repr(other) for other in KINDS if name in KINDS[other])
            raise check.value_error(
                f"{name} applies only to {kinds}; got {name}={value} with kind={kind!r}"
            )


def loss(
    predictions: ArrayLike,
    labels: ArrayLike,
    *,
    kind: str,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    channel_axis: int = -1,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    epsilon: float = 1e-7,
    delta: float = 1.0,
    backend: str | None = None,
) -> jax.Array:
    """A weighted loss, differentiable with respect to the predictions, float labels and weights.

    Softmax cross entropy and cosine distance give one term per position, summed over
    `channel_axis`. The other kinds give one per element.

    Args:
        predictions: Logits for the softmax and sigmoid kinds, log-probabilities for
            "kl_divergence", probabilities for "categorical_cross_entropy" and "log".
        labels: Of the predictions' shape. Softmax cross entropy also takes integer class indices
            of the terms' shape; one out of range gives NaN.
        kind: "mean_absolute_error", "mean_squared_error", "softmax_cross_entropy",
            "sigmoid_cross_entropy", "categorical_cross_entropy", "hinge", "huber",
            "cosine_distance", "log" or "kl_divergence".
        weights: Broadcasts to the terms. Softmax cross entropy also takes weights of the
            predictions' rank, which multiply each class's part of the term: class weights are
            (1, C), never (C,). A weight of 0 gives a term of 0, whatever the prediction holds.
        reduction: "none", "sum", "mean" (over the terms that are not ignored) or
            "sum_by_nonzero_weights" (over those that also have a weight other than 0). Unlike in
            PyTorch, the size of a weight never enters a divisor.
        channel_axis: For softmax cross entropy and cosine distance.
        label_smoothing: For softmax and sigmoid cross entropy.
        ignore_index: A class index whose terms are 0 and not counted.
        epsilon: For "log"; added inside both logarithms.
        delta: For "huber"; where it turns from quadratic to linear.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        A scalar, or the terms for "none": float32, or float64 if an input is.
    """
    check = Checker("loss")
    kind = check.choice("kind", kind, KINDS)
    channel_axis = check.integer("channel_axis", channel_axis)
    epsilon, delta = check.number("epsilon", epsilon, low=0), check.number("delta", delta, low=0)
    _check_options_apply(check, kind, channel_axis=channel_axis, epsilon=epsilon, delta=delta)
    predictions = check.floating("predictions", predictions)
    shape = terms = predictions.shape
    axis = 0
    if kind in (SOFTMAX, COSINE):
        axis = arguments.class_axis(check, "predictions", channel_axis, shape)
        terms = shape[:axis] + shape[axis + 1 :]
    labels = arguments.labels(check, kind, labels, shape, terms)
    inputs = LossInputs(predictions, labels, **_weights(check, kind, weights, shape, terms))
    spec = arguments.parse_spec(check, kind, inputs, axis, reduction, label_smoothing, ignore_index)
    _check_options_apply(
        check, kind, label_smoothing=spec.smoothing, ignore_index=spec.ignore_index
    )
    spec = dataclasses.replace(spec, epsilon=epsilon, delta=delta)
    call = arguments.LossCall(spec, reduction, (), check.backend(backend))
    return parsed_loss(call, arguments.narrowed(spec.real, inputs))


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: Literal[False] = ...,
    return_argmax: Literal[False] = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> jax.Array: ...


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: Literal[True],
    return_argmax: Literal[False] = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: Literal[False] = ...,
    return_argmax: Literal[True],
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: Literal[True],
    return_argmax: Literal[True],
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = ...,
    return_logsumexp: bool = ...,
    return_argmax: bool = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> arguments.LossResult: ...


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    channel_axis: int = -1,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    return_logsumexp: bool = False,
    return_argmax: bool = False,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Softmax cross entropy, differentiable with respect to the logits, dense labels and weights.

    A position's term is `weight * (z_loss * logsumexp**2 - sum(class_weights * labels * log p))`.

    Args:
        logits: A logit of -inf rules its class out.
        labels: Integer class indices, of the logits' shape without `channel_axis`; one out of range
            gives NaN. Or floats of the logits' shape.
        channel_axis: The axis of the classes.
        weights: One per position, or a shape that broadcasts to that. A weight of 0 gives a term of
            0, whatever the logits and the label hold.
        class_weights: Of shape (classes,).
        reduction: "none", "sum", "mean" (over the positions that are not ignored) or
            "sum_by_nonzero_weights", as in `loss`. For a mean over a mask, use the last.
        label_smoothing: The fraction of each label that is spread over all classes.
        ignore_index: A class index whose terms are 0 and not counted.
        z_loss: Keeps the logits from drifting; 1e-4 is usual.
        soft_cap: With `c`, the logits become `c * tanh(logits / c)`, except that -inf stays -inf.
        return_logsumexp: Whether to return each position's log-sum-exp too, after any cap.
        return_argmax: Whether to return each position's top class too, as `jnp.argmax` of the
            logits gives it. Weights and `ignore_index` do not affect it.
        axis_name: The shard_map axis over which the classes are split, in order. Indices count
            through all shards; dense labels are split like the logits; class weights may be either.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        A scalar, or the terms for "none": float32, or float64 if an input is. With
        `return_logsumexp` or `return_argmax`, a tuple of that, then any log-sum-exp, which is
        differentiable too, and then any top classes, as int32.
    """
    check = Checker("cross_entropy")
    logits = check.floating("logits", logits)
    shape = logits.shape
    axis = arguments.class_axis(check, "logits", channel_axis, shape)
    terms = shape[:axis] + shape[axis + 1 :]
    inputs = LossInputs(
        logits,
        arguments.labels(check, SOFTMAX, labels, shape, terms),
        *arguments.parse_weights(check, weights, class_weights, axis_name, shape, axis),
    )
    spec = arguments.parse_spec(
        check, SOFTMAX, inputs, axis, reduction, label_smoothing, ignore_index
    )
    options = reduction, z_loss, soft_cap, return_logsumexp, return_argmax, axis_name, backend
    call = arguments.parse_entropy(check, spec, shape[axis], *options)
    return parsed_loss(call, arguments.narrowed(spec.real, inputs))
