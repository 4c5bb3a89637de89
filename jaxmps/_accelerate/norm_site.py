"""A norm that was found, with all that it has taken in, and the call that replaces it."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence, Set

import jax
import jax.numpy as jnp

from .._ops.activation import Activation
from .._ops.norm import channel_api as norms
from .._ops.norm import row_api as row_norms
from .._ops.norm.moments import Moments
from .digits import Digits, joined, size_of
from .graph import JaxprNode, JaxprValue
from .norm_forms import Form, channel_form, row_form
from .properties import Property, arithmetic_type, reason_against
from .replay import Arrays
from .shifts import of_shifted
from .sites import Operand, Site, described, moved
from .views import Access, Chain

_PARAMETERS = ("gamma", "beta", "mean", "variance")
# Terms that are added to x and have a parameter's shape, such as a bias and a time embedding.
SHIFTS = ("shift", "second shift")
# A parameter is broadcast along its row. One that then nears x's size is no parameter.
_SMALLEST_SHARE = 4

_OF_IMAGES = {Property.FLOAT64, Property.MORE_VARYING, Property.RESIDUAL, Property.SHIFT}
# By the kind of norm.
_HONOURED = {
    "row": {Property.FLOAT64, Property.MORE_VARYING, Property.UNCENTRED, Property.SUM_BEFORE},
    "instance": _OF_IMAGES,
    "group": _OF_IMAGES,
    "batch": _OF_IMAGES
    | {Property.GIVEN_STATISTICS, Property.RETURNED_STATISTICS}
    | {Property.NAMED_AXIS, Property.SPLIT_REDUCTION},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormSite(Site):
    """`activation(gamma * standardised(x + branch + shifts) + beta + residual)`."""

    arrays: Mapping[str, Chain]  # by the names of the functions' arguments
    kept: Digits  # those of the result's position along which the statistics vary
    epsilon: float
    is_centred: bool = True
    axis_names: tuple[Hashable, ...] = ()
    activation: Activation = None
    # The values that hold the mean, variance or count, the total of x and the branch, or y again.
    gives: Mapping[Access, str] = dataclasses.field(default_factory=dict)
    backend: str | None = None
    own_nodes: frozenset[JaxprNode] = (
        frozenset()
    )  # of the call, if the program already has jaxmps here
    channels_last: bool = False  # whether to move them there

    @property
    def is_frozen(self) -> bool:
        return "mean" in self.arrays

    @property
    def is_own(self) -> bool:
        return bool(self.own_nodes)

    @property
    def written_nodes(self) -> Set[JaxprNode]:
        return self.nodes - self.own_nodes

    @property
    def _of_formula(self) -> set[Property]:
        """The properties that decide which kinds of norm could serve."""
        has = {
            Property.UNCENTRED: not self.is_centred,
            Property.NAMED_AXIS: bool(self.axis_names),
            Property.GIVEN_STATISTICS: self.is_frozen,
            Property.RETURNED_STATISTICS: bool({*self.gives.values()} - {"y", "total"}),
            Property.SUM_BEFORE: "branch" in self.arrays,
            Property.SHIFT: SHIFTS[0] in self.arrays,
            Property.RESIDUAL: "residual" in self.arrays,
        }
        return {name for name, holds in has.items() if holds}

    def properties(self) -> set[Property]:
        found = super().properties() | self._of_formula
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
    def honoured(self) -> Set[Property]:
        # All of a kernel's results vary wherever any operand does, which only y may.
        return _HONOURED[self.form.kind] - ({Property.MORE_VARYING} if self.gives else set())

    def keeps_splits(self, devices: int) -> bool:
        """The kernels keep only the leading axes split."""
        return False

    def _forms(self) -> list[Form]:
        """The kernel layouts that fit this norm's axes, the best first."""
        varying = [self.arrays[name][-1].digits for name in _PARAMETERS if name in self.arrays]
        digits = [digit for digits in varying for digit in digits]
        rows = row_form(self.result.shape, self.kept, digits)
        channels = channel_form(self.result.shape, self.kept, digits, self.channels_last)
        # Rows stay rows, unless only a batch norm has what they need.
        if rows and rows.is_natural and self._of_formula <= _HONOURED["row"] | _OF_IMAGES:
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
        parameters = [operands[name] for name in (*_PARAMETERS, *SHIFTS) if name in operands]
        spanned = {i for i, axis in enumerate(form.axes) if any(p.spans(axis) for p in parameters)}
        size = size_of(joined(form.axes[i] for i in spanned | {*form.feature_axes}))
        is_small = spanned <= {*form.feature_axes} or size * _SMALLEST_SHARE <= self.result.size
        is_typed = all(Operand.of(access, form.axes) for access in self._outputs)
        return operands if is_small and is_typed and spanned <= {*form.parameter_axes} else None

    @functools.cached_property
    def _fit(self) -> tuple[Form, dict[str, Operand]] | None:
        forms = (form for form in self._forms() if self._of_formula <= _HONOURED[form.kind])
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
        return [access.value for access in self.gives]

    @property
    def _outputs(self) -> list[Access]:
        return [Access.whole(self.result), *self.gives]

    def inputs(self) -> list[JaxprValue]:
        return [operand.value for operand in (self.operands["x"], *self.operands.values())]

    def obstacle(self) -> str | None:
        if self._fit:
            return super().obstacle()
        last = self._forms()[-1:]
        unhonoured = {p for form in last for p in self._of_formula - _HONOURED[form.kind]}
        return reason_against(unhonoured) or "no kernel supports its axes"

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
    def replacement(self) -> str:
        activation = self.activation[0] if isinstance(self.activation, tuple) else self.activation
        taken = [name for name in (SHIFTS[0], "residual") if name in self.arrays]
        return " + ".join(
            [f"jaxmps.{self.function}", *taken, *[str(activation)] * bool(activation)]
        )

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        form = self.form
        given = {name: operand(arrays) for name, operand in self.operands.items()}
        shifts = [given.pop(name) for name in SHIFTS if name in given]
        if arithmetic_type(self.nodes) == "float64":
            # The functions compute in the type of their widest argument.
            given["gamma"] = jnp.asarray(given.get("gamma", 1), "float64")
        options: dict[str, object] = {"gamma": None, "beta": None, **given, **form.options}
        options.update(epsilon=self.epsilon, activation=self.activation)
        options.update(dtype=self.result.dtype, backend=self.backend)
        if self.axis_names:
            options["axis_name"] = self.axis_names
        function = getattr(row_norms if form.kind == "row" else norms, self.function)
        results = of_shifted(function, shifts, given, options) if shifts else function(**options)
        y, more = results if isinstance(results, tuple) else (results, None)
        named = dict(y=y) | (more._asdict() if isinstance(more, Moments) else dict(total=more))
        made = [named[name] for name in ("y", *self.gives.values())]
        channels = [form.axes[axis] for axis in form.feature_axes]
        return [
            moved(array, form.axes if array.ndim == len(form.axes) else channels, access)
            for array, access in zip(made, self._outputs, strict=True)
        ]
