"""Finds, in a traced program, a formula that is written in ordinary JAX.

A pattern is a function that writes its formula out: plugins replace functions of `jax.nn`, so it
calls none. Its positional parameters stand for arrays, which are floats but for
`_DTYPES`, and its keyword-only ones for constants. It matches whatever does the same arithmetic,
in any order of commutative operands and with any views between. The match records which elements
of each array were read, from which a rule learns the axes.
"""

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Primitive

from .digits import Digit, Digits, cut, joined, size_of
from .graph import JaxprGraph, JaxprValue
from .terms import COMMUTATIVE, Factor, Reduction, factors, holds, terms
from .views import Access, Chain, chain

Pattern = Callable[..., jax.Array]

_SHAPE = (3, 3)
_DTYPES = {"indices": "int32", "flag": "bool"}

_either_p = Primitive("either")
_either_p.def_abstract_eval(lambda first, *_: first)
_label_p = Primitive("label")
_label_p.def_abstract_eval(lambda array, name: array)


def either(*choices: jax.Array) -> jax.Array:
    """Matches any of them. A product outside does not merge with products inside."""
    return _either_p.bind(*choices)


def label(name: str, array: jax.Array) -> jax.Array:
    """Lets a rule ask which value of the program this was."""
    return _label_p.bind(array, name=name)


def _operation(name: str) -> Callable[[jax.Array], jax.Array]:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda array: array)
    return primitive.bind


# These match the functions with derivative rules of their own that calls.py knows by those names.
relu, relu6, gelu = map(_operation, ("relu", "relu6", "gelu"))


class _Part(NamedTuple):
    """A pattern, or a part of one."""

    op: str
    operands: "Sequence[_Part]" = ()
    name: str = ""
    number: float = 0
    exponents: Sequence[float] = ()


def _product(access: Access, exponent: float) -> list[Factor]:
    """All the factors of a pattern's product."""
    access = chain(access)[-1]
    parts = [] if next(terms(access), _Part("")).op == "mean" else factors(access)
    if not parts or (len(parts) > 1 and exponent % 1):
        return [(access, exponent)]
    return [factor for part, power in parts for factor in _product(part, power * exponent)]


@functools.cache
def _parsed(pattern: Pattern) -> _Part:
    parameters = inspect.signature(pattern).parameters
    numbers = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    def stand_in(name: str) -> jax.ShapeDtypeStruct:
        if name in _DTYPES:
            return jax.ShapeDtypeStruct(_SHAPE[:1], _DTYPES[name])
        return jax.ShapeDtypeStruct(() if name in numbers else _SHAPE, "float64")

    def by_position(*arrays: jax.Array) -> jax.Array:
        return pattern(**dict(zip(parameters, arrays, strict=True)))

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        graph = JaxprGraph(jax.make_jaxpr(by_position)(*map(stand_in, parameters)))
    names = dict(zip(graph.inputs, parameters, strict=True))

    def parse(access: Access) -> _Part:
        value = (access := chain(access)[-1]).value
        if value in names:
            return _Part("number" if names[value] in numbers else "array", name=names[value])
        if value.constant is not None:
            return _Part("constant", number=value.constant)
        node = value.producer
        assert node
        if node.op in ("either", "label", "iota"):
            operands = [parse(Access.whole(operand)) for operand in node.inputs]
            return _Part(node.op, operands, node.params.get("name", node.op))
        parts, exponents = zip(*_product(access, 1), strict=True)
        if exponents != (1,):
            return _Part("product", [*map(parse, parts)], exponents=exponents)
        term = next(terms(access))
        return _Part(term.op, [*map(parse, term.operands)])

    return parse(Access.whole(graph.results[0]))


class Use(NamedTuple):
    """One place at which a name of the pattern stands."""

    name: str
    chain: Chain
    reduction: Reduction | None  # the innermost around it


def _placed(digits: Digits) -> dict[Digit, int]:
    """The stride of each digit that comes from the result's position."""
    return {d: size_of(digits[i + 1 :]) for i, d in enumerate(digits) if d.counter == 0}


