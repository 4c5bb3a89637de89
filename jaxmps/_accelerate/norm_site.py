"""A norm site, with the operations fused into it, and the call that replaces it.

The first half works out from a norm's axes which of jaxmps's norms can compute it, and in what
layout. There, `kept` is the digits (see views.py) of the result's index along which the statistics
vary, and `varying` is those along which the parameters vary.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._ops.activation import Activation
from .._ops.norm import channel_api as norms
from .._ops.norm import row_norms as row_norms
from .._ops.norm.moments import Moments
from .graph import Arrays, JaxprValue
from .sites import Operand, Property, Site, arithmetic_type, described, rearranged, reason_against
from .views import Access, Axes, Chain, Digits, flat_index, row_major, size_of, split_at


class Form(NamedTuple):
    """One way to lay a norm's arrays out for one of jaxmps's functions."""

    kind: str  # "row", "batch", "instance" or "group"
    axes: Axes  # the axes of x, as the function receives it
    feature_axes: Sequence[int]  # the axes of a row, or the channel axis
    parameter_axes: Sequence[int]  # the axes along which gamma and beta may vary
    options: Mapping[str, int | range]  # keyword arguments of the function
    is_natural: bool = False  # the rows are last, and the parameters suggest no other norm


class _SplitAxes(NamedTuple):
    """The result's axes, split into pieces that are each either wholly kept or wholly reduced."""

    all: Digits
    kept: Digits
    varying: Digits  # the pieces along which the parameters vary

    @classmethod
    def of(cls, shape: Sequence[int], kept: Digits, varying: Digits) -> "_SplitAxes | None":
        pieces = split_at(itertools.chain(*row_major(shape)), kept)
        if pieces is None:
            return None

        def touching(digits: Digits) -> Digits:
            return tuple(piece for piece in pieces if any(map(piece.overlaps, digits)))

        return cls(pieces, touching(kept), touching(varying))

    @property
    def reduced(self) -> Digits:
        return tuple(piece for piece in self.all if piece not in self.kept)


def _one_axis_each(digits: Digits) -> Axes:
    return tuple((digit,) for digit in digits)


def _row_form(pieces: _SplitAxes, has_parameters: bool) -> Form | None:
    if not (row := pieces.reduced):
        return None
    ordered = pieces.kept + row
    is_plain = {*row} <= {*pieces.varying} if has_parameters else len(row) == 1
    last = range(len(pieces.kept), len(ordered))
    is_natural = is_plain and ordered == pieces.all
    axes = _one_axis_each(ordered)
    return Form("row", axes, last, range(len(axes)), dict(axis=last), is_natural)


def _channels(shape: Sequence[int], pieces: _SplitAxes) -> tuple[Digits, Digits]:
    """Returns the pieces that index the groups, and those that index the channels of a group."""
    within = tuple(piece for piece in pieces.reduced if piece in pieces.varying)
    if not within:
        axis_ends = {axis[0].end for axis in row_major(shape) if axis}
        within = tuple(piece for piece in pieces.reduced if piece.end not in axis_ends)
    if not within:
        return pieces.kept[-1:], ()
    is_first_axis = pieces.kept[:1] == pieces.all[:1] and pieces.all[0] not in pieces.varying
    candidates = pieces.kept[1:] if is_first_axis and pieces.varying else pieces.kept
    return tuple(piece for piece in candidates if piece.unit == within[0].end), within


def _channel_form(shape: Sequence[int], pieces: _SplitAxes, channels_last: bool) -> Form | None:
    groups, within = _channels(shape, pieces)
    channels = groups + within
    images = tuple(piece for piece in pieces.kept if piece not in groups)
    pixels = tuple(piece for piece in pieces.reduced if piece not in within)
    if not channels or not pixels or len(within) > 1:
        return None
    before = tuple(piece for piece in pixels if channels_last or piece.unit > channels[0].unit)
    axes = (*_one_axis_each(before), channels, *_one_axis_each(pixels[len(before) :]))
    if not images and not within:
        axis = len(before)
        return Form("batch", axes, [axis], [axis], dict(channel_axis=axis))
    axis = len(before) + 1
    options = dict(channel_axis=axis) | (dict(num_groups=size_of(groups)) if within else {})
    return Form("group" if within else "instance", (images, *axes), [axis], [0, axis], options)


