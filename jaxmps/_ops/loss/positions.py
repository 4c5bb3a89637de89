"""Runs the kernels of a loss over classes on pieces of its positions."""

import dataclasses
from collections.abc import Set
from typing import TypeVar

import jax
import jax.numpy as jnp

from ..._jax.arrays import is_static, summed_to
from ..._jax.pieces import Pieces, up_to_last_cut
from ..._jax.target import Target
from .launches import ClassLossCall
from .spec import LossInputs, LossOutputs, LossSpec, SoftmaxSaved, has_indices

_Inputs = LossInputs[jax.Array]
_Outputs = LossOutputs[jax.Array]
_Saved = SoftmaxSaved[jax.Array] | None
_Tree = TypeVar("_Tree")

# A row of this many classes is enough work for one item.
LONG_ROW = 256


def _piece_counts(target: Target, shape: tuple[int, ...], class_axis: int) -> tuple[int, ...]:
    if not is_static(shape):
        return ()

    def count(size: int) -> int:
        # Only single entries can follow an uneven split, such as that of `logits[:, :-1]`.
        is_uneven = size > target.devices and size % target.devices
        return size if is_uneven and shape[class_axis] >= LONG_ROW else target.piece_count(size)

    return up_to_last_cut(1 if axis == class_axis else count(n) for axis, n in enumerate(shape))


class _Positions:
    """Arrays of the terms' rank get a class axis of size 1 for the cut, and lose it afterwards."""

    def __init__(self, target: Target, spec: LossSpec, inputs: _Inputs) -> None:
        self.spec, self.shape = spec, inputs.predictions.shape
        self.terms_shape = spec.terms_shape(self.shape)
        counts = _piece_counts(target, self.shape, spec.channel_axis)
        if len(counts) > 1 and inputs.weights is not None:
            # They are few, and rows that are all alike need no copy.
            inputs = inputs._replace(weights=jnp.broadcast_to(inputs.weights, self.terms_shape))
        self.inputs = self.ranked(inputs)
        if spec.channel_axis < len(counts):
            self.pieces = Pieces(target, self.shape[: len(counts)], counts)
        else:
            lead = self.shape if spec.channel_axis else ()
            self.pieces = Pieces.of(target, lead, counts, self.inputs)
        joined = len(self.shape) - len(self.pieces.piece_shape(self.shape))
        self.of_piece = dataclasses.replace(spec, channel_axis=spec.channel_axis - joined)

    def ranked_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis, is_terms = self.spec.channel_axis, len(shape) == len(self.terms_shape) > 0
        return (*shape[:axis], 1, *shape[axis:]) if is_terms else shape

    def ranked(self, tree: _Tree) -> _Tree:
        return jax.tree.map(lambda x: x.reshape(self.ranked_shape(x.shape)), tree)

    def per_position(self, tree: _Tree) -> _Tree:
        """Undoes `ranked` in a piece."""
        axis = self.of_piece.channel_axis
        return jax.tree.map(lambda x: x.squeeze(axis) if x.ndim else x, tree)

    def call(self, target: Target, piece: _Inputs) -> ClassLossCall:
        names = ["weights", "labels"] if has_indices(piece) else ["weights"]
        squeezed = {name: self.per_position(getattr(piece, name)) for name in names}
        return ClassLossCall(target, self.of_piece, piece._replace(**squeezed))

    def join(self, stacked: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.pieces.join(stacked, self.ranked_shape(shape)).reshape(shape)


def forward(target: Target, spec: LossSpec, inputs: _Inputs, save: bool) -> tuple[_Outputs, _Saved]:
    cut = _Positions(target, spec, inputs)

    def run(target: Target, piece: _Inputs) -> tuple[_Outputs, _Saved]:
        call = cut.call(target, piece)
        return call.run(call.forward(save))

    outputs, saved = cut.pieces.map(run, cut.inputs)
    return (
        jax.tree.map(lambda x: cut.join(x, () if spec.summed else cut.terms_shape), outputs),
        jax.tree.map(lambda x: cut.join(x, cut.terms_shape), saved),
    )


def backward(
    target: Target,
    spec: LossSpec,
    inputs: _Inputs,
    saved: _Saved,
    cotangents: _Outputs,
    wanted: Set[str],
) -> dict[str, jax.Array]:
    cut = _Positions(target, spec, inputs)

    def run(target: Target, operands: tuple[_Inputs, _Saved, _Outputs]) -> dict[str, jax.Array]:
        call, (saved, cotangents) = cut.call(target, operands[0]), cut.per_position(operands[1:])
        return call.run(call.backward(saved, cotangents.value, cotangents.logarithms, wanted))

    of_positions = cut.ranked((saved, cotangents._replace(divisor=None, maxima=None)))
    stacked = cut.pieces.map(run, (cut.inputs, *of_positions))
    found = {name: cut.join(x, getattr(cut.inputs, name).shape) for name, x in stacked.items()}
    if "weights" in found and inputs.weights is not None:
        ranked_shape = cut.ranked_shape(inputs.weights.shape)
        found["weights"] = summed_to(found["weights"], ranked_shape).reshape(inputs.weights.shape)
    return found
