"""Describes the public interface as data, and says where one description breaks another."""

import importlib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import jaxmps

MODULES = ["jaxmps", "jaxmps.mps", "jaxmps.linen", "jaxmps.nnx", "jaxmps.equinox"]
_SPECIAL_METHODS = {"__call__", "__getitem__", "__iter__", "__len__"}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
REQUIRED = "required"
_ROOT = Path(__file__).parents[2]
_FOR_CONTRIBUTORS = (
    "CONTRIBUTING.md",
    "architecture.md",
    "adding-an-operation.md",
    "writing-kernels.md",
)


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "jaxmps"


def parameters(function):
    """Each as "name KIND default". The keys of a `**options: Unpack[...]` count as parameters."""
    found = []
    for p in inspect.signature(function).parameters.values():
        if typing.get_origin(p.annotation) is typing.Unpack:
            (options,) = typing.get_args(p.annotation)
            found += [f"{name} KEYWORD_ONLY optional" for name in options.__annotations__]
        elif p.name != "self":
            default = REQUIRED if p.default is p.empty else repr(p.default)
            default = "optional" if type(p.default) is object else default  # a sentinel
            found.append(f"{p.name} {p.kind.name} {default}")
    return found


def _names(described):
    return [parameter.split()[0] for parameter in described]


def _framework_class(cls):
    """The flax or equinox layer that one of ours stands in for."""
    return next((base for base in cls.__mro__[1:] if base.__name__ == cls.__name__), None)


def _own_constructor(cls):
    return parameters(cls.__init__ if inspect.isfunction(cls.__init__) else cls)


def _constructor(cls):
    """With the keywords that it passes on to its bases, and without those of a framework."""
    found = _own_constructor(cls)
    for base in filter(_is_ours, cls.__mro__[1:]):
        if "VAR_KEYWORD" in " ".join(found[-1:]) and "__init__" in vars(base):
            passed_on = [p for p in _own_constructor(base) if " POSITIONAL" not in p]
            found = found[:-1] + [p for p in passed_on if p.split()[0] not in _names(found[:-1])]
    framework = _framework_class(cls)
    theirs = _names(_own_constructor(framework)) if framework else []
    return [p for p in found if p.split()[0] not in theirs]


def _class(path, cls, public):
    entries = {path: _constructor(cls)}
    framework = _framework_class(cls)
    for base in cls.__mro__[1:]:
        if base in [*public, framework, tuple]:
            entries[f"{path} extends {base.__module__.partition('.')[0]} {base.__name__}"] = None
    theirs = dir(framework) if framework else []
    for base in filter(_is_ours, cls.__mro__):
        for name in vars(base):
            if name in _SPECIAL_METHODS or not (name.startswith("_") or name in theirs):
                member = getattr(cls, name)
                is_method = inspect.isfunction(member) or inspect.ismethod(member)
                entries[f"{path}.{name}"] = parameters(member) if is_method else None
    return entries


def _command_line():
    command = [sys.executable, "-P", "-m", "jaxmps", "--help"]
    words = re.findall(r"--\w+|(?<=[{,])\w+(?=[,}])", subprocess.check_output(command, text=True))
    return {f"python -m jaxmps {word}": None for word in words}


def _environment():
    code = "".join(path.read_text() for path in Path(jaxmps.__file__).parent.rglob("*.py"))
    return {f"${name}": None for name in re.findall(r'"(JAXMPS_\w+)"', code)}


def public_objects():
    """The exported functions and classes, by their public paths."""
    modules = {name: importlib.import_module(name) for name in MODULES}
    return {
        f"{name}.{member}": getattr(module, member)
        for name, module in modules.items()
        for member in module.__all__
    }


def describe(samples):
    """Maps each public name to its parameters, or to None if it takes none.

    `samples` are named objects. They show attributes, and the classes that are only returned.
    """
    public = public_objects()
    entries = _command_line() | _environment()
    entries |= {"jaxmps.__version__": None} if hasattr(jaxmps, "__version__") else {}
    for path, value in public.items():
        if inspect.isclass(value):
            entries |= _class(path, value, public.values())
        else:
            entries[path] = parameters(value)
    for name, sample in samples.items():
        if _is_ours(type(sample)) and type(sample) not in public.values():
            members = _class(f"<{name}>", type(sample), public.values())
            entries |= {key: value for key, value in members.items() if key != f"<{name}>"}
        for attribute in getattr(sample, "__dict__", ()):
            if not attribute.startswith("_"):
                entries[f"<{name}>.{attribute}"] = None
    return dict(sorted(entries.items()))


def documented(entries):
    """The entries whose names the README, a user's page of the manual or an example shows."""
    pages = [p for p in _ROOT.glob("docs/**/*.md") if p.name not in _FOR_CONTRIBUTORS]
    files = [_ROOT / "README.md", *pages, *_ROOT.glob("examples/*.py")]
    texts = [path.read_text("utf-8") for path in files]
    # The API reference shows each exported name and each described member, with its docstring.
    for path, value in public_objects().items():
        members = inspect.getmembers(value) if inspect.isclass(value) else []
        described = [(name, m) for name, m in members if callable(m) or isinstance(m, property)]
        texts += [f"{name} {m.__doc__}" for name, m in [(path, value), *described] if m.__doc__]
    words = {"__version__", *re.findall(r"\w+", " ".join(texts))}

    def is_shown(path):
        name = re.findall(r"\w+", path)[-1]
        return name in words or name in _SPECIAL_METHODS

    return {path: entry for path, entry in entries.items() if is_shown(path)}


def _broken_calls(old, new):
    old, new = ([p.split(" ", 2) for p in side] for side in (old, new))
    was, now = ([name for name, kind, _ in side if kind in _POSITIONAL] for side in (old, new))
    if was != now[: len(was)]:
        yield f"its positional parameters were {was}"
    defaults = {name: default for name, kind, default in new if kind not in _VARIADIC}
    for name, kind, default in old:
        if kind in _VARIADIC:
            continue
        if name not in defaults:
            yield f"{name} is gone"
        elif default not in (REQUIRED, "optional", defaults[name]):
            yield f"the default of {name} was {default}"
    required_before = [name for name, _, default in old if default == REQUIRED]
    for name, default in defaults.items():
        if default == REQUIRED and name not in required_before:
            yield f"{name} is newly required"


def breaks(released, current):
    """What a program written for `released` could trip over. Additions break nothing."""
    found = []
    for path, old in released.items():
        if path not in current or (old is not None and current[path] is None):
            found.append(f"{path} is gone")
        elif old is not None:
            found += [f"{path}: {how}" for how in _broken_calls(old, current[path])]
    return found
