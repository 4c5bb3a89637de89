"""The two operations behind the ten losses."""

import dataclasses
from collections.abc import Mapping, Set

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.operation import Gradients, Operation, Saved
from ..._jax.target import Target, join_shards
from ..elementwise import Formula, Operands, Result, evaluate, spans_axis_0
from . import reference
from .launches import ClassLossCall
from .spec import COSINE, SOFTMAX, LossInputs, LossOutputs, LossSpec, SoftmaxSaved

_Inputs = LossInputs[jax.Array]
_Outputs = LossOutputs[jax.Array]
_Saved = SoftmaxSaved[jax.Array] | None

_DERIVATIVES = dict(predictions="by_first", labels="by_second", weights="by_weight")
# Beside the weights. Each is linear while the other inputs are fixed.
_LINEAR_INPUTS = {
    SOFTMAX: ("labels",),
    COSINE: ("predictions", "labels"),
    "sigmoid_cross_entropy": ("labels",),
    "categorical_cross_entropy": ("labels",),
    "log": ("labels",),
    "kl_divergence": ("predictions",),
}


def bad_indices(spec: LossSpec, inputs: _Inputs) -> list[str]:
    """A sentence on the first class index that is out of range, if one is."""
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
class _Loss(Operation[_Inputs, _Outputs, Saved]):
    spec: LossSpec

    @property
    def title(self) -> str:
        return self.spec.title or f"jaxmps.loss(kind={self.spec.kind!r})"

    def is_linear_in(self, names: Set[str]) -> bool:
        linear = {"weights", "class_weights", *_LINEAR_INPUTS.get(self.spec.kind, ())}
        return len(names) == 1 and names <= linear


class ElementwiseLoss(_Loss[None]):
    """One term per element. The formulas are in native/kernels/elementwise/formulas.h."""

    FAMILY = "an elementwise loss"
    FLOPS = (4, 4)

    def reference(self, inputs: _Inputs) -> tuple[_Outputs, None]:
        return reference.elementwise(self.spec, inputs), None

    def _evaluate(
        self,
        target: Target,
        inputs: _Inputs,
        cotangent: jax.Array | None,
        results: Mapping[str, Result],
    ) -> dict[str, jax.Array]:
        spec = self.spec
        constants = dict(smoothing=spec.smoothing, epsilon=spec.epsilon, delta=spec.delta)
        operands = Operands(inputs.predictions, inputs.labels, inputs.weights, cotangent)
        full = inputs.predictions.shape
        return evaluate(target, spec.real, Formula(spec.kind, constants), full, operands, results)

    def forward(self, target: Target, inputs: _Inputs, save: bool) -> tuple[_Outputs, None]:
        shape = () if self.spec.summed else inputs.predictions.shape
        results = {"value": Result("value", shape, self.spec.real)}
        if self.spec.counts:
            results["divisor"] = Result("has_weight", shape, self.spec.real)
        return LossOutputs(**self._evaluate(target, inputs, None, results)), None

    def backward(
        self, target: Target, inputs: _Inputs, saved: None, cotangents: _Outputs, wanted: Set[str]
    ) -> Gradients:
        results = {
            name: Result(_DERIVATIVES[name], x.shape, x.dtype)
            for name, x in inputs._asdict().items()
            if name in wanted
        }
        return self._evaluate(target, inputs, cotangents.value, results)


class ClassLoss(_Loss[_Saved]):
    """One term per position, which sums over the classes."""

    FAMILY = "a loss over classes"
    FLOPS = (4, 3)

    def reference(self, inputs: _Inputs) -> tuple[_Outputs, _Saved]:
        return reference.over_classes(self.spec, inputs)

    def causes_of_nan(self, inputs: _Inputs) -> list[str]:
        return bad_indices(self.spec, inputs) or super().causes_of_nan(inputs)

    def _split(self, inputs: _Inputs) -> LossInputs[bool]:
        """Which arrays are cut along axis 0: none, if it holds the classes."""
        lead = inputs.predictions.shape[:1]
        allowed = self.spec.channel_axis != 0
        return LossInputs(
            *(allowed and x is not None and spans_axis_0(x.shape[:1], lead) for x in inputs)
        )

    def forward(self, target: Target, inputs: _Inputs, save: bool) -> tuple[_Outputs, _Saved]:
        def run(target: Target, inputs: _Inputs) -> tuple[_Outputs, _Saved]:
            call = ClassLossCall(target, self.spec, inputs)
            return call.run(call.forward(save or self.spec.returns_logsumexp))

        split = self._split(inputs)
        outputs, saved = target.map_shards(run, inputs, split)
        has_terms = split.predictions and not self.spec.summed
        outputs, saved = join_shards(outputs, has_terms), join_shards(saved, split.predictions)
        if saved and self.spec.returns_logsumexp:
            outputs = outputs._replace(maxima=saved.maxima, logarithms=jnp.log1p(saved.others))
        return outputs, saved

    def backward(
        self, target: Target, inputs: _Inputs, saved: _Saved, cotangents: _Outputs, wanted: Set[str]
    ) -> Gradients:
        def run(
            target: Target, operands: tuple[_Inputs, _Saved, jax.Array, jax.Array | None]
        ) -> Gradients:
            inputs, saved, cotangent, of_logsumexp = operands
            call = ClassLossCall(target, self.spec, inputs)
            return call.run(call.backward(saved, cotangent, of_logsumexp, wanted))

        split = self._split(inputs)
        has_terms = split.predictions and not self.spec.summed
        cotangent = cotangents.value
        if cotangent is None:
            shape = self.spec.terms_shape(inputs.predictions.shape)
            cotangent = jnp.zeros(() if self.spec.summed else shape, self.spec.real)
        flags = (split, split.predictions, has_terms, split.predictions)
        stacked = target.map_shards(run, (inputs, saved, cotangent, cotangents.logarithms), flags)
        return {name: join_shards(part, getattr(split, name)) for name, part in stacked.items()}
