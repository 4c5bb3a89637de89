"""The losses with one term per element. Their formulas are in native/kernels/formulas.h."""

import dataclasses
from typing import Any

from .._elementwise import Operands, Request, evaluate
from .._operation import Operation
from .._runtime.target import Target
from . import reference
from .spec import LossInputs, LossOutputs, LossSpec

_SLOPES = LossInputs(predictions="by_first", labels="by_second", weights="by_weight")


@dataclasses.dataclass(frozen=True)
class ElementwiseLoss(Operation):
    FAMILY = "an elementwise loss"

    spec: LossSpec

    def reference(self, inputs: LossInputs) -> tuple[LossOutputs, None]:
        return reference.elementwise(self.spec, inputs), None

    def _evaluate(
        self, target: Target, inputs: LossInputs, cotangent: Any, requests: list[Request]
    ) -> list[Any]:
        spec = self.spec
        constants = dict(smoothing=spec.smoothing, epsilon=spec.epsilon, delta=spec.delta)
        operands = Operands(inputs.predictions, inputs.labels, inputs.weights, cotangent)
        full = inputs.predictions.shape
        return evaluate(target, spec.real, spec.kind, constants, full, operands, requests)

    def forward(self, target: Target, inputs: LossInputs, save: bool) -> tuple[LossOutputs, None]:
        shape = () if self.spec.summed else inputs.predictions.shape
        quantities = ["value", "has_weight"] if self.spec.counts else ["value"]
        requests = [Request(quantity, shape, self.spec.real) for quantity in quantities]
        return LossOutputs(*self._evaluate(target, inputs, None, requests)), None

    def backward(
        self, target: Target, inputs: LossInputs, saved: Any, cotangents: Any, wanted: Any
    ) -> LossInputs:
        requests = {
            name: Request(quantity, x.shape, x.dtype)
            for name, quantity, x, want in zip(inputs._fields, _SLOPES, inputs, wanted, strict=True)
            if want
        }
        found = self._evaluate(target, inputs, cotangents.value, list(requests.values()))
        return LossInputs(**dict(zip(requests, found, strict=True)))
