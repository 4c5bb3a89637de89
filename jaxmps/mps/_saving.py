"""Saves data sources and loads them again: the counterpart of NSSecureCoding."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._checks import Checker
from . import _archive
from ._archive import Record
from ._data_sources import (
    BatchNormalizationDataSource,
    FunctionDataSource,
    GroupNormalizationDataSource,
    InstanceNormalizationDataSource,
    NormDataSource,
    TrainableDataSource,
)
from ._graph.nodes import Node
from ._immutable import is_traced
from ._protocol import Optimizer

_NORM_SETTINGS = ("label", "epsilon", "number_of_feature_channels")
# Files store the names of these kinds and settings, so they must not change.
_KINDS: dict[str, tuple[type[TrainableDataSource], tuple[str, ...]]] = {
    "instance_normalization": (InstanceNormalizationDataSource, _NORM_SETTINGS),
    "group_normalization": (GroupNormalizationDataSource, (*_NORM_SETTINGS, "number_of_groups")),
    "batch_normalization": (BatchNormalizationDataSource, (*_NORM_SETTINGS, "momentum")),
    "function": (FunctionDataSource, ("label",)),
}
_CUSTOM = "custom"
_STATE = "optimizer_state"
_RATE = "learning_rate"  # a setting, present only after with_learning_rate

_Source = TypeVar("_Source")

_save, _load = Checker("mps.save"), Checker("mps.load")


class MissingOptimizer:
    """The `optimizer` of a source that was loaded without one. It can be saved, but not trained."""

    @staticmethod
    def init(*args: object) -> NoReturn:
        raise _load.value_error(
            "this data source was loaded without its optimiser, which is code and is not saved. To "
            "continue training, pass load the same optimizer=, or like=."
        )

    update = init


def _leaves_by_path(source: object) -> dict[str, ArrayLike]:
    """A path is a name such as "optimizer_state/1/momentum/gamma"."""
    pairs = jax.tree.leaves_with_path(source)
    leaves = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pairs}
    if len(leaves) != len(pairs) or "" in leaves:
        raise TypeError(
            "jaxmps.mps: to be saved or loaded, a data source must be a pytree whose leaves have "
            f"distinct paths; got {type(source).__name__}"
        )
    return leaves


def _is_key(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_numpy(path: str, leaf: object) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    if not _archive.holds_numbers(array.dtype):
        raise _save.type_error(f"every leaf must hold numbers; {path} is {leaf!r}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _kind(source: object) -> str:
    return next((kind for kind, (cls, _) in _KINDS.items() if isinstance(source, cls)), _CUSTOM)


def _record(name: str | None, source: object) -> Record:
    # These are pytrees without leaves, so saving one would overwrite a good file with an empty one.
    if source is None or isinstance(source, Node):
        what = "what is saved" if name is None else repr(name)
        raise _save.type_error(f"{what} must be a data source; got {source!r}")
    kind = _kind(source)
    settings, has_optimizer = {}, False
    if kind != _CUSTOM:
        source = cast(TrainableDataSource, source)
        settings = {key: getattr(source, key) for key in _KINDS[kind][1]}
        has_optimizer = source.optimizer is not None
        if source._learning_rate is not None:
            settings[_RATE] = source._learning_rate.item()
            source = source._at_rate(None)
    arrays = {path: _to_numpy(path, leaf) for path, leaf in _leaves_by_path(source).items()}
    return Record(name, kind, settings, has_optimizer, arrays)


def save(path: str | os.PathLike[str], data_sources: object) -> None:
    """Writes a data source, with its optimiser's state, to a file that holds no pickle.

    The file is replaced atomically, and every later release will read it.

    Args:
        data_sources: One data source, or a dictionary of them such as `graph.data_sources`. An
            instance of your own class must be a pytree of numbers.
    """
    if not isinstance(path, str | os.PathLike):
        raise _save.type_error(f"the path comes first; got {type(path).__name__}")
    if hasattr(data_sources, "data_sources"):
        raise _save.type_error("pass graph.data_sources; a graph's nodes are code, and not saved")
    if is_traced(data_sources):
        raise _save.type_error("the arrays are traced; save outside jit")
    if not isinstance(data_sources, Mapping):
        records = [_record(None, data_sources)]
    elif all(isinstance(name, str) for name in data_sources):
        records = [_record(name, source) for name, source in data_sources.items()]
    else:
        raise _save.type_error(f"the names must be strings; got {list(data_sources)}")
    _archive.write(path, records)


def _to_jax(path: str, array: np.ndarray) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(f"{path} is {array.dtype}, which needs jax_enable_x64 to be set")
    return jnp.asarray(array)


def _restore_leaf(path: str, array: np.ndarray, like: ArrayLike) -> ArrayLike:
    expected = _to_numpy(path, like)
    if (array.shape, array.dtype) != (expected.shape, expected.dtype):
        raise ValueError(
            f"{path} is {array.dtype} of shape {array.shape} in the file, but {expected.dtype} of "
            f"shape {expected.shape} is needed"
        )
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(like))
    if isinstance(like, jax.Array):
        return jnp.asarray(array)
    return array if isinstance(like, np.ndarray) else type(like)(array.item())


def _restore_tree(like: _Source, arrays: dict[str, np.ndarray]) -> _Source:
    leaves = _leaves_by_path(like)
    if leaves.keys() != arrays.keys():
        raise ValueError(
            "the optimiser or the parameters differ from those that were saved: only the file has "
            f"{sorted(arrays.keys() - leaves.keys())}, and it lacks "
            f"{sorted(leaves.keys() - arrays.keys())}"
        )
    restored = [_restore_leaf(path, arrays[path], leaf) for path, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(like), restored)


def _template(record: Record) -> TrainableDataSource:
    """Builds the default for `like`, which is possible only for the norms' data sources."""
    cls, settings = _KINDS.get(record.kind, (None, ()))
    if cls is None or not issubclass(cls, NormDataSource):
        raise ValueError(
            f"a {record.kind} data source needs like=, one of the same structure to hold its arrays"
        )
    vectors = {
        name: _to_jax(name, record.arrays[name]) if name in record.arrays else None
        for name in cls._VECTORS
    }
    return cls(**vectors, **{name: record.settings[name] for name in settings})  # type: ignore[arg-type]


