"""Fuses what a program does to a residual branch before a layer or RMS norm adds it to x.

From the sum, it walks back through any masks and scales, in any order, and ends at a bias.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .graph import JaxprNode
from .norm_site import BRANCH_PARTS, DIVISOR, DROPPED, FACTORS, NormSite
from .sites import nodes_between
from .views import Access, Chain, chain, size_of


class _BranchStep(NamedTuple):
    """One operation on the branch."""

    before: Access
    names: tuple[str, ...]  # the names under which a site could hold the other operand
    operand: Chain


def _as_mask(factor: Chain) -> Chain | None:
    """Returns the booleans of which a factor is the cast."""
    cast = factor[-1].value.made_by("convert_element_type")
    is_mask = cast and cast.inputs[0].dtype == bool
    return chain(Access(cast.inputs[0], factor[-1].digits)) if cast and is_mask else None


def _readings(node: JaxprNode, operands: list[Access]) -> Iterator[_BranchStep]:
    """Yields each way to read the node as one operation on a branch."""
    if node.op == "select_n" and operands[0].value.dtype == bool:
        flags, if_false, if_true = operands
        if if_false.value.constant == 0:
            yield _BranchStep(if_true, ("branch_mask",), chain(flags))
        elif if_true.value.constant == 0:
            yield _BranchStep(if_false, (DROPPED,), chain(flags))
    elif node.op == "div":
        yield _BranchStep(operands[0], (DIVISOR,), chain(operands[1], exact=True))
    elif node.op in ("mul", "add"):
        for before, other in (operands, operands[::-1]):
            operand = chain(other, exact=True)
            if node.op == "add":
                yield _BranchStep(before, ("branch_bias",), operand)
            elif mask := _as_mask(operand):
                yield _BranchStep(before, ("branch_mask",), mask)
            else:
                yield _BranchStep(before, FACTORS, operand)


def _parts_behind(branch: Access, found: dict[str, Chain]) -> Iterator[dict[str, Chain]]:
    """Yields the branch and its parts, after each further step back from `branch`."""
    end = chain(branch)[-1]
    node = end.value.producer
    operands = [*filter(None, map(end.of_operand, node.inputs))] if node and _is_step(node) else []
    if not node or not operands or len(operands) < len(node.inputs):
        return
    taken = {*found} | (
        {"branch_mask", DROPPED} if found.keys() & {"branch_mask", DROPPED} else {*()}
    )
    for before, names, operand in _readings(node, operands):
        name = next((name for name in names if name not in taken), None)
        values = chain(before, exact=True)
        is_whole = size_of(values[-1].digits) == size_of(end.digits)
        if name and is_whole and before.value.constant is None:
            parts = found | {"branch": values, name: operand}
            yield parts
            if name != "branch_bias":
                yield from _parts_behind(before, parts)


def _is_step(node: JaxprNode) -> bool:
    return node.op in ("select_n", "div", "mul", "add")


def _is_usable(site: NormSite, total: Access) -> bool:
    """The total must keep its dtype. A bias along other axes would enlarge gamma and beta too."""
    if site.obstacle():
        return False
    x, branch = (site.operands[name].value for name in ("x", "branch"))
    bias, features = site.operands.get("branch_bias"), site.form.feature_axes
    others = (axis for i, axis in enumerate(site.form.axes) if i not in features)
    is_row = bias is None or not any(map(bias.spans, others))
    with jax.numpy_dtype_promotion("standard"):
        return is_row and jnp.promote_types(x.dtype, branch.dtype) == total.value.dtype


def fused_branches(site: NormSite) -> Iterator[NormSite]:
    """Yields the site with parts of either term fused, the most first."""
    total = next((access for access, name in site.extras.items() if name == "total"), None)
    if total is None or not site.arrays.keys().isdisjoint(BRANCH_PARTS):
        return
    terms = site.arrays["x"], site.arrays["branch"]
    found = [
        (x, branch[0], parts)
        for x, branch in (terms, terms[::-1])
        for parts in _parts_behind(branch[0], {})
    ]
    for x, branch, parts in sorted(found, key=lambda way: -len(way[2])):
        nodes = site.nodes | nodes_between(branch.value, parts.values())
        # x is read before an upcast only if the total's dtype still follows from the branch's.
        for read in (x, x[:1]):
            larger = dataclasses.replace(
                site, nodes=nodes, arrays={**site.arrays, "x": read, **parts}
            )
            if _is_usable(larger, total):
                yield larger
