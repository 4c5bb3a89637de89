"""Keeps pickles independent of the private modules. A pickle names a class by its module."""

import inspect
import sys
import types
from collections.abc import Iterable

from ._data_sources import FunctionState, NormDataSource, TrainableDataSource
from ._image_norm import ImageNormKernel
from ._immutable import ImmutablePytree, is_ours
from ._labels import LossDataDescriptor
from ._loss import LossKernel
from ._saving import MissingOptimizer

# Pickles from before 0.2.0 name private paths, so add a row here when you move or rename a class or
# function. Base classes count too: a pickled method names the class that defines it.
_OLD_PATHS = {
    "_data_sources.ReadyDataSource": TrainableDataSource,
    "_data_sources._NormDataSource": NormDataSource,
    "_graph.trainable.FunctionState": FunctionState,
    "_image_norm._ImageNorm": ImageNormKernel,
    "_immutable.Value": ImmutablePytree,
    "_loss._LossKernel": LossKernel,
    "_loss_data.LossDataDescriptor": LossDataDescriptor,
    "_saving._OptimizerNotGiven": MissingOptimizer,
}


def register(exported: Iterable[object]) -> None:
    """Makes new pickles name jaxmps.mps, and makes the paths in old pickles resolve."""
    for value in exported:
        methods = filter(inspect.isfunction, vars(value).values()) if inspect.isclass(value) else ()
        for item in [value, *methods]:
            if (inspect.isclass(item) or inspect.isfunction(item)) and is_ours(item):
                item.__module__ = "jaxmps.mps"
    for path, cls in _OLD_PATHS.items():
        module, _, name = f"jaxmps.mps.{path}".rpartition(".")
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, cls)
