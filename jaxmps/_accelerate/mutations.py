"""Notices what a traced function does to arguments that are not nnx objects.

The function gets copies of the caller's containers. A change to a dict or a list is carried back,
and any other is refused, so that none is lost in silence.
"""

import copy
import gc
import inspect
from collections.abc import Mapping, Sequence

import jax

from .._checks import Checker
from .nnx_state import are_identical, is_nnx_object

# A list's new items, or a dict's changed items and the keys that it has lost.
Edit = list[object] | tuple[list[tuple[object, object]], list[object]]
_Container = dict[object, object] | list[object]

_ADVICE = "Return the new value, or keep it in a dict, a list or an nnx module."


def containers_in(tree: object) -> list[_Container]:
    """Every dict and list, in an order that depends only on the tree's structure."""
    found: list[_Container] = []

    def visit(node: object) -> bool:
        if isinstance(node, dict | list):
            found.append(node)
        return is_nnx_object(node)

    jax.tree.flatten(tree, visit)
    return found


def _edit(before: _Container, after: _Container) -> Edit | None:
    if isinstance(before, list) or isinstance(after, list):
        return None if are_identical([*before], [*after]) else [*after]
    changed = [(key, v) for key, v in after.items() if key not in before or before[key] is not v]
    lost = [key for key in before if key not in after]
    return (changed, lost) if changed or lost else None


def _apply(container: _Container, edit: Edit) -> None:
    if isinstance(container, list):
        container[:] = edit
    else:
        changed, lost = edit
        container.update(changed)  # type: ignore[call-overload]
        for key in lost:  # type: ignore[attr-defined]
            del container[key]


def apply_edits(containers: Sequence[_Container], edits: Mapping[int, Edit]) -> None:
    for place, edit in edits.items():
        _apply(containers[place], edit)


def _tracers_in(attributes: Mapping[str, object]) -> set[int]:
    """The identities of those that are attributes, or items of one."""
    items = [*attributes.values()]
    items += gc.get_referents(*(item for item in items if isinstance(item, dict | list | tuple)))
    return {id(item) for item in items if isinstance(item, jax.core.Tracer)}


class Watch:
    """Made before the function runs, with the arguments that it gets."""

    def __init__(self, check: Checker, function: object, arguments: object) -> None:
        self._check, self._arguments = check, arguments
        self._flat = jax.tree.flatten(arguments, is_nnx_object)
        # A pytree that makes its leaves anew each time shows nothing by them.
        self._is_comparable = self._is_unchanged()
        self._containers = [(node, copy.copy(node)) for node in containers_in(arguments)]
        # Other objects are passed as they are, so the function changes the caller's own.
        leaves = (x.__self__ if inspect.ismethod(x) else x for x in (function, *self._flat[0]))
        owners = (x for x in leaves if not is_nnx_object(x) and not isinstance(x, jax.Array))
        self._objects = [
            (owner, {**attributes}, _tracers_in(attributes))
            for owner in owners
            if isinstance(attributes := getattr(owner, "__dict__", None), dict)
        ]

    def _is_unchanged(self) -> bool:
        leaves, structure = jax.tree.flatten(self._arguments, is_nnx_object)
        return (structure,) == self._flat[1:] and are_identical(leaves, self._flat[0])

    def _refuse_stored_tracers(self) -> None:
        for owner, attributes, tracers in self._objects:
            if not _tracers_in(vars(owner)) <= tracers:
                vars(owner).clear()
                vars(owner).update(attributes)
                raise self._check.type_error(
                    f"the function stores an array in an object of type {type(owner).__name__}, "
                    f"where it would not outlive the call. {_ADVICE}"
                )

    def edits(self) -> dict[int, Edit]:
        """By the container's place in `containers_in`. Raises for any other change."""
        self._refuse_stored_tracers()
        edits = {}
        for place, (node, before) in enumerate(self._containers):
            if (edit := _edit(before, node)) is not None:
                edits[place] = edit
                # Undone, so that only the other changes remain to be seen.
                node.clear()
                _apply(node, before if isinstance(before, list) else ([*before.items()], []))
        if self._is_comparable and not self._is_unchanged():
            raise self._check.type_error(
                f"the function changes a pytree argument in place, which would be lost. {_ADVICE}"
            )
        return edits
