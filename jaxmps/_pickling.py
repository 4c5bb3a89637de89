"""Keeps pickles independent of the private modules. A pickle names a class by its module."""

import inspect
import sys
import types

# Pickles from before 0.2.0 name private paths, so add a row here when you move or rename a class or
# function. Base classes count too: a pickled method names the class that defines it.
_REMOVED_MODULES = {
    "jaxmps": (
        *("_arithmetic", "_custom.api", "_loss.api", "_norm.api", "_norm.statistics"),
        *("_ops.arithmetic.api", "_ops.head.api", "_ops.norm.api", "_ops.norm.statistics"),
        *("_ops.loss.cross_entropy", "_ops.row_norm.api", "_runtime.backends"),
    ),
    "jaxmps.mps": ("_loss_data",),
}
# The public name of each class that has left a module that still exists.
_MOVED_CLASSES = {
    "jaxmps.mps": {
        "_data_sources.ReadyDataSource": "TrainableDataSource",
        "_data_sources._NormDataSource": "NormDataSource",
        "_graph.trainable.FunctionState": "FunctionState",
        "_image_norm._ImageNorm": "ImageNormKernel",
        "_immutable.Value": "ImmutablePytree",
        "_loss._LossKernel": "LossKernel",
        "_saving._OptimizerNotGiven": "MissingOptimizer",
    }
}


def register(name: str) -> None:
    """Makes new pickles of this package's exports name the package, and old pickles resolve."""
    package = sys.modules[name]
    for value in [value for key, value in vars(package).items() if not key.startswith("_")]:
        methods = filter(inspect.isfunction, vars(value).values()) if inspect.isclass(value) else ()
        for item in [value, *methods]:
            is_definition = inspect.isclass(item) or inspect.isfunction(item)
            if is_definition and str(item.__module__).startswith(name):
                item.__module__ = name
    for path in _REMOVED_MODULES[name]:
        # The package has every public name, so it can stand in for the module.
        sys.modules[f"{name}.{path}"] = package
        parent = f"{name}.{path}".rpartition(".")[0]  # Python imports it first
        sys.modules.setdefault(parent, types.ModuleType(parent))
    for path, new_name in _MOVED_CLASSES.get(name, {}).items():
        module, _, old_name = f"{name}.{path}".rpartition(".")
        setattr(sys.modules[module], old_name, getattr(package, new_name))
