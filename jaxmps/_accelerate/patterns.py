"""Finds a formula, written in ordinary JAX, in a traced program.

A *pattern* is a function that spells its formula out. It must not call `jax.nn`, whose functions
plugins replace. Its positional parameters stand for arrays, which are floats unless `_DTYPES` says
otherwise, and its keyword-only parameters stand for constants. It matches any code that does the
same arithmetic, with commutative operands in any order and any views in between. The match records
which elements of each array were read, and a rule works out the axes from that.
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

from .graph import JaxprGraph, JaxprValue
from .terms import COMMUTATIVE, Factor, Reduction, factors, holds, terms
from .views import Access, Chain, Digit, Digits, chain, flat_index, size_of, split_at

Pattern = Callable[..., jax.Array]

_SHAPE = (3, 3)
_DTYPES = {"flag": "bool"}

# These primitives appear only in patterns, which are traced but never run.
_either_p = Primitive("either")
_either_p.def_abstract_eval(lambda first, *_: first)
_label_p = Primitive("label")
_label_p.def_abstract_eval(lambda array, name: array)


def either(*choices: jax.Array) -> jax.Array:
    """Matches any one of the choices. A product outside it is not merged with products inside."""
    return _either_p.bind(*choices)


def label(name: str, array: jax.Array) -> jax.Array:
    """Names an intermediate value, so that a rule can look it up in the match."""
    return _label_p.bind(array, name=name)


def _marker(name: str) -> Callable[[jax.Array], jax.Array]:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda array: array)
    return primitive.bind


# These match the custom-derivative functions that graph.py turns into operations of these names.
relu, relu6, gelu = map(_marker, ("relu", "relu6", "gelu"))


class _Expression(NamedTuple):
    """A parsed pattern, or a part of one."""

    op: str
    operands: "Sequence[_Expression]" = ()
    name: str = ""
    number: float = 0
    exponents: Sequence[float] = ()


def _product(access: Access, exponent: float) -> list[Factor]:
    """Flattens a pattern's nested products into one list of factors."""
    access = chain(access)[-1]
    parts = [] if next(terms(access), _Expression("")).op == "mean" else factors(access)
    if not parts or (len(parts) > 1 and exponent % 1):
        return [(access, exponent)]
    return [factor for part, power in parts for factor in _product(part, power * exponent)]


@functools.cache
def _parsed(pattern: Pattern) -> _Expression:
    parameters = inspect.signature(pattern).parameters
    numbers = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    def example(name: str) -> jax.ShapeDtypeStruct:
        if name in _DTYPES:
            return jax.ShapeDtypeStruct(_SHAPE[:1], _DTYPES[name])
        return jax.ShapeDtypeStruct(() if name in numbers else _SHAPE, "float64")

    def by_position(*arrays: jax.Array) -> jax.Array:
        return pattern(**dict(zip(parameters, arrays, strict=True)))

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        graph = JaxprGraph(jax.make_jaxpr(by_position)(*map(example, parameters)))
    names = dict(zip(graph.inputs, parameters, strict=True))

    def parse(access: Access) -> _Expression:
        value = (access := chain(access)[-1]).value
        if value in names:
            return _Expression("number" if names[value] in numbers else "array", name=names[value])
        if value.constant is not None:
            return _Expression("constant", number=value.constant)
        node = value.producer
        assert node
        if node.op in ("either", "label"):
            operands = [parse(Access.whole(operand)) for operand in node.inputs]
            return _Expression(node.op, operands, node.params.get("name", node.op))
        parts, exponents = zip(*_product(access, 1), strict=True)
        if exponents != (1,):
            return _Expression("product", [*map(parse, parts)], exponents=exponents)
        term = next(terms(access))
        return _Expression(term.op, [*map(parse, term.operands)])

    return parse(Access.whole(graph.results[0]))


class Use(NamedTuple):
    """One occurrence of a name of the pattern, and what it matched in the program."""

    name: str
    chain: Chain
    reduction: Reduction | None  # the innermost reduction around it


def _strides(digits: Digits) -> dict[Digit, int]:
    """Returns the array's stride for each digit that comes from the result's index."""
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
        """Returns the name's uses, with each chain starting at the first value common to all."""
        uses = self.all(name)
        common = set.intersection(*({access.value for access in use.chain} for use in uses))
        starts = ([a.value in common for a in use.chain].index(True) for use in uses)
        return [use._replace(chain=use.chain[i:]) for use, i in zip(uses, starts, strict=True)]

    def array(self, name: str) -> Chain | None:
        """Returns the array bound to the name. None if it has no use, or its uses differ."""
        uses = self.shared(name) if self.all(name) else []
        return uses[0].chain if len({use.chain[0].digits for use in uses}) == 1 else None

    def kept(self, name: str) -> Digits | None:
        """Returns the digits of the result's index that the array's reductions do not reduce.

        Returns None unless all the reductions sum the same elements, once each, and any use outside
        them reads one of those elements.
        """
        uses = self.shared(name)
        inside = {(use.reduction, use.chain[0].digits) for use in uses if use.reduction}
        outside = {use.chain[0].digits for use in uses if not use.reduction}
        if len(inside) != len(dict(inside)) or len(outside) > 1:
            return None
        kept = _strides(next(iter(inside))[1])
        for reduction, digits in inside:
            summed = [digit for digit in digits if digit.counter != 0]
            is_whole = size_of(summed) == reduction.count
            if not is_whole or any(d.counter != reduction.counter for d in summed):
                return None
            if _strides(digits) != kept:
                return None
        for digits in outside:
            pieces = split_at(digits, [*kept])
            if pieces is None or not kept.items() <= _strides(pieces).items():
                return None
        return flat_index([tuple(sorted(kept, reverse=True))])


@dataclasses.dataclass(frozen=True)
class _Matcher:
    stops: Container[JaxprValue]

    def match(
        self, part: _Expression, access: Access, found: Match, within: Reduction | None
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
            if holds(value, part.number):
                yield found
        elif part.op == "number":
            earlier = (use.chain[0].value.constant for use in found.all(part.name))
            is_finite = value.constant is not None and math.isfinite(value.constant)
            if is_finite and all(n == value.constant for n in earlier):
                yield found.adding(Use(part.name, (access,), within))
        elif value not in self.stops:
            for operands, reduction in self._readings(part, access):
                yield from self._match_all(part.operands, operands, found, reduction or within)

    def _readings(
        self, part: _Expression, access: Access
    ) -> Iterator[tuple[Sequence[Access], Reduction | None]]:
        """Yields the value's operands, in each order in which they could match the part's."""
        if part.op == "product":
            for product in self._products(access, 1, len(part.operands)):
                if sorted(exponent for _, exponent in product) == sorted(part.exponents):
                    for order in dict.fromkeys(itertools.permutations(product)):
                        operands, exponents = zip(*order, strict=True)
                        if exponents == part.exponents:
                            yield operands, None
            return
        for term in terms(access):
            if term.op == part.op and len(term.operands) == len(part.operands):
                yield term.operands, term.reduction
                if term.op in COMMUTATIVE:
                    yield term.operands[::-1], term.reduction

    def _products(self, access: Access, exponent: float, most: int) -> Iterator[list[Factor]]:
        """Yields each way to write a power of the value with at most `most` factors."""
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
        parts: Sequence[_Expression],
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
    """Yields each match of the pattern at the access. Values in `stops` are treated as leaves."""
    return _Matcher(stops).match(_parsed(pattern), access, Match(), None)