def _require_settings(record: Record) -> None:
    names = _KINDS[record.kind][1]
    if missing := set(names) - set(record.settings):
        raise ValueError(f"it is damaged, and lacks the settings {sorted(missing)}")
    for name in (*names, _RATE):
        if isinstance(value := record.settings.get(name), list | dict):
            raise ValueError(f"it is damaged: its {name} is a {type(value).__name__}")


def _restore_source(record: Record, like: object, optimizer: Optimizer | None) -> object:
    if record.kind not in (*_KINDS, _CUSTOM):
        raise ValueError(f"its kind, {record.kind!r}, is from a newer jaxmps")
    if record.kind != _CUSTOM:
        _require_settings(record)
    like = _template(record) if like is None else like
    if _kind(like) != record.kind:
        raise ValueError(f"it is of the kind {record.kind!r}, but like is a {type(like).__name__}")
    if record.kind == _CUSTOM:
        return _restore_tree(like, record.arrays)

    like = cast(TrainableDataSource, like)
    optimizer = like.optimizer if optimizer is None else optimizer
    # The parameters are restored first, since the optimiser builds its initial state from them.
    state = {p: array for p, array in record.arrays.items() if p.split("/")[0] == _STATE}
    values = {p: array for p, array in record.arrays.items() if p not in state}
    source = _restore_tree(like.replace(optimizer=None), values)
    source = source.replace(**{name: record.settings[name] for name in _KINDS[record.kind][1]})
    rate = cast(float | None, record.settings.get(_RATE))
    if record.has_optimizer and optimizer in (None, MissingOptimizer):
        source = source._at_rate(None if rate is None else source._checked_rate(rate))
        kept = {p.removeprefix(f"{_STATE}/"): _to_jax(p, array) for p, array in state.items()}
        # A state that is one bare array has no path of its own.
        return source._with(optimizer=MissingOptimizer, optimizer_state=kept.get(_STATE, kept))
    source = source.replace(optimizer=optimizer)
    source = _restore_tree(source, record.arrays) if record.has_optimizer else source
    return source if rate is None else source.with_learning_rate(rate)


def load(
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    like: object = None,
    max_inflated_bytes: int | None = None,
) -> Any:
    """Reads what `save` wrote: one data source, or a dictionary of them.

    Code is not saved. To continue training, pass the same optimiser as `optimizer` or within
    `like`. Without it, a source can still be used and saved again. A rate set by
    `with_learning_rate` is restored from the file.

    Args:
        optimizer: Given to every built-in data source in the file.
        like: Data sources with the structure of those saved, such as a new graph's. They supply
            the classes and optimisers, and the file supplies the arrays and settings. Required for
            a `FunctionDataSource` and for your own classes.
        max_inflated_bytes: A limit on the total size of what is loaded, checked before any array
            is read. The default is 16 times the file's size or 64 MiB, whichever is more, so it
            admits every file that `save` wrote.

    Raises:
        ValueError: The file is truncated, damaged, compressed, of another or a newer format, or
            over the limit, or it does not match `like`.
    """
    if max_inflated_bytes is not None:
        max_inflated_bytes = _load.integer("max_inflated_bytes", max_inflated_bytes)
    records = _archive.read(_load, path, max_inflated_bytes)
    names = [record.name for record in records]
    likes: Mapping[str | None, object] = like if isinstance(like, Mapping) else {None: like}
    if like is not None and set(likes) != set(names):
        held = "one data source" if names == [None] else f"a dictionary with the keys {names}"
        given = f"the keys {list(likes)}" if likes is like else f"a {type(like).__name__}"
        raise _load.value_error(f"{path} holds {held}, so like must too; got {given}")
    sources = {}
    for record in records:
        try:
            sources[record.name] = _restore_source(record, likes.get(record.name), optimizer)
        except (TypeError, ValueError) as error:
            which = "" if record.name is None else f" {record.name!r}"
            raise _load.value_error(f"the data source{which} in {path}: {error}") from None
    return sources.get(None, sources)