_Results = jax.Array | tuple[jax.Array, jax.Array | Moments]

# A second gamma and beta follow the first, as when a diffusion model modulates a norm's result.
_PARAMETERS = ("gamma", "beta", "second gamma", "second beta", "mean", "variance")
# Together these make the `branch_scale`: a gate or LayerScale, and what dropout and drop-path add.
FACTORS, DIVISOR = ("branch_scale", "second branch_scale"), "branch divisor"
# This is False where a branch is kept, and so is the opposite of `branch_mask`.
DROPPED = "branch dropped"
_BRANCH_PARAMETERS = ("branch_bias", *FACTORS, DIVISOR)
BRANCH_PARTS = (*_BRANCH_PARAMETERS, "branch_mask", DROPPED)
# A *shift* is added to x and has a parameter's shape, like a bias or a time embedding.
SHIFTS = ("shift", "second shift")
# What `explain` calls the arrays that are fused.
_FUSED = {
    **dict.fromkeys(SHIFTS, "shift"),
    **dict.fromkeys(["second gamma", "second beta"], "modulation"),
    "residual": "residual",
    "branch_bias": "branch_bias",
    **dict.fromkeys([*FACTORS, DIVISOR], "branch_scale"),
    **dict.fromkeys(["branch_mask", DROPPED], "branch_mask"),
}
# A parameter is broadcast along the feature axes. x must still be this many times larger.
_MIN_SIZE_RATIO = 4