@dataclasses.dataclass(frozen=True)
class Match:
    uses: tuple[Use, ...] = ()

    def all(self, name: str) -> list[Use]:
        return [use for use in self.uses if use.name == name]

    def adding(self, use: Use) -> "Match":
        return Match((*self.uses, use))

    def number(self, name: str) -> float:
        constant = self.all(name)[0].chain[0].value.constant
        assert constant is not None
        return float(constant)

    def shared(self, name: str) -> list[Use]:
        """The name's uses, each from the first value that all of them read."""
        uses = self.all(name)
        common = set.intersection(*({access.value for access in use.chain} for use in uses))
        starts = ([a.value in common for a in use.chain].index(True) for use in uses)
        return [use._replace(chain=use.chain[i:]) for use, i in zip(uses, starts, strict=True)]

    def array(self, name: str) -> Chain | None:
        """None if the name is absent, or its uses read different elements."""
        uses = self.shared(name) if self.all(name) else []
        return uses[0].chain if len({use.chain[0].digits for use in uses}) == 1 else None

    def kept(self, name: str) -> Digits | None:
        """The digits of the result's position that every reduction of the array keeps.

        None unless they all sum the same elements, each once, and any use outside them reads one of
        those elements.
        """
        uses = self.shared(name)
        inside = {(use.reduction, use.chain[0].digits) for use in uses if use.reduction}
        outside = {use.chain[0].digits for use in uses if not use.reduction}
        if len(inside) != len(dict(inside)) or len(outside) > 1:
            return None
        kept = _placed(next(iter(inside))[1])
        for reduction, digits in inside:
            summed = [digit for digit in digits if digit.counter != 0]
            is_whole = size_of(summed) == reduction.count
            if not is_whole or any(d.counter != reduction.counter for d in summed):
                return None
            if _placed(digits) != kept:
                return None
        for digits in outside:
            pieces = cut(digits, [*kept])
            if pieces is None or not kept.items() <= _placed(pieces).items():
                return None
        return joined([tuple(sorted(kept, reverse=True))])


@dataclasses.dataclass(frozen=True)
class _Matcher:
    stops: Container[JaxprValue]

    def match(
        self, part: _Part, access: Access, found: Match, within: Reduction | None
    ) -> Iterator[Match]:
        if part.op == "array":
            use = Use(part.name, chain(access, self.stops, exact=True), within)
            values = {step.value for step in use.chain}
            if all(values & {step.value for step in other.chain} for other in found.all(use.name)):
                yield found.adding(use)
            return
        if part.op == "either":
            for choice in part.operands:
                yield from self.match(choice, access, found, within)
            return
        views = chain(access, self.stops)
        access, value = views[-1], views[-1].value
        if part.op == "label":
            labelled = found.adding(Use(part.name, views, within))
            yield from self.match(part.operands[0], access, labelled, within)
        elif part.op == "constant":
            yield from [found] * holds(value, part.number)
        elif part.op == "number":
            earlier = (use.chain[0].value.constant for use in found.all(part.name))
            is_finite = value.constant is not None and math.isfinite(value.constant)
            if is_finite and all(n == value.constant for n in earlier):
                yield found.adding(Use(part.name, (access,), within))
        elif part.op == "iota":
            yield from [found.adding(Use(part.name, (access,), within))] * (value.op == "iota")
        elif value not in self.stops:
            for operands, reduction in self._readings(part, access):
                yield from self._match_all(part.operands, operands, found, reduction or within)

    def _readings(
        self, part: _Part, access: Access
    ) -> Iterator[tuple[Sequence[Access], Reduction | None]]:
        """The value's operands, in each order in which they could be the part's."""
        if part.op == "product":
            for product in self._products(access, 1, len(part.operands)):
                if sorted(exponent for _, exponent in product) == sorted(part.exponents):
                    for order in dict.fromkeys(itertools.permutations(product)):
                        operands, exponents = zip(*order, strict=True)
                        yield from [(operands, None)] * (exponents == part.exponents)
            return
        for term in terms(access):
            if term.op == part.op and len(term.operands) == len(part.operands):
                yield term.operands, term.reduction
                if term.op in COMMUTATIVE:
                    yield term.operands[::-1], term.reduction

    def _products(self, access: Access, exponent: float, most: int) -> Iterator[list[Factor]]:
        """Each way to write a power of the value with up to that many factors."""
        yield [(access, exponent)]
        deepest = chain(access, self.stops)[-1]
        parts = [] if deepest.value in self.stops else factors(deepest)
        # A root does not distribute over factors that may be negative.
        if parts and len(parts) <= most and not (len(parts) > 1 and exponent % 1):
            spare = most - len(parts) + 1
            ways = (self._products(part, power * exponent, spare) for part, power in parts)
            for choice in itertools.product(*ways):
                if len(product := [*itertools.chain(*choice)]) <= most:
                    yield product

    def _match_all(
        self,
        parts: Sequence[_Part],
        operands: Sequence[Access],
        found: Match,
        within: Reduction | None,
    ) -> Iterator[Match]:
        if not parts:
            yield found
            return
        for more in self.match(parts[0], operands[0], found, within):
            yield from self._match_all(parts[1:], operands[1:], more, within)


def matches(pattern: Pattern, access: Access, stops: Container[JaxprValue] = ()) -> Iterator[Match]:
    """It does not look into how the values in `stops` were made."""
    return _Matcher(stops).match(_parsed(pattern), access, Match(), None)
