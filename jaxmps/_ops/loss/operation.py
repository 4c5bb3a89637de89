"""The two operations behind the ten losses."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from ... import _policy
from ..._jax.operation import Gradients, Operation, Saved, Target
from ..._jax.partition import Partition, Split
from ..._jax.sharding import names_in, spec_of, without
from ..elementwise import Formula, Operands, Result, evaluate
from . import launches, reference
from .class_shards import ClassShards
from .spec import COSINE, SOFTMAX, Inputs, LossInputs, LossSpec, Outputs, Statistics, has_indices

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
        formula = Formula(spec.kind, constants)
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
