"""Detects how a traced function mutates those of its arguments that are not nnx objects.

The function gets copies of the caller's containers. A change to a dict or a list is applied to the
caller's own afterwards. Any other change raises an error, so that none is silently lost.
"""

import copy
import gc
from collections.abc import Callable, Mapping, Sequence

import jax

from .._checks import Checker
from .nnx_state import are_identical, is_nnx_object, owner_of

Function = Callable[..., object]
# The function, if it has state, and the positional and keyword arguments.
CallParts = tuple[Function | None, Sequence[object], dict[str, object]]
# A list's new items, or a dict's changed items and its deleted keys.
Edit = list[object] | tuple[list[tuple[object, object]], list[object]]
_Container = dict[object, object] | list[object]

_ADVICE = "Return the new value, or keep it in a dict, a list or an nnx module."


def containers_in(tree: CallParts) -> list[_Container]:
    """Returns every dict and list, in an order that depends only on the tree's structure."""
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
    deleted = [key for key in before if key not in after]
    return (changed, deleted) if changed or deleted else None


def _apply(container: _Container, edit: Edit) -> None:
    if isinstance(container, list):
        container[:] = edit
    else:
        changed, deleted = edit
        container.update(changed)  # type: ignore[call-overload]
        for key in deleted:  # type: ignore[attr-defined]
            del container[key]


def apply_edits(containers: Sequence[_Container], edits: Mapping[int, Edit]) -> None:
    for place, edit in edits.items():
        _apply(containers[place], edit)


def _tracers_in(attributes: Mapping[str, object]) -> set[int]:
    """Returns the ids of the tracers among the attributes, or directly inside one."""
    items = [*attributes.values()]
    items += gc.get_referents(*(item for item in items if isinstance(item, dict | list | tuple)))
    return {id(item) for item in items if isinstance(item, jax.core.Tracer)}


class MutationWatcher:
    """Records the arguments before the function runs, to compare them afterwards."""

    def __init__(self, check: Checker, function: Function | None, arguments: CallParts) -> None:
        self._check, self._arguments = check, arguments
        self._flat = jax.tree.flatten(arguments, is_nnx_object)
        # If flattening creates new leaves each time, comparing them cannot reveal a mutation.
        self._is_comparable = self._is_unchanged()
        self._containers = [(node, copy.copy(node)) for node in containers_in(arguments)]
        # Objects that are not pytrees are not copied, so the function mutates the caller's own.
        leaves = map(owner_of, (function, *self._flat[0]))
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
        """Returns the edits by their container's index in `containers_in`. Other changes raise."""
        self._refuse_stored_tracers()
        edits = {}
        for place, (node, before) in enumerate(self._containers):
            if (edit := _edit(before, node)) is not None:
                edits[place] = edit
                # Undo the edit, so that the check below sees only other kinds of mutation.
                node.clear()
                _apply(node, before if isinstance(before, list) else ([*before.items()], []))
        if self._is_comparable and not self._is_unchanged():
            raise self._check.type_error(
                f"the function changes a pytree argument in place, which would be lost. {_ADVICE}"
            )
        return edits
