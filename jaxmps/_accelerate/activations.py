"""Finds the activations that no norm has fused, with their biases and multipliers.

A ReLU is not worth a site: XLA fuses it into the matmul or convolution before it, and its gradient
needs only its sign.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import jax

from .._backends.choice import Request
from .._checks import Checker
from .._jax.stages import Forward
from .._ops.activate import Activate, ActivateInputs, apply_activation
from .convolutions import Convolution
from .graph import Arrays, JaxprNode, JaxprValue
from .neighbours import SMOOTH_ACTIVATIONS, applied_to, following
from .patterns import matches
from .sites import Operand, Property, Site, arithmetic_type, described, nodes_between, rearranged
from .views import (
    Access,
    Axes,
    Chain,
    Digit,
    Digits,
    chain,
    flat_index,
    is_float,
    is_view,
    rounds,
    row_major,
    split_at,
)

_FACTORS = ("x", "multiplier")
_BIAS_OF = {"x": "bias", "multiplier": "multiplier_bias"}
# Where x holds both factors, this digit says which half an element is in. No formula's counter runs
# over it.
_HALF = Digit(-2, 1, 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationSite(Site):
    """Computes `activation(x + bias) * (multiplier + multiplier_bias)`."""

    supported = frozenset({Property.MORE_VARYING})

    arrays: Mapping[str, Chain]  # keyed by the fields of `ActivateInputs`
    activation: str
    negative_slope: float = 0.0
    activated_half: int | None = None  # as in `Activate`
    backend: Request = None  # that the program's own call named

    @functools.cached_property
    def _row(self) -> Digits:
        """The digits of the result's index that form the kernel's last axis."""
        if self.activated_half is not None:
            digits = self.arrays["x"][0].digits
            return digits[digits.index(_HALF) + 1 :]
        biases = (self.arrays[name] for name in _BIAS_OF.values() if name in self.arrays)
        return next((bias[-1].digits for bias in biases), row_major(self.result.shape)[-1])

    @functools.cached_property
    def _axes(self) -> Axes | None:
        """The result's axes, as the kernel writes them."""
        axes = [split_at(axis, self._row) for axis in row_major(self.result.shape)]
        if None in axes:
            return None
        others = (
            tuple(digit for digit in axis or () if not any(map(digit.overlaps, self._row)))
            for axis in axes
        )
        return (*filter(None, others), self._row)

    @functools.cached_property
    def _operands(self) -> dict[str, Operand] | None:
        if (axes := self._axes) is None or not Operand.of(Access.whole(self.result), axes):
            return None
        row = self._row if self.activated_half is None else (_HALF, *self._row)
        found = {
            name: Operand.best_of(views, (*axes[:-1], row) if name in _FACTORS else (row,))
            for name, views in self.arrays.items()
        }
        whole = {name: operand for name, operand in found.items() if operand and operand.is_whole}
        return whole if len(whole) == len(found) else None

    @property
    def operands(self) -> dict[str, Operand]:
        assert self._operands
        return self._operands

    @property
    def factors(self) -> list[Operand]:
        return [self.operands[name] for name in _FACTORS if name in self.arrays]

    @property
    def has_channels_last(self) -> bool:
        """False if x comes from a convolution whose channels are not the kernel's last axis."""
        x = chain(self.arrays["x"][-1])[-1]
        node, axes = x.value.made_by("conv_general_dilated"), x.axes
        return not node or not axes or axes[Convolution(node).y_axes[-1]][-1:] == self._row[-1:]

    @property
    def operation(self) -> Activate:
        has_bias = not self.arrays.keys().isdisjoint(_BIAS_OF.values())
        types = arithmetic_type(self.nodes), self.result.dtype
        return Activate(self.activation, self.negative_slope, *types, has_bias, self.activated_half)

    @property
    def title(self) -> str:
        return f"{self.activation} of {described(self.arrays['x'][-1].value, self.result.shape)}"

    @property
    def replacement(self) -> str:
        has = {
            "bias": self.operation.has_bias,
            "multiplier": "multiplier" in self.arrays,
            "halves": self.activated_half is not None,
        }
        return " + ".join(["jaxmps.activate", *(name for name in has if has[name])])

    def inputs(self) -> list[JaxprValue]:
        return [self.operands[name].value for name in ActivateInputs._fields if name in self.arrays]

    def properties(self) -> set[Property]:
        found, x = super().properties(), self.operands["x"]
        row = {*x.arrangement.target[-1]}
        if self.activated_half is not None and any(row & {*axis} for axis in x.split_axes()):
            found.add(Property.SPLIT_REDUCTION)
        return found

    def obstacle(self) -> str | None:
        return super().obstacle() if self._operands else "no kernel supports its axes"

    def keeps_splits(self, devices: int) -> bool:
        """An Auto mesh may split the last axis, as in a tensor-parallel model."""
        return False

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        assert self._axes
        inputs = ActivateInputs(**{name: given(arrays) for name, given in self.operands.items()})
        backend = self.backend or Checker("accelerate").backend(None)
        y = apply_activation(self.operation, backend, inputs)
        return [rearranged(y, self._axes, Access.whole(self.result))]


_Fusion = Callable[[ActivationSite], Iterator[ActivationSite]]


