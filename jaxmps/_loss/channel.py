"""The losses with one term per position. See native/kernels/channel_loss.h."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._elementwise import launch_sum, spans_axis_0
from .._geometry import broadcast, cpu
from .._geometry.choice import choose_walk, pack_width
from .._geometry.partials import launch_sums
from .._geometry.walk import Extent, Purpose, Walk, ceil_div, power_of_two_below
from .._operation import Operation
from .._runtime.plan import Buffer, Plan, stored_type
from .._runtime.target import Target, join_shards
from . import reference
from .spec import COSINE, LossInputs, LossOutputs, LossSpec

# Up to this many adjacent classes, a lane takes a whole row.
_SHORT_ROW_ON_CPU = 512
# With fewer classes than this, a CPU gathers them faster than it sums along rows.
_PACKED_ROW = 5
_SHORT_ROW_ON_GPU = 128
_STAGE_BYTES = 22 << 10
# With fewer positions than this, a GPU needs a thread for each.
_POSITIONS_FOR_WIDE_PACKS = 1 << 18


class _LossPlan(Plan):
    def __init__(self, target: Target, spec: LossSpec, inputs: LossInputs) -> None:
        super().__init__(target, spec.real)
        self.spec = spec
        self.at = LossInputs(*map(self.input, LossInputs._fields, inputs))
        self.shape = inputs.predictions.shape
        self.terms_shape = spec.terms_shape(self.shape)
        self.outer, self.classes, self.inner, _ = Extent.around(self.shape, spec.channel_axis)
        self.positions = self.outer * self.inner
        short = _SHORT_ROW_ON_CPU if target.is_cpu else _SHORT_ROW_ON_GPU
        self.by_rows = self.inner == 1 and (self.classes > short or self.outer == 1)
        is_short = self.inner == 1 and not self.by_rows
        self.staged = is_short and not target.is_cpu
        self.packed = is_short and target.is_cpu and self.classes >= _PACKED_ROW
        self.dense = self.at.labels.dtype != np.int32
        # Rows whose length is a multiple of 32 bytes would start in few banks.
        self.padded = self.staged and self._row_bytes % 32 == 0

    @property
    def _row_bytes(self) -> int:
        return self.classes * self.at.predictions.dtype.itemsize

    @property
    def _staged_row_bytes(self) -> int:
        return self._row_bytes + 16 * self.padded

    def _walk(self, row_purpose: Purpose) -> Walk:
        width = pack_width([self.at.predictions, self.at.labels])
        if self.by_rows:
            return choose_walk(self, Extent(1, self.outer, self.classes), width, row_purpose)
        if self.staged or self.positions * self.target.items_per_device < _POSITIONS_FOR_WIDE_PACKS:
            width = 1
        extent = Extent(1, 1, self.outer) if self.inner == 1 else Extent(1, self.outer, self.inner)
        walk = choose_walk(self, extent, width, Purpose.POSITIONS)
        if self.staged:
            fitting = self.target.threadgroup_bytes // self._staged_row_bytes
            rows = power_of_two_below(min(fitting, _STAGE_BYTES // self._row_bytes))
            walk = dataclasses.replace(walk, across=min(walk.across, rows))
        if row_purpose is not Purpose.MAP:
            return walk
        if self.target.is_cpu:
            return dataclasses.replace(walk, streams=cpu.streams(self, math.prod(self.shape)))
        return dataclasses.replace(walk, reversed=True)

    def _launch(
        self, suffix: str, walk: Walk, weights: Buffer | None, flags: Any, **buffers: Buffer | None
    ) -> None:
        spec, at = self.spec, self.at
        class_spread, class_weights = broadcast.describe(at.class_weights, self.shape, walk.variant)
        spread, weights_shape = broadcast.describe(weights, self.terms_shape, walk.variant)
        options = dict(
            cosine=spec.kind == COSINE,
            one_hot=not self.dense and spec.smoothing == 0 and at.class_weights is None,
            staged=self.staged,
            padded=self.padded,
            packed=self.packed,
            y_type=stored_type(at.predictions),
            label_type=stored_type(at.labels if self.dense else None),
            class_weight_type=stored_type(at.class_weights),
            class_weight_spread=class_spread,
            weight_type=stored_type(weights),
            weight_spread=spread,
            **flags,
        )
        params = dict(
            options=options,
            walk=walk.params,
            class_weights=class_weights,
            weights=weights_shape,
            positions=self.positions,
            inner=self.inner,
            classes=self.classes,
            ignores=spec.ignore_index is not None,
            ignore_index=spec.ignore_index or 0,
            smoothing=spec.smoothing,
            largest_real=float(np.finfo(self.real).max),
        )
        stage_bytes = self.staged * walk.across * self._staged_row_bytes
        reduced = 0 if suffix else (5 if self.by_rows else 2)
        memory = max(ceil_div(stage_bytes, self.real.itemsize), reduced * walk.threads)
        self.launch(
            ("loss_rows" if self.by_rows else "loss_positions") + suffix,
            dataclasses.replace(walk.grid, cost=math.prod(self.shape)),
            params,
            memory,
            y=at.predictions,
            labels=at.labels,
            class_weights=at.class_weights,
            weights=weights,
            **buffers,
        )

    def forward(self, save: bool) -> tuple[LossOutputs, Any]:
        walk = self._walk(Purpose.ROWS)
        saved = {}
        if save and self.spec.kind != COSINE:
            saved = {name: self.output(name, self.terms_shape) for name in ("maxima", "ratios")}
        flags = dict(
            summed=self.spec.summed,
            count_weights=self.spec.counts == "weights",
            saves=bool(saved),
        )
        if not self.spec.summed:
            outputs = LossOutputs(self.output("terms", self.terms_shape))
            self._launch("", walk, self.at.weights, flags, terms=outputs.value, **saved)
            return outputs, tuple(saved.values()) or None
        sums, counts = (self.scratch(n, (1, walk.grid.groups, 1, 1)) for n in ("sums", "counts"))
        self._launch("", walk, self.at.weights, flags, terms=sums, counts=counts, **saved)
        outputs = LossOutputs(
            self.output("sum", ()), self.output("count", ()) if self.spec.counts else None
        )
        pairs = zip((sums, counts), outputs, strict=True)
        launch_sums(self, [pair for pair in pairs if pair[1] is not None])
        return outputs, tuple(saved.values()) or None

    def backward(self, saved: Any, cotangent: Any, wanted: LossInputs) -> LossInputs:
        cotangent = self.input("cotangent", cotangent)
        out = LossInputs(
            *(
                self.output(f"d{x.name}", x.shape, x.dtype) if want else None
                for x, want in zip(self.at, wanted, strict=True)
            )
        )
        # These gradients are seldom wanted, so what they need is computed again, not saved.
        logs = None
        if self.spec.kind != COSINE and (wanted.labels or wanted.class_weights):
            logs = self.scratch("logs", self.terms_shape)
        if logs or wanted.weights:
            terms = self.scratch("terms", self.terms_shape)
            flags = dict(saves_logs=logs is not None)
            self._launch("", self._walk(Purpose.ROWS), None, flags, terms=terms, logs=logs)
            if wanted.weights:
                launch_sum(self, terms, out.weights, cotangent)
        if not (wanted.predictions or wanted.labels or wanted.class_weights):
            return out

        per_element = self.scratch("dclass_weights", self.shape) if wanted.class_weights else None
        maxima, ratios = map(self.input, ("maxima", "ratios"), saved or (None, None))
        self._launch(
            "_backward",
            self._walk(Purpose.MAP),
            self.at.weights,
            dict(
                cotangent_spread="scalar" if self.spec.summed else "full",
                y_gradient=bool(wanted.predictions),
                label_gradient=bool(wanted.labels),
                class_weight_gradient=bool(wanted.class_weights),
            ),
            cotangent=cotangent,
            maxima=maxima,
            ratios=ratios,
            logs=logs,
            dy=out.predictions,
            dlabels=out.labels,
            dclass_weights=per_element,
        )
        if per_element is not None:
            launch_sum(self, per_element, out.class_weights)
        return out


@dataclasses.dataclass(frozen=True)
class ChannelLoss(Operation):
    FAMILY = "a loss over classes"

    spec: LossSpec

    def reference(self, inputs: LossInputs) -> tuple[LossOutputs, Any]:
        return reference.over_channels(self.spec, inputs)

    def _split(self, inputs: LossInputs) -> LossInputs:
        """Which arrays are cut along axis 0: none, if it holds the classes."""
        lead = inputs.predictions.shape[:1]
        allowed = self.spec.channel_axis != 0
        return LossInputs(
            *(allowed and x is not None and spans_axis_0(x.shape[:1], lead) for x in inputs)
        )

    def forward(self, target: Target, inputs: LossInputs, save: bool) -> tuple[LossOutputs, Any]:
        def run(target: Target, inputs: LossInputs) -> Any:
            plan = _LossPlan(target, self.spec, inputs)
            return plan.run(plan.forward(save))

        split = self._split(inputs)
        outputs, saved = target.map_shards(run, inputs, split)
        joins = split.predictions and not self.spec.summed
        saved = saved and tuple(join_shards(part, split.predictions) for part in saved)
        return LossOutputs(*(join_shards(part, joins) for part in outputs)), saved

    def backward(
        self, target: Target, inputs: LossInputs, saved: Any, cotangents: Any, wanted: Any
    ) -> LossInputs:
        def run(target: Target, operands: Any) -> LossInputs:
            inputs, saved, cotangent = operands
            plan = _LossPlan(target, self.spec, inputs)
            return plan.run(plan.backward(saved, cotangent, wanted))

        split = self._split(inputs)
        flags = (split, split.predictions, split.predictions and not self.spec.summed)
        stacked = target.map_shards(run, (inputs, saved, cotangents.value), flags)
        return LossInputs(*map(join_shards, stacked, split))