_IMAGE_PROPERTIES = {Property.FLOAT64, Property.MORE_VARYING, Property.RESIDUAL, Property.SHIFT}
# The properties that each kind of norm supports.
_SUPPORTED = {
    "row": {Property.FLOAT64, Property.MORE_VARYING}
    | {Property.UNCENTRED, Property.SUM_BEFORE, Property.TRACED_EPSILON},
    "instance": _IMAGE_PROPERTIES,
    "group": _IMAGE_PROPERTIES,
    "batch": _IMAGE_PROPERTIES
    | {Property.GIVEN_STATISTICS, Property.RETURNED_STATISTICS}
    | {Property.NAMED_AXIS, Property.SPLIT_REDUCTION},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormSite(Site):
    """Computes `activation(gamma * standardised(x + branch + shifts) + beta + residual)`."""

    arrays: Mapping[str, Chain]  # keyed by the argument names of jaxmps's functions
    kept: Digits  # the digits of the result's index along which the statistics vary
    epsilon: float | JaxprValue  # the second if it is traced
    is_centred: bool = True
    axis_names: tuple[Hashable, ...] = ()
    activation: Activation = None
    # The by-products, each with its name: "mean", "variance", "count", "total" (x + branch) or "y".
    extras: Mapping[Access, str] = dataclasses.field(default_factory=dict)
    backend: str | None = None
    channels_last: bool = False  # whether to transpose the channels to the last axis

    @property
    def is_frozen(self) -> bool:
        return "mean" in self.arrays

    @property
    def is_own(self) -> bool:
        return bool(self.own_nodes)

    @property
    def _required(self) -> set[Property]:
        """The properties that a kind of norm must support in order to compute this formula."""
        has = {
            Property.UNCENTRED: not self.is_centred,
            Property.NAMED_AXIS: bool(self.axis_names),
            Property.GIVEN_STATISTICS: self.is_frozen,
            Property.RETURNED_STATISTICS: bool({*self.extras.values()} - {"y", "total"}),
            Property.TRACED_EPSILON: bool(self.constants),
            Property.SUM_BEFORE: "branch" in self.arrays,
            Property.SHIFT: SHIFTS[0] in self.arrays,
            Property.RESIDUAL: "residual" in self.arrays,
        }
        return {name for name, holds in has.items() if holds}

    def properties(self) -> set[Property]:
        found = super().properties() | self._required
        split = self.operands["x"].split_axes()
        is_kept = [any(d.overlaps(k) for d in axis for k in self.kept) for axis in split]
        most = 2**31 if self.form.kind == "row" else 2**32
        # A named axis can only raise the count, which the function then checks for itself.
        if self.result.size >= most * size_of(self.kept):
            found.add(Property.TOO_LONG)
        if not all(is_kept):
            found.add(Property.SPLIT_REDUCTION)
        if any(is_kept) and Property.RETURNED_STATISTICS in found:
            found.add(Property.SPLIT_STATISTICS)
        return found

    @property
    def supported(self) -> Set[Property]:
        # Under shard_map, every result of a kernel varies over every axis that any operand does.
        # That is right for y, but would change the type of a by-product.
        return _SUPPORTED[self.form.kind] - ({Property.MORE_VARYING} if self.extras else set())

    def keeps_splits(self, devices: int) -> bool:
        """On an Auto mesh, the norms' kernels keep only the leading axes sharded."""
        return False

    def _forms(self) -> list[Form]:
        """Returns the layouts that fit this norm's axes, best first."""
        varying = [self.arrays[name][-1].digits for name in _PARAMETERS if name in self.arrays]
        digits = tuple(digit for digits in varying for digit in digits)
        if (pieces := _SplitAxes.of(self.result.shape, self.kept, digits)) is None:
            return []
        rows = _row_form(pieces, bool(digits))
        channels = _channel_form(self.result.shape, pieces, self.channels_last)
        # A natural row norm gets no other layout, unless it needs what only batch norm supports.
        if rows and rows.is_natural and self._required <= _SUPPORTED["row"] | _IMAGE_PROPERTIES:
            return [rows]
        return [form for form in (channels, rows) if form]

    def _operands_in(self, form: Form) -> dict[str, Operand] | None:
        found = {name: Operand.best_of(chain, form.axes) for name, chain in self.arrays.items()}
        operands = {name: operand for name, operand in found.items() if operand}
        if len(operands) < len(found):
            return None
        whole = (operands[name] for name in ("x", "branch", "residual") if name in operands)
        if not all(operand.is_whole for operand in whole):
            return None
        names = (*_PARAMETERS, *SHIFTS, *_BRANCH_PARAMETERS)
        parameters = [operands[name] for name in names if name in operands]
        spanned = {i for i, axis in enumerate(form.axes) if any(p.spans(axis) for p in parameters)}
        size = size_of(flat_index(form.axes[i] for i in spanned | {*form.feature_axes}))
        is_small = spanned <= {*form.feature_axes} or size * _MIN_SIZE_RATIO <= self.result.size
        outputs_fit = all(Operand.of(access, form.axes) for access in self._outputs)
        return operands if is_small and outputs_fit and spanned <= {*form.parameter_axes} else None

    @functools.cached_property
    def _fit(self) -> tuple[Form, dict[str, Operand]] | None:
        forms = (form for form in self._forms() if self._required <= _SUPPORTED[form.kind])
        fits = ((form, self._operands_in(form)) for form in forms)
        return next(((form, operands) for form, operands in fits if operands), None)

    @property
    def form(self) -> Form:
        assert self._fit
        return self._fit[0]

    @property
    def operands(self) -> dict[str, Operand]:
        assert self._fit
        return self._fit[1]

    @property
    def by_products(self) -> Sequence[JaxprValue]:
        return [access.value for access in self.extras]

    @property
    def _outputs(self) -> list[Access]:
        return [Access.whole(self.result), *self.extras]

    @property
    def constants(self) -> Sequence[JaxprValue]:
        return [self.epsilon] if isinstance(self.epsilon, JaxprValue) else []

    def inputs(self) -> list[JaxprValue]:
        operands = self.operands["x"], *self.operands.values()
        return [*(operand.value for operand in operands), *self.constants]

    def obstacle(self) -> str | None:
        if self._fit:
            return super().obstacle()
        # Only batch norm takes given statistics, and otherwise the row form is the most general.
        closest = self._forms()[:1] if self.is_frozen else self._forms()[-1:]
        unsupported = {p for form in closest for p in self._required - _SUPPORTED[form.kind]}
        return reason_against(unsupported) or "no kernel supports its axes"

    @property
    def function(self) -> str:
        if self.form.kind == "row":
            name = "layer_norm" if self.is_centred else "rms_norm"
            return f"add_{name}" if "branch" in self.arrays else name
        return f"{self.form.kind}_norm" + "_inference" * self.is_frozen

    @property
    def title(self) -> str:
        kind = self.function.removeprefix("add_") if self._fit else "norm"
        name = kind.replace("_inference", ", frozen,").replace("_", " ").replace("rms", "RMS")
        return f"{name} of {described(self.arrays['x'][-1].value, self.result.shape)}"

    @property
    def is_modulated(self) -> bool:
        """Whether gamma or beta differs from one example to the next."""
        parameters = (self.operands[name] for name in ("gamma", "beta") if name in self.arrays)
        is_batch = 0 not in self.form.feature_axes
        return is_batch and any(parameter.spans(self.form.axes[0]) for parameter in parameters)

    @property
    def replacement(self) -> str:
        activation = self.activation[0] if isinstance(self.activation, tuple) else self.activation
        fused = [*dict.fromkeys(word for name, word in _FUSED.items() if name in self.arrays)]
        fused += ["modulation"] * (self.is_modulated and "modulation" not in fused)
        fused += [str(activation)] if activation else []
        condition = ", unless its epsilon is differentiated" if self.constants else ""
        return " + ".join([f"jaxmps.{self.function}", *fused]) + condition

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        form = self.form
        given = {name: operand(arrays) for name, operand in self.operands.items()}
        shifts = [given.pop(name) for name in SHIFTS if name in given]
        given = _combined(given, real := arithmetic_type(self.nodes))
        if real == "float64":
            # The functions compute in the type of their widest argument.
            given["gamma"] = jnp.asarray(given.get("gamma", 1), "float64")
        options: dict[str, object] = {"gamma": None, "beta": None, **given, **form.options}
        options.update(epsilon=self.epsilon, activation=self.activation)
        options.update(dtype=self.result.dtype, backend=self.backend)
        if self.axis_names:
            options["axis_name"] = self.axis_names
        function = getattr(row_norms if form.kind == "row" else norms, self.function)
        if isinstance(self.epsilon, JaxprValue):
            options["epsilon"] = arrays[self.epsilon]
            function = functools.partial(row_norms.with_traced_epsilon, self.function)
        results = _call_with_shifts(function, shifts, given, options)
        y, *more = results if isinstance(results, tuple) else (results,)
        named = dict(y=y)
        for extra in more:
            named |= extra._asdict() if isinstance(extra, Moments) else dict(total=extra)
        made = [named[name] for name in ("y", *self.extras.values())]
        channels = [form.axes[axis] for axis in form.feature_axes]
        return [
            rearranged(array, form.axes if array.ndim == len(form.axes) else channels, access)
            for array, access in zip(made, self._outputs, strict=True)
        ]


def _combined(arrays: Mapping[str, jax.Array], real: np.dtype) -> dict[str, jax.Array]:
    """Combines the small arrays that the functions take as one argument."""
    given = {**arrays}
    if "second gamma" in given:
        factor = given.pop("second gamma").astype(real)
        given["gamma"] = given.get("gamma", 1) * factor
        if "beta" in given:
            given["beta"] *= factor
    if "second beta" in given:
        given["beta"] = given.get("beta", 0) + given.pop("second beta").astype(real)
    if FACTORS[1] in given:
        given["branch_scale"] *= given.pop(FACTORS[1]).astype(real)
    if DIVISOR in given:
        given["branch_scale"] = given.get("branch_scale", 1) / given.pop(DIVISOR).astype(real)
    if DROPPED in given:
        given["branch_mask"] = ~given.pop(DROPPED)
    return given


def _call_with_shifts(
    norm: Callable[..., _Results],
    shifts: Sequence[jax.Array],
    arrays: Mapping[str, jax.Array],
    options: Mapping[str, object],
) -> _Results:
    """Calls `norm(**options)` as if the shifts were added to x, without storing that sum.

    `arrays` holds those of the options that are arrays, all of x's rank.
    """
    if not shifts:
        return norm(**options)
    real = jnp.result_type("float32", arrays["x"].dtype, *(term.dtype for term in shifts))
    shift = sum((term.astype(real) for term in shifts[1:]), shifts[0].astype(real))
    if "num_groups" in options:
        return norms.shifted_group_norm(shift=shift, **options)  # type: ignore[arg-type]
    if "mean" in arrays:
        return norm(**{**options, "mean": arrays["mean"] - shift})
    # Subtracting each channel's mean cancels the shift, unless the shift is not finite.
    zero_or_nan = lax.stop_gradient(lax.sub(shift, shift))
    results = norm(**{**options, "beta": arrays.get("beta", 0) + zero_or_nan})
    if not isinstance(results, tuple):
        return results
    y, (mean, variance, count) = results
    return y, Moments(mean + shift.ravel(), variance + zero_or_nan.ravel(), count)
