"""Launches the kernels of the losses over classes, which are in native/kernels/loss/."""

import dataclasses
import math
from collections.abc import Set

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import Tree, summed_to
from ..._jax.call import Call
from ..._jax.operation import Target
from ..._jax.pieces import Pieces, up_to_last_cut
from ..._msl.params import Fields
from ..._msl.variants import Layout
from ..._plan.builder import dtype_option, launch_sums
from ..._plan.device import REDUCED_REALS, is_static
from ..._plan.geometry.choice import pack_size_for
from ..._plan.geometry.classes import ClassGeometry, Regime
from ..._plan.geometry.walk import Extent, Walk, describe_broadcast
from ..._plan.plan import Buffer
from ..elementwise import launch_sum
from .spec import (
    COSINE,
    Inputs,
    LossInputs,
    LossOutputs,
    LossSpec,
    Outputs,
    SoftmaxSaved,
    Statistics,
    has_indices,
)

# The size of the struct Top, with its padding.
_TOP_REALS = 2


class ClassLossCall(Call):
    def __init__(
        self,
        target: Target,
        spec: LossSpec,
        inputs: Inputs,
        in_place_classes: int | None = None,
    ) -> None:
        """With `in_place_classes`, one launch runs the forward and backward passes, and any classes
        beyond that number are padding."""
        super().__init__(target, spec.real)
        self.spec = spec
        self.given: LossInputs[Buffer] = LossInputs(**self.operands(inputs._asdict()))
        self.has_masses = spec.has_masses(inputs)
        self.shape = inputs.predictions.shape
        self.terms_shape = spec.terms_shape(self.shape)
        self.is_one_hot = spec.is_one_hot(inputs)
        has_options = spec.soft_cap is not None or spec.z_loss != 0 or spec.all_classes is not None
        self.geometry = ClassGeometry(
            self.setting,
            *Extent.around(self.shape, spec.channel_axis)[:3],
            element_bytes=inputs.predictions.dtype.itemsize,
            pack_size=pack_size_for([self.given.predictions, self.given.labels]),
            has_dense_labels=not has_indices(inputs),
            is_plain=self.is_one_hot and not has_options,
            in_place=in_place_classes is not None,
            may_be_ragged=spec.kind != COSINE and in_place_classes is None,
            may_overhang=target.items == 1 and inputs.class_weights is None,
        )
        self.unpadded_classes = in_place_classes or self.geometry.classes

    def _params(self, walk: Walk, weights: Buffer | None, flags: Fields) -> Fields:
        spec, given, geometry = self.spec, self.given, self.geometry
        is_dense = geometry.has_dense_labels
        class_broadcast, per_class = describe_broadcast(
            given.class_weights, self.shape, walk.variant
        )
        broadcast_kind, per_position = describe_broadcast(weights, self.terms_shape, walk.variant)
        is_aligned = walk.variant.layout is Layout.ALIGNED
        adds_softmax = spec.z_loss != 0 or flags.get("has_logsumexp_cotangent", False)
        has_extras = spec.soft_cap is not None or adds_softmax
        one_hot = self.is_one_hot
        if spec.all_classes is not None:
            # Only the fast path of loss_rows_backward accepts an index outside the shard.
            one_hot &= "cotangent_broadcast" in flags and geometry.regime is Regime.ROWS
        options: Fields = dict(
            cosine=spec.kind == COSINE,
            one_hot=one_hot and (not has_extras or geometry.regime is Regime.ROWS),
            capped=spec.soft_cap is not None,
            has_z_loss=spec.z_loss != 0,
            sliced=spec.all_classes is not None,
            has_padding=self.unpadded_classes != geometry.classes,
            staged=geometry.regime is Regime.STAGED,
            padded=geometry.is_padded,
            end_to_end=geometry.regime is Regime.END_TO_END,
            ragged=geometry.is_ragged and is_aligned,
            overhangs=geometry.overhangs and is_aligned,
            y_dtype=dtype_option(given.predictions),
            label_dtype=dtype_option(given.labels if is_dense else None),
            class_weight_dtype=dtype_option(given.class_weights),
            class_weight_broadcast=class_broadcast,
            weight_dtype=dtype_option(weights),
            weight_broadcast=broadcast_kind,
            **flags,
        )
        return dict(
            options=options,
            walk=walk.params,
            class_weights=per_class,
            weights=per_position,
            positions=geometry.positions,
            inner=geometry.inner,
            classes=geometry.classes,
            unpadded_classes=self.unpadded_classes,
            slices=geometry.slices,
            ignores=spec.ignore_index is not None,
            ignore_index=spec.ignore_index or 0,
            smoothing=spec.smoothing,
            smoothed_floor=spec.smoothed_floor(self.unpadded_classes),
            z_loss=spec.z_loss,
            cap=dict(limit=spec.soft_cap or 0.0, of_minus_infinity=spec.capped_minus_infinity),
            out_of_range=0.0 if spec.allows_any_index else math.nan,
            largest_real=float(np.finfo(spec.real).max),
        )

    def _launch(
        self, kernel: str, walk: Walk, flags: Fields, reduces: bool, **buffers: Buffer | None
    ) -> None:
        given, is_merging = self.given, flags.get("phase") == "merge_slices"
        buffers |= dict(y=given.predictions, labels=given.labels, class_weights=given.class_weights)
        self.launch(
            kernel,
            walk.grid if is_merging else dataclasses.replace(walk.grid, cost=math.prod(self.shape)),
            self._params(walk, buffers.get("weights"), flags),
            buffers,
            self.geometry.threadgroup_reals(walk, reduces),
        )

    @property
    def _kernel(self) -> str:
        if self.geometry.in_place:
            return "loss_rows_in_place"
        return "loss_rows" if self.geometry.regime is Regime.ROWS else "loss_positions"

    def top_outputs(self) -> dict[str, Buffer]:
        if not self.spec.returns_argmax:
            return {}
        tops = self.output("tops", self.terms_shape, np.int32)
        return dict(tops=tops, top_logits=self.output("top_logits", self.terms_shape))

    def launch_forward(self, flags: Fields, **buffers: Buffer | None) -> None:
        geometry, finds_tops = self.geometry, "tops" in buffers
        walk = geometry.forward_walk()
        measuring = dict(chained=geometry.is_chained, finds_tops=finds_tops)
        if geometry.slices == 1:
            return self._launch(self._kernel, walk, {**flags, **measuring}, True, **buffers)
        shape = geometry.positions, geometry.slices
        slices = dict(slices=self.scratch("slices", (*shape, REDUCED_REALS)))
        if finds_tops:
            slices["slice_tops"] = self.scratch("slice_tops", (*shape, _TOP_REALS))
        self._launch(self._kernel, walk, dict(measuring, phase="measure_slices"), True, **slices)
        merging = dict(flags, phase="merge_slices", finds_tops=finds_tops)
        buffers |= {name: buffer.as_input() for name, buffer in slices.items()}
        self._launch(self._kernel, geometry.merging_walk(), merging, True, **buffers)

    def forward(self, save: bool) -> tuple[LossOutputs[Buffer], SoftmaxSaved[Buffer] | None]:
        spec, saved, tops = self.spec, None, self.top_outputs()
        buffers = dict(weights=self.given.weights, **tops)
        if save and spec.kind != COSINE:
            names = SoftmaxSaved._fields[: 3 if self.has_masses else 2]
            saved = SoftmaxSaved(*(self.output(name, self.terms_shape) for name in names))
            buffers |= saved._asdict()
        flags = dict(summed=spec.summed, count_weights=spec.counts == "weights", saves=bool(saved))
        if not spec.summed:
            terms = self.output("terms", self.terms_shape)
            self.launch_forward(flags, terms=terms, **buffers)
            return LossOutputs(terms, **tops), saved
        partials_shape = (1, self.geometry.terms_walk().grid.threadgroups, 1, 1)
        sums, counts = (self.scratch(name, partials_shape) for name in ("sums", "counts"))
        self.launch_forward(flags, terms=sums, counts=counts, **buffers)
        total = self.output("sum", ())
        count = self.output("count", ()) if spec.counts else None
        launch_sums(self, [(sums, total), (counts, count)] if count else [(sums, total)])
        return LossOutputs(total, count, **tops), saved

    def backward(
        self,
        saved: Statistics | None,
        cotangent: jax.Array,
        logsumexp_cotangent: jax.Array | None,
        wanted: Set[str],
    ) -> dict[str, Buffer]:
        incoming = self.operand("cotangent", cotangent)
        out = {
            name: self.output(f"d{name}", buffer.shape, buffer.dtype)
            for name, buffer in self.given._asdict().items()
            if name in wanted
        }
        if "weights" in wanted:
            # This gradient is seldom wanted, so the unweighted terms are computed again, not saved.
            terms = self.scratch("terms", self.terms_shape)
            self.launch_forward({}, terms=terms)
            launch_sum(self, terms, out["weights"], incoming)
        if wanted == {"weights"}:
            return out

        if wanted & {"labels", "class_weights"}:
            self.geometry = dataclasses.replace(self.geometry, may_be_ragged=False)
        per_element = None
        if "class_weights" in wanted:
            per_element = self.scratch("dclass_weights", self.shape)
        self._launch(
            f"{self._kernel}_backward",
            self.geometry.backward_walk(),
            dict(
                cotangent_broadcast="scalar" if self.spec.summed else "full",
                has_logsumexp_cotangent=logsumexp_cotangent is not None,
                y_gradient="predictions" in wanted,
                label_gradient="labels" in wanted,
                class_weight_gradient="class_weights" in wanted,
            ),
            reduces=False,
            weights=self.given.weights,
            cotangent=incoming,
            dy=out.get("predictions"),
            dlabels=out.get("labels"),
            dclass_weights=per_element,
            **self.operands(saved._asdict() if saved else {}),
            **self.operands(dict(logsumexp_cotangent=logsumexp_cotangent)),
        )
        if per_element is not None:
            launch_sum(self, per_element, out["class_weights"])
        return out


