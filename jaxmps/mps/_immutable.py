"""The base classes that make every object in jaxmps.mps immutable, and most of them pytrees."""

import array
import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, Self, TypeAlias, TypeVar

import jax
import numpy as np

from .._checks import Checker

ArrayTree: TypeAlias = jax.Array | Iterable["ArrayTree"] | Mapping[str, "ArrayTree"] | None
"""A pytree of arrays whose structure is not known, such as an optimiser's state."""

_Value = TypeVar("_Value")
_Instance = TypeVar("_Instance", bound="Immutable")
# The names of an object's children, and its static attributes.
_Structure = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]
_Children = list[tuple[jax.tree_util.GetAttrKey, object]]


def _is_ours(definition: type | Callable[..., object]) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("jaxmps.mps")


def _leaf_classes(cls: type) -> list[type]:
    """Our most derived subclasses of `cls`, or `cls` itself if it has none."""
    subclasses: Iterable[type] = filter(_is_ours, cls.__subclasses__())
    return [leaf for subclass in subclasses for leaf in _leaf_classes(subclass)] or [cls]


@functools.cache
def _signature(init: Callable[..., None]) -> inspect.Signature:
    """Without `self`, and with the keywords of `**options: Unpack[...]` spelled out."""
    bound = inspect.signature(types.MethodType(init, object), eval_str=_is_ours(init))
    parameters = list(bound.parameters.values())
    if parameters and typing.get_origin(parameters[-1].annotation) is typing.Unpack:
        (options,) = typing.get_args(parameters.pop().annotation)
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters += [inspect.Parameter(n, keyword, default=...) for n in options.__annotations__]
    return inspect.Signature(parameters)


class _FreezesAfterInit(type):
    def __call__(cls: type[_Instance], *args: object, **kwargs: object) -> _Instance:  # type: ignore[misc]
        check = Checker(f"mps.{cls.__name__}")
        if (leaves := _leaf_classes(cls)) != [cls]:
            names = ", ".join(leaf.__name__ for leaf in leaves)
            raise check.type_error(f"this is a base class; use one of {names}")
        # Python's own error would name the base class that defines __init__.
        signature = _signature(cls.__init__)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise check.type_error(f"{error}. It takes {', '.join(signature.parameters)}") from None
        instance = object.__new__(cls)
        with instance._thawed():
            cls.__init__(instance, *args, **kwargs)
        return instance

    @property
    def __signature__(cls) -> inspect.Signature:
        """For help() and editors, which would otherwise show the signature of `__call__`."""
        return _signature(cls.__init__)  # type: ignore[misc]


class Immutable(metaclass=_FreezesAfterInit):
    """Attributes can be assigned only in `__init__` and `_validate`."""

    _HOW_TO_CHANGE: ClassVar[str]

    @contextlib.contextmanager
    def _thawed(self) -> Iterator[None]:
        vars(self)["_is_thawed"] = True
        yield
        self._validate()
        del vars(self)["_is_thawed"]

    def _validate(self) -> None:
        """Checks the attributes, and may replace them with their canonical forms."""

    def __setattr__(self, name: str, value: object) -> None:
        if "_is_thawed" not in vars(self):
            raise AttributeError(
                f"{type(self).__name__} is immutable; {self._HOW_TO_CHANGE.format(name)}"
            )
        super().__setattr__(name, value)

    @property
    def _check(self) -> Checker:
        return Checker(f"mps.{type(self).__name__}")


class ImmutablePytree(Immutable):
    """The base of kernels, states, labels, data sources and graphs."""

    _HOW_TO_CHANGE = "use `new = old.replace({}=...)`"
    # The attributes that are not pytree children. A subclass adds to the lists of its bases.
    _STATIC: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        static = {name for base in cls.__mro__ for name in vars(base).get("_STATIC", ())}

        def flatten(instance: ImmutablePytree) -> tuple[_Children, _Structure]:
            fields = sorted(vars(instance).items())
            children = {name: field for name, field in fields if name not in static}
            options = tuple((name, field) for name, field in fields if name in static)
            keyed = [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()]
            return keyed, (tuple(children), options)

        def unflatten(structure: _Structure, children: Iterable[object]) -> ImmutablePytree:
            names, options = structure
            return cls._make(**dict(zip(names, children, strict=True)), **dict(options))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    @classmethod
    def _make(cls, **fields: object) -> Self:
        """Skips all checks, because JAX also rebuilds pytrees with leaves that are not arrays."""
        instance = object.__new__(cls)
        vars(instance).update(fields)
        return instance

    def _with(self, **changes: object) -> Self:
        return self._make(**(vars(self) | changes))

    def replace(self, **changes: object) -> Self:
        """Returns a copy with some attributes changed. They are checked as in the constructor."""
        public = sorted(name for name in vars(self) if not name.startswith("_"))
        for name in changes:
            if name not in public:
                raise self._check.type_error(f"replace takes {', '.join(public)}; got {name!r}")
        copy = self._with(**changes)
        with copy._thawed():
            return copy

    def __repr__(self) -> str:
        fields = (f"{name}={_summary(x)}" for name, x in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(fields)})"


def _summary(value: object) -> str:
    """A short repr that shows no array's contents."""
    if isinstance(value, jax.Array | np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_summary(item)}" for key, item in value.items()) + "}"
    is_plain = all(isinstance(leaf, str | int | float | type) for leaf in jax.tree.leaves(value))
    return repr(value) if is_plain else f"<{type(value).__name__}>"


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def snapshot(value: object) -> object:
    """Copies host memory immediately. JAX would share it, or copy it asynchronously."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, jax.Array | np.generic) or hasattr(value, "__jax_array__"):
        return value
    if isinstance(value, memoryview | array.array) or hasattr(value, "__array__"):
        # This fails for a tensor on a GPU. The caller's checks then accept it or say why not.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return np.asarray(value).copy()
    return value


def copied(check: Checker, name: str, value: object) -> jax.Array:
    """Converts to a float array that later changes to `value` cannot affect."""
    value = snapshot(value)
    if isinstance(value, np.ndarray):
        return check.floating(name, value)
    copy = check.floating(name, value).copy()
    return copy if isinstance(value, jax.Array) else jax.block_until_ready(copy)


def checked_instance(check: Checker, value: object, cls: type[_Value], rule: str) -> _Value:
    if not isinstance(value, cls):
        raise check.type_error(f"{rule}; got {type(value).__name__}")
    return value


def checked_label(check: Checker, label: object) -> str | None:
    if label is not None and not isinstance(label, str):
        raise check.type_error(f"label must be a string or None; got {label!r}")
    return label


def checked_gradient(
    check: Checker, gradient: object, shape: tuple[int, ...], of: str
) -> jax.Array:
    array = check.floating("gradient", gradient)
    if array.shape != shape:
        raise check.value_error(f"gradient must have the {of}'s shape, {shape}; got {array.shape}")
    return array