def _own_activation(node: JaxprNode) -> ActivationSite | None:
    """Makes a site of the program's own call, whose factors may be the halves of one array."""
    stage, (result, *_) = node.params["stage"], node.outputs
    operation = stage.operation
    if not isinstance(stage, Forward) or not isinstance(operation, Activate):
        return None
    if operation.activated_half is not None or operation.real != arithmetic_type([node]):
        return None
    (inputs,) = jax.tree.unflatten(stage.structure, node.inputs)
    given = {name: value for name, value in inputs._asdict().items() if value is not None}
    accesses = {name: Access.whole(result).of_operand(value) for name, value in given.items()}
    return ActivationSite(
        origin=node,
        result=result,
        nodes=frozenset([node]),
        own_nodes=frozenset([node]),
        arrays={name: chain(access, exact=True) for name, access in accesses.items() if access},
        activation=operation.activation,
        negative_slope=operation.negative_slope,
        backend=stage.request,
    )


def activation_at(node: JaxprNode) -> ActivationSite | None:
    """Returns the activation that ends at this node, if there is one."""
    if node.op not in ("mul", "div", "gelu", "jaxmps_forward") or is_view(node):
        return None
    result = node.outputs[0]
    if not is_float(result) or result.size <= 1:
        return None
    if node.op == "jaxmps_forward":
        return _own_activation(node)
    for name, pattern in SMOOTH_ACTIVATIONS.items():
        for match in matches(pattern, Access.whole(result)):
            if x := match.array("y"):
                nodes = nodes_between(result, [x])
                return ActivationSite(
                    origin=node, result=result, nodes=nodes, arrays=dict(x=x), activation=name
                )
    return None


def _multiplied(y: jax.Array, multiplier: jax.Array) -> jax.Array:
    return y * multiplier


def _with_multiplier(site: ActivationSite) -> Iterator[ActivationSite]:
    for node in following(site.result) if "multiplier" not in site.arrays else ():
        (result,) = node.outputs
        if node.op != "mul" or result.size != site.result.size:
            continue
        for match in applied_to(site.result, _multiplied, node):
            multiplier = match.all("multiplier")[0].chain
            nodes = site.nodes | nodes_between(result, [(Access.whole(site.result),), multiplier])
            if multiplier[-1].value.producer not in nodes:
                arrays = {**site.arrays, "multiplier": multiplier}
                yield dataclasses.replace(site, result=result, nodes=nodes, arrays=arrays)


def _with_cast(site: ActivationSite) -> Iterator[ActivationSite]:
    whole = Access.whole(site.result)
    for node in filter(rounds, following(site.result)):
        views = chain(Access.whole(node.outputs[0]), {site.result})
        if views[-1] == whole and views[0].value.size == site.result.size:
            nodes = site.nodes | _views_of(views)
            yield dataclasses.replace(site, result=views[0].value, nodes=nodes)


def _views_of(views: Chain) -> frozenset[JaxprNode]:
    return nodes_between(views[0].value, [views[-1:]])


def _half_behind(half: Access) -> tuple[Access, int] | None:
    """If the value is one half of an array, returns the access to all of that, and which half."""
    node, axes = half.value.made_by("slice", "split"), half.axes
    if not node or axes is None or node.params.get("strides"):
        return None
    whole, shape = node.inputs[0], half.value.shape
    cut = [axis for axis, size in enumerate(shape) if size != whole.shape[axis]]
    if len(cut) != 1 or whole.shape[axis := cut[0]] != 2 * shape[axis]:
        return None
    if node.op == "split":
        start = sum(node.params["sizes"][: node.outputs.index(half.value)])
    else:
        start = node.params["start_indices"][axis]
    digits = flat_index([*axes[:axis], (_HALF,), *axes[axis:]])
    return (Access(whole, digits), start // shape[axis]) if start % shape[axis] == 0 else None


def _with_halves(site: ActivationSite) -> Iterator[ActivationSite]:
    """Reads x and the multiplier from the array of which they are the halves."""
    if site.arrays.keys() != {*_FACTORS}:
        return
    x, multiplier = (site.arrays[name] for name in _FACTORS)
    first, second = _half_behind(x[-1]), _half_behind(multiplier[-1])
    if first and second and first[0] == second[0] and first[1] != second[1]:
        whole, half = first
        slices = nodes_between(x[0].value, [(whole,)]) | nodes_between(
            multiplier[0].value, [(whole,)]
        )
        if whole.digits[-1] != _HALF:
            arrays = dict(x=chain(whole, exact=True))
            yield dataclasses.replace(
                site, nodes=site.nodes | slices, arrays=arrays, activated_half=half
            )


def _with_bias(name: str, site: ActivationSite) -> Iterator[ActivationSite]:
    """Fuses the addition of a vector to the factor of that name."""
    if name not in site.arrays or _BIAS_OF[name] in site.arrays:
        return
    views = site.arrays[name]
    if not (node := views[-1].value.made_by("add")):
        return
    terms = [views[-1].of_operand(value) for value in node.inputs]
    for factor, bias in (terms, terms[::-1]):
        if factor and bias and bias.value.constant is None:
            found = {name: chain(factor, exact=True), _BIAS_OF[name]: chain(bias, exact=True)}
            if 1 < found[_BIAS_OF[name]][-1].value.size < factor.value.size:
                nodes = site.nodes | _views_of(views) | {node}
                yield dataclasses.replace(site, nodes=nodes, arrays={**site.arrays, **found})


def with_neighbours_fused(site: ActivationSite, taken: Set[JaxprNode]) -> Iterator[ActivationSite]:
    """Yields the site with all that it can fuse, except `taken`, and then without a multiplier."""

    def fused(site: ActivationSite, *fusions: _Fusion) -> ActivationSite:
        for fuse in fusions:
            free = (larger for larger in fuse(site) if taken.isdisjoint(larger.nodes))
            site = next((larger for larger in free if not larger.obstacle()), site)
        return site

    biases = [functools.partial(_with_bias, name) for name in _FACTORS]
    yield fused(site, _with_cast, _with_multiplier, _with_cast, _with_halves, *biases)
    yield fused(site, _with_cast, *biases)