_Saved = Statistics | None

# A row of this many classes is enough work to be an item by itself.
LONG_ROW = 256


def _piece_counts(target: Target, shape: tuple[int, ...], class_axis: int) -> tuple[int, ...]:
    if not is_static(shape):
        return ()

    def count(size: int) -> int:
        # Only pieces of size 1 fit an uneven sharding, such as that of `logits[:, :-1]`.
        is_uneven = size > target.devices and size % target.devices
        return size if is_uneven and shape[class_axis] >= LONG_ROW else target.piece_count(size)

    return up_to_last_cut(1 if axis == class_axis else count(n) for axis, n in enumerate(shape))


class _Positions:
    """Cuts the positions into `Pieces`, for an Auto mesh or a symbolic batch size.

    All arrays need the same rank for that, so per-position ones get a class axis of size 1.
    """

    def __init__(self, target: Target, spec: LossSpec, inputs: Inputs) -> None:
        self.spec, self.shape = spec, inputs.predictions.shape
        self.terms_shape = spec.terms_shape(self.shape)
        counts = _piece_counts(target, self.shape, spec.channel_axis)
        if len(counts) > 1 and inputs.weights is not None:
            # The weights are small. If no array broadcasts, the logits are cut without a copy.
            inputs = inputs._replace(weights=jnp.broadcast_to(inputs.weights, self.terms_shape))
        self.inputs = self.with_class_axis(inputs)
        if spec.channel_axis < len(counts):
            self.pieces = Pieces(target, self.shape[: len(counts)], counts)
        else:
            lead = self.shape if spec.channel_axis else ()
            self.pieces = Pieces.of(target, lead, counts, self.inputs)
        joined = len(self.shape) - len(self.pieces.piece_shape(self.shape))
        self.of_piece = dataclasses.replace(spec, channel_axis=spec.channel_axis - joined)

    def shape_with_class_axis(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis, is_terms = self.spec.channel_axis, len(shape) == len(self.terms_shape) > 0
        return (*shape[:axis], 1, *shape[axis:]) if is_terms else shape

    def with_class_axis(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x.reshape(self.shape_with_class_axis(x.shape)), tree)

    def without_class_axis(self, tree: Tree) -> Tree:
        axis = self.of_piece.channel_axis
        return jax.tree.map(lambda x: x.squeeze(axis) if x.ndim else x, tree)

    def call(self, target: Target, piece: Inputs) -> ClassLossCall:
        names = ["weights", "labels"] if has_indices(piece) else ["weights"]
        squeezed = {name: self.without_class_axis(getattr(piece, name)) for name in names}
        return ClassLossCall(target, self.of_piece, piece._replace(**squeezed))

    def join(self, stacked: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.pieces.join(stacked, self.shape_with_class_axis(shape)).reshape(shape)


def run_forward(
    target: Target, spec: LossSpec, inputs: Inputs, save: bool
) -> tuple[Outputs, _Saved]:
    cut = _Positions(target, spec, inputs)

    def run(target: Target, piece: Inputs) -> tuple[Outputs, _Saved]:
        call = cut.call(target, piece)
        return call.run(call.forward(save))

    outputs, saved = cut.pieces.map(run, cut.inputs)
    sums, rest = outputs[:2], (outputs[2:], saved)
    sums = jax.tree.map(lambda x: cut.join(x, () if spec.summed else cut.terms_shape), sums)
    per_position, saved = jax.tree.map(lambda x: cut.join(x, cut.terms_shape), rest)
    return LossOutputs._make((*sums, *per_position)), saved


def run_backward(
    target: Target,
    spec: LossSpec,
    inputs: Inputs,
    saved: _Saved,
    cotangents: Outputs,
    wanted: Set[str],
) -> dict[str, jax.Array]:
    cut = _Positions(target, spec, inputs)

    def run(target: Target, operands: tuple[Inputs, _Saved, Outputs]) -> dict[str, jax.Array]:
        call = cut.call(target, operands[0])
        saved, cotangents = cut.without_class_axis(operands[1:])
        return call.run(call.backward(saved, cotangents.value, cotangents.logarithms, wanted))

    of_positions = cut.with_class_axis(
        (saved, LossOutputs(cotangents.value, logarithms=cotangents.logarithms))
    )
    stacked = cut.pieces.map(run, (cut.inputs, *of_positions))
    found = {name: cut.join(x, getattr(cut.inputs, name).shape) for name, x in stacked.items()}
    if "weights" in found and inputs.weights is not None:
        summed = summed_to(found["weights"], cut.shape_with_class_axis(inputs.weights.shape))
        found["weights"] = summed.reshape(inputs.weights.shape)
    return found
